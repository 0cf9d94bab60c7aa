"""What a join is asked to do, the examples that it makes, and the counts that it reports."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from monolith_torch.data.sampling import check_rate, keep_negatives
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.features.columns.times import check_time_format

with needs_extra("kafka"):
    import orjson


@dataclass
class JoinCounts:
    """Records read, and what became of them. `ignored` are actions that are not among the labels.

    `held_seconds` is how long a silent topic has kept windows from closing.
    """

    requests: int = 0
    actions: int = 0
    examples: int = 0
    positives: int = 0
    sampled_out: int = 0
    duplicates: int = 0
    ignored: int = 0
    late: int = 0
    orphaned: int = 0
    malformed: int = 0
    held_seconds: int = field(default=0, compare=False)


@dataclass(frozen=True)
class JoinSpec:
    window: float
    labels: tuple[str, ...]
    negative_rate: float = 1.0
    seed: int = 0
    time_format: str | None = None

    def __post_init__(self) -> None:
        check_rate(self.negative_rate)
        check_time_format(self.time_format)
        if not self.window:
            raise InputError("the window must be longer than 0")
        names = [*self.labels, "request_id", "timestamp", "negative_rate"]
        if not self.labels or len(set(names)) < len(names) or not all(isinstance(n, str) for n in names):
            raise InputError(
                f"labels={list(self.labels)}: name each action that is a label once, as in [click]"
            )

    def outcome(self, bits: int) -> dict[str, float]:
        """The fields that turn a features record into an example."""
        labels = {name: bits >> place & 1 for place, name in enumerate(self.labels)}
        return {**labels, "negative_rate": float(self.negative_rate)}

    def examples(self, requests: Sequence[tuple[str, int, bytes]]) -> list[tuple[str, bytes]]:
        """The id and the example of each (id, label bits, features record) that sampling keeps."""
        if requests and self.negative_rate < 1:
            digests = b"".join(hashlib.blake2b(id.encode(), digest_size=8).digest() for id, _, _ in requests)
            lucky = keep_negatives(np.frombuffer(digests, "<i8"), self.negative_rate, self.seed).tolist()
            requests = [request for request, kept in zip(requests, lucky, strict=True) if kept or request[1]]
        endings = {bits: b"," + orjson.dumps(self.outcome(bits))[1:] for bits in {r[1] for r in requests}}
        # The record's own bytes go on, so no value of it can change on the way.
        return [(id, record.strip()[:-1] + endings[bits]) for id, bits, record in requests]
