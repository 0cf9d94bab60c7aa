"""What a run has trained on. A resumed program makes the same calls again, and this skips what is done."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from monolith_torch.data.source import Position, Source
from monolith_torch.errors import InputError


@dataclass
class Ledger:
    """Sources are known by their fingerprints.

    passes      how many passes over each data set, or replays of it, have ended
    places      the position in each pass that has not
    offsets     the position in each stream
    notes       plain values that a resumed run must not work out anew
    """

    step: int = 0
    examples: int = 0
    seconds: float = 0.0
    passes: dict[str, int] = field(default_factory=dict)
    places: dict[str, dict[str, int]] = field(default_factory=dict)
    offsets: dict[str, dict[str, int]] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.visits: Counter[str] = Counter()  # the passes that this process has made or skipped
        self._interrupted = set(self.places)

    def count_step(self, examples: int, seconds: float) -> None:
        self.step, self.examples, self.seconds = (
            self.step + 1,
            self.examples + examples,
            self.seconds + seconds,
        )

    def skip_pass(self, fingerprint: str) -> bool:
        """Count the next pass as made, if the run had made it before it was resumed."""
        is_done = self.visits[fingerprint] < self.passes.get(fingerprint, 0)
        self.visits[fingerprint] += is_done
        return is_done

    def end_pass(self, fingerprint: str) -> None:
        self.visits[fingerprint] += 1
        self.passes[fingerprint] = max(self.visits[fingerprint], self.passes.get(fingerprint, 0))

    def position_in(self, source: Source) -> dict[str, int]:
        """The position to read from, which the caller advances."""
        if source.rows is None:
            return self.offsets.setdefault(source.fingerprint, {})
        if self._interrupted and source.fingerprint not in self._interrupted:
            raise InputError(
                "the run was stopped partway through other data, or this data in another order. Give it the "
                "same data, split and seed, or say resume=model to keep the model and read from the start"
            )
        self._interrupted.clear()
        return self.places.setdefault(source.fingerprint, {})

    def merge(self, others: Sequence["Ledger"]) -> None:
        """Learn how far the other workers have read."""
        for other in others:
            for own, theirs in ((self.places, other.places), (self.offsets, other.offsets)):
                for fingerprint, position in theirs.items():
                    advance(own.setdefault(fingerprint, {}), position)

    def without_places(self) -> "Ledger":
        return Ledger(self.step, self.examples, self.seconds)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)


def advance(position: dict[str, int], other: Position) -> None:
    position.update({key: max(value, position.get(key, value)) for key, value in other.items()})
