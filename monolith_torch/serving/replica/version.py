"""One version of a model, apart from its rows."""

from dataclasses import dataclass, field

from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.checkpoint.versions.stored import StoredVersion

Key = tuple[str, int]  # lineage and place
PARTS = ("recipe", "dense")


@dataclass(frozen=True)
class Version:
    """`number` is what clients see, and is unique within a run. `place` is its manifest's number.

    `time` is when the trainer had these weights, in unix seconds. `is_settled` is whether the run had
    finished its first pass. `hold` is the reason why the run is held at this version, if it is.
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
    hold: str | None = None

    @classmethod
    def of(cls, stored: Snapshot, before: "Version | None" = None) -> "Version":
        """A delta takes the parts that it lacks from the version `before`. A snapshot is its own lineage."""
        recipe, dense = (
            getattr(before, part) if before and part not in stored.parts else stored.read(part)
            for part in PARTS
        )
        return cls._with(stored, recipe, dense)

    @classmethod
    def at(cls, stored: StoredVersion) -> "Version":
        return cls._with(stored.last, *map(stored.read, PARTS))

    @classmethod
    def _with(cls, own: Snapshot, *parts: bytes) -> "Version":
        lineage, kind, (recipe, dense) = own.summary.get("lineage", own.name), own.summary["data"], parts
        return cls(lineage, own.number, own.version, own.step, own.time, kind, own.is_settled, recipe, dense)

    @property
    def key(self) -> Key:
        return self.lineage, self.place
