import pytest

from monolith_torch.streaming.joiner import clocks
from monolith_torch.streaming.joiner.clocks import ClockReading, PartitionClock, TopicClock

NOW = 1_800_000_000.0


class Wall:
    """Stands for the module `time`."""

    now = NOW

    def time(self):
        return self.now

    monotonic = time


@pytest.fixture
def wall(monkeypatch):
    monkeypatch.setattr(clocks, "time", wall := Wall())
    return wall


def time_after(wall, *polls, pause=0, written=0):
    clock = PartitionClock(idle_timeout=60, grace=60, start=ClockReading())
    for times in polls:
        clock.saw(times, [written] * len(times))
        clock.checked(is_at_end=True)
        wall.now += pause
    return clock.reading.time


def test_wrong_dates_move_nothing_while_records_flow_and_are_forgotten_after_a_pause(wall):
    sound, wrong = list(range(1000, 2000)), [9e8] * 100
    assert 1000 < time_after(wall, sound, wrong) < 2000
    assert time_after(wall, wrong, sound, pause=2) == 1999
    assert time_after(wall, sound, [5000], pause=2) == 5000


def test_records_from_after_they_were_written_count_only_where_all_are(wall):
    written = NOW - 7200
    assert time_after(wall, [written - 5], [NOW - 60] * 100, pause=2, written=written) == written - 5
    assert time_after(wall, [NOW - 5], [NOW + 3600] * 100, pause=2) == NOW - 5
    assert time_after(wall, [NOW - 60] * 1000, pause=2, written=written) == written


def idle_times(wall, arrivals, seconds):
    """For each second, the time that an idle partition is given. `arrivals` maps a second to partitions."""
    topic, readings, times = TopicClock(idle_timeout=10), [ClockReading()] * 4, []
    for second in range(seconds):
        wall.now = NOW + second
        for number in arrivals.get(second, ()):
            readings[number] = ClockReading(second, wall.now)
        topic.update(readings)
        times.append(topic.time)
    return times


def test_an_idle_partition_follows_its_topic_and_not_the_wall(wall):
    times = idle_times(wall, {second: [0] for second in range(101)}, 1000)
    assert (times[50], times[-1]) == (39, 100)


def test_partitions_that_wake_one_after_another_are_waited_for(wall):
    times = idle_times(wall, {1: range(4), 101: [0], 190: [1], 280: [2]}, 400)
    assert set(times[20:380]) == {1} and times[380] == 280


def test_a_silence_counts_although_it_falls_within_the_wait_after_another(wall):
    times = idle_times(wall, {1: range(4), 101: range(4), 190: [0], 250: [1]}, 300)
    assert max(times[:300]) == 101


def test_a_sparse_topic_does_not_keep_an_empty_partition_waiting_for_ever(wall):
    times = idle_times(wall, {30 * n: [n % 3] for n in range(100)}, 3000)
    assert all(second - time < 200 for second, time in enumerate(times))
