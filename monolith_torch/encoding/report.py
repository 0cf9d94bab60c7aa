"""What `encode` found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FeatureCounts:
    """The counts of one id feature in an `EncodingReport`.

    Args:
        occurrences: The total number of its ids in all rows.
        distinct: The number of distinct ids.
        kept: The number of distinct ids that occur at least `min_count` times.
        hit_rate: The fraction of its lookups that the cache answered. It is None for a feature that has no
            cache, which is used for up to 8,192 distinct ids.
    """

    occurrences: int
    distinct: int
    kept: int
    hit_rate: float | None


@dataclass(frozen=True)
class EncodingReport:
    """The summary that `encode` returns. Print it to get a table.

    Args:
        rows: The number of rows written.
        min_count: The number of times that a value had to occur to be kept.
        index_size: The number of values in the index, which is the width of the one-hot encoding.
        index_bytes: The size of the index file in bytes.
        expected_collisions: The expected number of pairs of distinct values with the same 64-bit hash.
        features: For each id feature, its `occurrences`, `distinct` and `kept` counts and its `hit_rate`.
    """

    rows: int
    min_count: int
    index_size: int
    index_bytes: int
    expected_collisions: float
    features: dict[str, FeatureCounts]

    def __str__(self) -> str:
        width = max(map(len, ["feature", *self.features]))
        lines = [f"{'feature':{width}} {'occurrences':>15} {'distinct':>13} {'kept':>13} {'cache hits':>15}"]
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
