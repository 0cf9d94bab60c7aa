"""Rebuilding the `Coverage` of a run that was saved with only the fingerprints of whole passes."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping

import numpy as np

from monolith_torch.data.blocks import Blocks, digest
from monolith_torch.data.dataset import Dataset, fraction_of
from monolith_torch.data.lineage import lineage_of, selected
from monolith_torch.data.stretches import files_of
from monolith_torch.errors import InputError
from monolith_torch.training.progress.coverage import Coverage

logger = logging.getLogger(__name__)

_FRACTIONS = (5 / 7, *(percent / 100 for percent in range(1, 100)))


def recover(coverage: Coverage, data: Dataset, passes: Mapping[str, int], seed: int) -> None:
    """Mark the trained rows, if a stored fingerprint matches a usual split of the first files of `data`."""
    source = lineage_of(data.blocks).source
    made = {name.split()[1] if name.startswith("replay ") else name: count for name, count in passes.items()}
    for rows, fingerprint in reversed(source.heads.items()):
        whole = digest(fingerprint, 0, rows)
        orders = {None: fingerprint} | {
            how: digest(whole, how) for how in ("in time order", f"shuffled with seed {seed}")
        }
        for how, order in orders.items():
            if not (found := {span: made[key] for span in _cuts(rows) if (key := _key(order, span)) in made}):
                continue
            first = Blocks(selected(source, range(rows), np.ones(rows, bool), "").blocks, fingerprint)
            then = Dataset.of(data.name, data.kind, data.features, first)
            coverage.meet(then)
            then = then if how is None else then.shuffled(seed) if "seed" in how else then.in_time_order()
            for span, count in found.items():
                part = dataclasses.replace(then, span=span)
                coverage.ask(part, count)
                coverage.settle(part)
                coverage.ask(part, -count)
            coverage.known = len(coverage)
            return


def check_is_new(data: Dataset, clock: float) -> None:
    """Reject unrecognized files that begin before the run's event time, since they cannot all be new."""
    files, timestamp = files_of(lineage_of(data.blocks).source, data.features), data.features.timestamp
    if len(files) > 1 and timestamp:
        first = dataclasses.replace(data, blocks=Blocks(files[0].blocks, ""), span=files[0].rows)
        times = first.encode(next(first.windows()))[timestamp].drop_null().to_numpy()
        if len(times) and np.median(times) < clock:
            raise InputError(
                f"the run has no record of which rows it has trained on, and {data.name} begins before the "
                "run's latest event time. Resume it once with exactly the files and settings that it last "
                "had, which creates that record; or name only the new files; or set resume=model to train "
                "on all of these"
            )
    logger.warning("The run has no record of its rows, so all rows of %s are treated as new.", data.name)


def _cuts(rows: int) -> Iterator[range]:
    yield range(rows)
    for size in {fraction_of(rows, fraction) for fraction in _FRACTIONS}:
        yield from (range(size), range(size, rows))


def _key(order: str, span: range) -> str:
    return digest(order, span.start, span.stop)
