"""The examples of `emit=early`: one as a request comes, and one more for each change of its labels."""

from collections.abc import Sequence
from typing import NamedTuple

from monolith_torch.extras import needs_extra
from monolith_torch.features.columns.revisions import LABEL_REVISION, REQUEST_HASH, are_lucky, replaced_name
from monolith_torch.features.columns.values import LABEL_DELAY
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec, Outcome

with needs_extra("kafka"):
    import orjson


class Revision(NamedTuple):
    """What is known of a request `delay` after its time. Its first has nothing `before`."""

    id: str
    time: float
    delay: float
    before: Outcome | None
    after: Outcome
    record: bytes


def early_examples(
    spec: JoinSpec, revisions: Sequence[Revision], counts: JoinCounts
) -> list[tuple[str, bytes]]:
    """The id and the example of those that say something new and that sampling keeps, in time order."""
    outcomes = frozenset(seen for each in revisions for seen in (each.before, each.after) if seen is not None)
    fields, positive = spec.labelled(outcomes)
    hashes = spec.hashes([each.id for each in revisions])
    latest, timed = dict[str, float](), []
    for each, hashed, is_lucky in zip(
        revisions, hashes.tolist(), are_lucky(hashes, spec.negative_rate).tolist(), strict=True
    ):
        own, before = fields[each.after], None if each.before is None else fields[each.before]
        if own == before:
            continue
        if not (is_lucky or each.after in positive or each.before in positive):
            counts.sampled_out += 1
            continue
        ending = own | spec.constants | {LABEL_DELAY: each.delay, REQUEST_HASH: hashed}
        # Observations only grow, so their number is the same for any owner of the partition.
        ending[LABEL_REVISION] = len(each.after)
        ending |= {replaced_name(name): value for name, value in (before or {}).items()}
        time = latest[each.id] = max(each.time + each.delay, latest.get(each.id, 0.0))
        timed.append((time, each.id, each.record.strip()[:-1] + b"," + orjson.dumps(ending)[1:]))
        counts.examples += 1
        counts.positives += each.after in positive and each.before not in positive
    return [(id, example) for _, id, example in sorted(timed, key=lambda each: each[0])]
