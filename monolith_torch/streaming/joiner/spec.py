"""What a join is asked to do, the examples that it makes, and the counts that it reports."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import compress

import numpy as np

from monolith_torch.data.kafka.records import Record
from monolith_torch.data.sampling import check_rate, draws
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.features.columns.revisions import HASHES, LABEL_WINDOW, check_emit, revision_columns
from monolith_torch.features.columns.times import check_time_format
from monolith_torch.features.columns.values import LABEL_DELAY, NEGATIVE_RATE
from monolith_torch.streaming.joiner.labeller import Labeller, Observation

with needs_extra("kafka"):
    import orjson

# All that is known of a request.
Outcome = frozenset[Observation]


@dataclass
class JoinCounts:
    """The records that one call of `join` read, and what became of them.

    Args:
        requests: Requests read.
        actions: Actions read.
        examples: Examples written, including revisions.
        positives: Examples with a binary label of 1.
        sampled_out: Negative examples that sampling dropped.
        duplicates: Repeated requests and actions.
        ignored: Actions that no label reads.
        late: Actions outside their request's window, and records that arrived after their window had closed.
        orphaned: Actions whose request was not found.
        malformed: Records that could not be read.
        held_seconds: How long a silent topic kept windows from closing.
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
    labeller: Labeller
    negative_rate: float = 1.0
    seed: int = 0
    time_format: str | None = None
    emit: str = "window"

    def __post_init__(self) -> None:
        check_rate(self.negative_rate)
        check_emit(self.emit)
        check_time_format(self.time_format)
        if not self.window:
            raise InputError("the window must be longer than 0")
        if self.negative_rate < 1 and not any(label.is_binary for label in self.labeller.labels):
            raise InputError(
                f"negative_rate={self.negative_rate}: no label is binary, so there are no negatives"
            )

    @cached_property
    def is_early(self) -> bool:
        return self.emit == "early"

    @cached_property
    def early_settings(self) -> str | None:
        """The settings that must not change while early examples may still be revised, as text."""
        own = self.labeller
        labels = orjson.dumps([[label.to_plain() for label in own.labels], own.combine, own.no_action])
        digest = hashlib.blake2b(labels, digest_size=4).hexdigest()
        return (
            f"negative_rate={self.negative_rate:g} seed={self.seed} and labels {digest}"
            if self.is_early
            else None
        )

    @cached_property
    def constants(self) -> dict[str, float]:
        """The fields with which every example ends."""
        return {
            NEGATIVE_RATE: float(self.negative_rate),
            LABEL_WINDOW if self.is_early else LABEL_DELAY: float(self.window),
        }

    @cached_property
    def added_fields(self) -> set[str]:
        early = revision_columns(self.labeller.columns) if self.is_early else ()
        return {*self.labeller.columns, NEGATIVE_RATE, LABEL_DELAY, *early}

    def unlabelled(self, request: Record, value: bytes) -> bytes:
        """The request's bytes, without any fields that the joiner adds to its example."""
        if self.added_fields.isdisjoint(request):
            return value
        return orjson.dumps({name: request[name] for name in request if name not in self.added_fields})

    def examples(self, requests: Sequence[tuple[str, Outcome, bytes]]) -> tuple[list[tuple[str, bytes]], int]:
        """The id and the example of each (id, observations, features record) that sampling keeps.

        Also how many of them are positive.
        """
        if not requests:
            return [], 0
        outcomes = [seen for _, seen, _ in requests]
        fields, positive = self.labelled(frozenset(outcomes))
        endings = {seen: b"," + orjson.dumps(own | self.constants)[1:] for seen, own in fields.items()}
        if self.negative_rate < 1:
            sampled = (self.hashes([id for id, _, _ in requests]) < self.negative_rate * HASHES).tolist()
            requests = [
                each for each, kept in zip(requests, sampled, strict=True) if kept or each[1] in positive
            ]
        # The record's own bytes go on, so no value of it can change on the way.
        examples = [(id, record.strip()[:-1] + endings[seen]) for id, seen, record in requests]
        return examples, sum(map(positive.__contains__, outcomes))

    def hashes(self, ids: Sequence[str]) -> np.ndarray:
        """Sampling keeps the negatives whose hashes are low."""
        digests = b"".join(hashlib.blake2b(id.encode(), digest_size=8).digest() for id in ids)
        return draws(np.frombuffer(digests, "<i8"), self.seed)

    @cached_property
    def labelled(self) -> Callable[[frozenset[Outcome]], tuple[dict[Outcome, Record], set[Outcome]]]:
        """The label fields of each outcome, and the positive ones. Flags give the same few each time."""

        def labelled(outcomes: frozenset[Outcome]) -> tuple[dict[Outcome, Record], set[Outcome]]:
            fields = {seen: self.labeller.fields(seen) for seen in outcomes}
            return fields, set(compress(fields, self.labeller.are_positive(list(fields.values()))))

        are_flags = all(column.is_flag for column in self.labeller.columns.values())
        return lru_cache(labelled) if are_flags else labelled
