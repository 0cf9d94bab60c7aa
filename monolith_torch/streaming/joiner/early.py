"""The examples of `emit=early`: one as a request comes, and one more for each change of its labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from monolith_torch.extras import needs_extra
from monolith_torch.features.columns.revisions import LABEL_REVISION, REQUEST_HASH, are_sampled, replaced_name
from monolith_torch.features.columns.values import LABEL_DELAY
from monolith_torch.streaming.joiner.labeller import Observation
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec, Outcome

with needs_extra("kafka"):
    import orjson


@dataclass(slots=True)
class Revision:
    """A request's observations `delay` seconds after its time. `before` is None for its first example."""

    id: str
    time: float
    delay: float
    before: Outcome | None
    after: Any  # the request's own set, which grows until the commit
    record: bytes


class EarlyExamples:
    """The early examples since the last commit. A request's actions in that time make one revision."""

    def __init__(self, spec: JoinSpec) -> None:
        self._spec, self._all, self._open = spec, list[Revision](), dict[str, Revision]()

    def begin(self, id: str, time: float, record: bytes) -> None:
        self._all.append(Revision(id, time, 0.0, None, (), record))
        self._open.pop(id, None)

    def revise(self, id: str, time: float, acted: float, observed: set[Observation], record: bytes) -> None:
        """Record a new action. Call it just before the action is added to `observed`."""
        if (own := self._open.get(id)) is None:
            own = self._open[id] = Revision(id, time, 0.0, frozenset(observed), observed, record)
            self._all.append(own)
        own.delay, own.after = max(own.delay, acted - time), observed

    def take(self, counts: JoinCounts) -> list[tuple[str, bytes]]:
        revisions, self._all, self._open = self._all, [], {}
        for each in revisions:
            each.after = frozenset(each.after)
        return _examples(self._spec, revisions, counts) if revisions else []


def _examples(spec: JoinSpec, revisions: Sequence[Revision], counts: JoinCounts) -> list[tuple[str, bytes]]:
    """The id and the example of those that say something new and that sampling keeps, in time order."""
    outcomes = frozenset(seen for each in revisions for seen in (each.before, each.after) if seen is not None)
    fields, positive = spec.labelled(outcomes)
    hashes = spec.hashes([each.id for each in revisions])
    timed = []
    for each, hashed, is_sampled in zip(
        revisions, hashes.tolist(), are_sampled(hashes, spec.negative_rate).tolist(), strict=True
    ):
        own, before = fields[each.after], None if each.before is None else fields[each.before]
        if own == before:
            continue
        if not (is_sampled or each.after in positive or each.before in positive):
            counts.sampled_out += 1
            continue
        ending = own | spec.constants | {LABEL_DELAY: each.delay, REQUEST_HASH: hashed}
        # Observations only grow, so their number is the same for any owner of the partition.
        ending[LABEL_REVISION] = len(each.after)
        ending |= {replaced_name(name): value for name, value in (before or {}).items()}
        timed.append(
            (each.time + each.delay, each.id, each.record.strip()[:-1] + b"," + orjson.dumps(ending)[1:])
        )
        counts.examples += 1
        counts.positives += each.after in positive and each.before not in positive
    return [(id, example) for _, id, example in sorted(timed, key=lambda each: each[0])]
