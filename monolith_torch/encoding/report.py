"""What `encode` found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeatureCounts:
    """`hit_rate` is the share of lookups that the short cut answered, or None where it was not taken."""

    occurrences: int
    distinct: int
    kept: int
    hit_rate: float | None


@dataclass(frozen=True)
class EncodingReport:
    """`expected_collisions` is how many pairs of distinct values can be expected to share a 64-bit hash."""

    rows: int
    min_count: int
    index_size: int
    index_bytes: int
    expected_collisions: float
    features: dict[str, FeatureCounts]

    def __str__(self) -> str:
        width = max(map(len, ["feature", *self.features]))
        lines = [
            f"{'feature':{width}} {'occurrences':>15} {'distinct':>13} {'kept':>13} {'short cut hits':>15}"
        ]
        for name, counts in self.features.items():
            hits = "-" if counts.hit_rate is None else f"{counts.hit_rate:.1%}"
            lines.append(
                f"{name:{width}} {counts.occurrences:15,} {counts.distinct:13,} {counts.kept:13,} {hits:>15}"
            )
        lines.append(
            f"{self.rows:,} rows; {self.index_size:,} values with min_count={self.min_count} in an index of "
            f"{self.index_bytes:,} bytes; {self.expected_collisions:.2g} hash collisions expected"
        )
        return "\n".join(lines)
