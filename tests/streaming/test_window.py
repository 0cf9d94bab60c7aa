"""The join of one partition, through crashes at any moment, against a slow and obvious one."""

import json
import math
import random
from collections import Counter
from contextlib import closing

import pytest

from monolith_torch.streaming.events import Message
from monolith_torch.streaming.joiner.labeller import Labeller
from monolith_torch.streaming.joiner.messages import ACTIONS, FEATURES
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec
from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap
from monolith_torch.streaming.joiner.window import JoinProgress, WindowJoin
from tests.streaming.cases import T, action, example, request, to_line

WINDOW, DISORDER = 10, 3
NAMES = ("click", "buy", "watch", "stars")
STARS = {"name": "stars", "kind": "multiclass", "classes": [1, 2, 3]}
SPEC = JoinSpec(WINDOW, Labeller(["click", "buy", {"name": "watch", "kind": "regression"}, STARS]))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with closing(SpillStore(tmp_path_factory.mktemp("state"))) as store:
        yield store


def labels_of(actions):
    said = {name: {(a["timestamp"], a["value"]) for a in actions if a["action"] == name} for name in NAMES}
    return {name: int(bool(said[name])) for name in ("click", "buy")} | {
        "watch": sum(value for _, value in said["watch"]),
        "stars": max(said["stars"], default=(0, None))[1],
    }


def make_traffic(rng):
    """Both logs in their order of arrival, the examples, and the records that must be dead letters."""
    logs, examples, dead = ([], []), [], []
    for number in range(150):
        # Whole seconds, so that many times are equal.
        id, time = f"r{number}", rng.randrange(100)
        actions = [
            action(id, time + rng.randrange(-4, 15), rng.choice(NAMES), value=rng.randint(1, 3))
            for _ in range(rng.choice([0, 0, 1, 3, 8]))
        ]
        actions += actions[: rng.randrange(3)]
        logs[ACTIONS].extend((each["timestamp"] - T + rng.uniform(0, DISORDER), each) for each in actions)
        if rng.random() < 0.1:
            dead += actions
            continue
        logs[FEATURES].append((time + rng.uniform(0, DISORDER), request(id, time)))
        if rng.random() < 0.2:
            again = time + rng.randrange(DISORDER, WINDOW + 1)
            logs[FEATURES].append((again + rng.uniform(0, DISORDER), request(id, again)))
        late = [each for each in actions if each["timestamp"] > T + time + WINDOW]
        examples.append(example(id, time, **labels_of([each for each in actions if each not in late])))
        dead += late
    for log in logs:
        log.append((rng.uniform(0, 100), {"malformed": True}))
        dead.append({"malformed": True})
        log.sort(key=lambda pair: pair[0])
    return logs, examples, dead


def run(logs, rng, store, crash_rate):
    """Read, close, spill, commit and crash in a random order. Returns what was committed."""
    committed, examples, letters = JoinProgress(), [], []
    join = WindowJoin(SPEC, TimerMap(store), JoinCounts(), committed)
    while True:
        side = rng.choice([FEATURES, ACTIONS])
        offsets = range(len(logs[side]))[join.offsets[side] :][: rng.randint(1, 6)]
        if offsets:
            join.add(side, [Message(offset, None, to_line(logs[side][offset][1])) for offset in offsets])
        if rng.random() < 0.3:
            join.pending.spill(rng.choice([1, 5000]))
        if not join.is_replaying:
            unread = [
                log[offset][0] for log, offset in zip(logs, join.offsets, strict=True) if offset < len(log)
            ]
            is_closed = join.close(T + min(unread, default=math.inf) - DISORDER, rng.randint(1, 20))
            if rng.random() < 0.5:
                output, committed = join.take(), join.progress()
                examples += [json.loads(record) for _, record in output.examples]
                letters += map(json.loads, output.dead_letters)
                if is_closed and not unread:
                    assert len(join.pending) == 0
                    assert committed.needed == committed.read == tuple(map(len, logs))
                    return examples, letters
            if rng.random() < crash_rate:
                join.pending.clear()
                join = WindowJoin(SPEC, TimerMap(store), JoinCounts(), committed)


@pytest.mark.parametrize("crash_rate", [0, 0.3])
def test_every_request_gives_one_right_example(store, crash_rate):
    for seed in range(20):
        rng = random.Random(seed)
        logs, expected, dead = make_traffic(rng)
        examples, letters = run(logs, rng, store, crash_rate)
        assert examples == sorted(expected, key=lambda record: (record["timestamp"], record["request_id"]))
        reported = {(letter["source"], letter["offset"]): letter["record"] for letter in letters}
        assert Counter(reported.values()) == Counter(to_line(record).decode() for record in dead)
        # Only a late action can be reported again, as an orphan, by an owner that never saw its request.
        firsts = [letter for letter in letters if letter["reason"] != "orphaned" or not crash_rate]
        assert len(firsts) == len({(letter["source"], letter["offset"]) for letter in firsts})


def test_a_new_owner_reads_again_no_more_than_about_two_windows(store):
    join = WindowJoin(SPEC, TimerMap(store), JoinCounts(), JoinProgress())
    for second in range(500):
        # An id that never stops coming must not hold its first offset for ever.
        records = [request(f"r{second}", second), request("stuck", second)]
        join.add(FEATURES, [Message(2 * second + n, None, to_line(r)) for n, r in enumerate(records)])
        join.add(ACTIONS, [Message(second, None, to_line(action(f"r{second - 9}", second)))])
        join.close(T + second, 100)
        progress = join.progress()
        assert second - progress.needed[FEATURES] / 2 <= 2 * WINDOW + 2
        assert second - progress.needed[ACTIONS] <= WINDOW + 2
        assert len(join.pending) <= 3 * WINDOW + 2
