"""What the owner of a partition tells the other joiners, and the next owner, in the group's offsets."""

from dataclasses import dataclass
from typing import Any, Self

from monolith_torch.streaming.joiner.clocks import ClockReading


@dataclass(frozen=True)
class PartitionStatus:
    # Of the features and of the actions: the clocks, and the offsets up to which records have been checked.
    readings: tuple[ClockReading, ...] = (ClockReading(), ClockReading())
    checked: tuple[int, ...] = (0, 0)
    # The event time up to which both are complete.
    reached: float = 0.0
    # The partitioners that fit every key that the joiner has read. None while this partition has no state.
    partitioners: tuple[str, ...] | None = None

    @classmethod
    def from_json(cls, plain: dict[str, Any] | None) -> Self:
        if plain is None:
            return cls()
        readings = tuple(ClockReading(*reading) for reading in plain["readings"])
        partitioners = tuple(plain["partitioners"] or ()) or None
        return cls(readings, tuple(plain["checked"]), plain["reached"], partitioners)
