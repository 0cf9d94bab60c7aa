"""Checking a guessed weight layout: on synthetic examples, the new model must predict as the old one."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import cast

import numpy as np
import torch

from monolith_torch.features.bags import Bags
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.history import EventLayout
from monolith_torch.features.past.recalled import Events, Recalled
from monolith_torch.features.ragged import Ragged
from monolith_torch.models import Model
from monolith_torch.models.scoring import logits_of
from monolith_torch.nn.devices import device_of
from monolith_torch.nn.model_tables import rows_in
from monolith_torch.table.config import TableConfig
from monolith_torch.table.memory.storage import draw_first_values
from monolith_torch.table.store import Pulled, Store, TableIds
from monolith_torch.training.warm_start.rows import KeptTable

_EXAMPLES = 64


def answer_alike(old: Model, new: Model, tables: Mapping[str, KeptTable], kept: Collection[str]) -> bool:
    """Whether both models predict alike, with the inputs that are not `kept` disabled in `old`."""
    by_new_key = {table.key: table for table in tables.values()}

    def old_rows(key: str, ids: np.ndarray) -> np.ndarray | None:
        return _rows(tables[key], ids) if key in tables else None

    def new_rows(key: str, ids: np.ndarray) -> np.ndarray | None:
        return by_new_key[key].weights(_rows(by_new_key[key], ids)) if key in by_new_key else None

    for name, columns in old.features.number_places.items():
        if name not in kept:
            old.standardize.variance[columns] = torch.inf
    shared = {table.old.name for table in tables.values()}
    readers = old.features.tables | old.features.past.tables
    silenced = [name for name, table in readers.items() if name not in kept and table in shared]
    expected, found = _answers(old, old_rows, silenced), _answers(new, new_rows, [])
    return all(
        torch.allclose(found[label], own, rtol=1e-5, atol=1e-5 + 1e-3 * float(own.std()))
        for label, own in expected.items()
        if label in kept
    )


def _rows(table: KeptTable, ids: np.ndarray) -> np.ndarray:
    return draw_first_values(TableConfig(table.key, table.old.dim, init_scale=0.3), ids)


_RowsOf = Callable[[str, np.ndarray], np.ndarray | None]


class _MadeUpStore:
    def __init__(self, real: Store, rows_of: _RowsOf) -> None:
        self.configs, self._rows_of = real.configs, rows_of

    def pull(self, batches: Sequence[TableIds], training: bool) -> Sequence[Pulled]:
        return [self._pulled(batch) for batch in batches]

    def _pulled(self, batch: TableIds) -> Pulled:
        rows = np.zeros((len(batch.ids), self.configs[batch.tables[0]].dim), np.float32)
        for key, start, stop in zip(batch.tables, batch.offsets, batch.offsets[1:], strict=False):
            if (own := self._rows_of(key, batch.ids[start:stop])) is not None:
                rows[start:stop] = own
        return Pulled(rows, np.ones(len(rows), bool))


@contextmanager
def _reading(model: Model, rows_of: _RowsOf) -> Iterator[None]:
    with ExitStack() as stack, torch.no_grad():
        for binding in (rows.binding for rows in rows_in(model)):
            stack.callback(setattr, binding, "store", binding.store)
            binding.store = cast(Store, _MadeUpStore(binding.store, rows_of))
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def _answers(model: Model, rows_of: _RowsOf, without: Collection[str]) -> dict[str, torch.Tensor]:
    """The logits for synthetic examples, seeded by feature name so that both models get the same."""
    features = model.features

    def generator(name: str) -> torch.Generator:
        return torch.Generator().manual_seed(zlib.crc32(name.encode()))

    def bags(name: str) -> Bags:
        each = int(name not in without)
        ids = torch.randint(1, 2**31, (each * _EXAMPLES,), generator=generator(name))
        positions = torch.zeros_like(ids) if name in features.sequences else None
        return Bags(ids, each * torch.arange(_EXAMPLES + 1), None, positions)

    def ragged(name: str) -> Ragged:
        own = bags(name)
        return Ragged(own.ids.numpy(), own.offsets.numpy())

    def events(layout: EventLayout) -> Events:
        entries = layout.pack(_EXAMPLES, lambda source: ragged(f"{layout.spec.name}.{source}"))
        entries[:, :2], places = 0, np.arange(_EXAMPLES)
        return Events(layout, entries, np.column_stack([places, places + 1]), places.astype(float))

    histories = {name: events(layout) for name, layout in features.past.layouts.items()}
    past = Recalled(histories, {spec.name: ragged(spec.name) for spec in features.statistics})
    numbers = torch.empty(_EXAMPLES, features.number_width)
    for name, columns in features.number_places.items():
        numbers[:, columns] = torch.randn(numbers[:, columns].shape, generator=generator(name))
    deviations = model.standardize.variance.cpu().sqrt().nan_to_num(posinf=0)
    numbers = (model.standardize.mean.cpu() + deviations * numbers).sinh()
    batch = Batch({name: bags(name) for name in features.id_names}, numbers, past=past)
    with _reading(model, rows_of):
        return model.tasks.split(logits_of(model, batch.to(device_of(model)), model.tasks).cpu())
