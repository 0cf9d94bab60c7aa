"""One state of a model, but for its rows."""

from dataclasses import dataclass, field
from datetime import datetime

from monolith_torch.checkpoint.snapshots import Snapshot

Key = tuple[str, int]  # lineage and place
PARTS = ("recipe", "dense")


@dataclass(frozen=True)
class Version:
    """`number` is what clients see: a run gives no two states the same. `place` is that of its manifest.

    `time` is when the trainer had these weights, in unix seconds. A run has settled after its first pass.
    """

    lineage: str
    place: int
    number: int
    step: int
    time: float
    data_kind: str
    is_settled: bool
    recipe: bytes = field(repr=False)
    dense: bytes = field(repr=False)

    @classmethod
    def of(cls, stored: Snapshot, before: "Version | None" = None) -> "Version":
        """A delta takes the parts that it lacks from the version `before`. A snapshot is its own lineage."""
        recipe, dense = (
            getattr(before, part) if before and part not in stored.parts else stored.read(part)
            for part in PARTS
        )
        summary = stored.summary
        lineage = summary.get("lineage", stored.name)
        time = datetime.fromisoformat(summary["time"]).timestamp()
        number, kind = summary.get("version", stored.number), summary["data"]
        return cls(lineage, stored.number, number, stored.step, time, kind, stored.is_settled, recipe, dense)

    @property
    def key(self) -> Key:
        return self.lineage, self.place
