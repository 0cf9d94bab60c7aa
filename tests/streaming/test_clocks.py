import math
import time

import pytest

from monolith_torch.streaming.clocks import PartitionClock, event_times


def clock(state, *times):
    clock = PartitionClock(idle_timeout=0 if state == "idle" else 3600)
    clock.saw(times)
    clock.checked(is_at_end=state != "behind")
    return clock


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([[("at end", 50, 90), ("at end", 70)]], [70]),
        ([[("at end", 90), ("idle", 10)]], [90]),
        ([[("at end", 90), ("behind",)]], [-math.inf]),
        ([[("at end", 90), ("behind", 10, 11, 9999)]], [11]),
        ([[("idle", 10), ("idle",)], [("at end", 90), ("behind", 70)]], [70, 70]),
        ([[("idle", 80), ("idle",)], [("at end", 90), ("behind", 70)]], [80, 70]),
        ([[("idle", 10), ("idle",)], [("idle", 90), ("idle", 70)]], [90, 90]),
    ],
)
def test_event_time_is_that_of_the_slowest_partition_that_is_not_idle(pairs, expected):
    assert event_times([[clock(*state) for state in pair] for pair in pairs]) == pytest.approx(
        expected, abs=2
    )


def test_event_time_is_never_ahead_of_the_wall_clock():
    ahead = time.time() + 3600
    assert (
        max(event_times([[clock(state, ahead)] * 2 for state in ("idle", "at end", "behind")])) <= time.time()
    )
