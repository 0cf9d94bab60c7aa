import random
import subprocess
import sys
from contextlib import closing

from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap


def test_it_is_a_map_in_time_order_wherever_its_entries_are(tmp_path):
    rng = random.Random(0)
    with closing(SpillStore(tmp_path)) as store:
        pairs, most_on_disk = [(TimerMap(store), {}), (TimerMap(store), {})], 0
        for step in range(5000):
            timers, reference = rng.choice(pairs)
            key, choice = rng.choice("aé\U0001f600\0") + str(rng.randrange(100)), rng.random()
            if choice < 0.6:
                assert timers.get(key) == reference.get(key)
                reference[key] = [float(rng.randrange(30)), step]
                timers.put(key, list(reference[key]))
            elif choice < 0.7:
                assert timers.pop(key) == reference.pop(key, None)
            elif choice < 0.95:
                before = rng.randrange(30)
                first = min(
                    ((entry[0], key) for key, entry in reference.items() if entry[0] < before), default=None
                )
                assert timers.pop_first(before) == (first and (first[1], reference.pop(first[1])))
            elif choice < 0.999:
                timers.spill(rng.choice([1, 20_000]))
            else:
                timers.clear()
                reference.clear()
            assert len(timers) == len(reference)
            most_on_disk = max(most_on_disk, timers.on_disk)
    assert most_on_disk > 100
    assert list(tmp_path.iterdir()) == []


def test_the_cache_of_a_killed_joiner_is_removed_and_that_of_a_live_one_is_not(tmp_path):
    code = "import sys; from monolith_torch.streaming.joiner.timer_map import SpillStore\n"
    code += "store = SpillStore(sys.argv[1]); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        [folder] = tmp_path.iterdir()
        SpillStore(tmp_path).close()
        assert (folder / "CURRENT").exists()
        other.kill()
    SpillStore(tmp_path).close()
    assert list(tmp_path.iterdir()) == []
