"""The dynamic tables of a whole model, wherever in it they are."""

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features import Features, IdSpec, Sequence
from monolith_torch.kernels.rows.history import MAX_TIME
from monolith_torch.nn.row_parameter import RowParameter
from monolith_torch.nn.rows import Rows
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.names import uncompiled
from monolith_torch.table.store import Store, TableIds


def sparse_parameters(
    model: nn.Module, *, segment: str | None = None, group: str | None = None
) -> list[nn.Parameter]:
    """Returns the parameters that represent a model's embedding rows, for an optimizer from `mt.optim`.

    They hold no weights. They receive the rows' gradients, so `zero_grad` and gradient clipping work on them.

    Args:
        model: Any module. Dynamic tables are found at any depth.
        segment: Selects only the segments with this name.
        group: Selects only the tables of this group.

    Returns:
        The parameters, or an empty list if the model has no dynamic table.

    Raises:
        InputError: The model has dynamic tables, but none matches `segment` and `group`.
    """
    every = [parameter for parameter in model.parameters() if isinstance(parameter, RowParameter)]
    chosen: list[nn.Parameter] = [
        p for p in every if segment in (None, p.segment) and group in (None, p.group)
    ]
    if every and not chosen:
        known = ", ".join(sorted({f"{p.segment} in {p.group}" for p in every}))
        raise InputError(f"no rows have segment={segment!r} and group={group!r}; the model has {known}")
    return chosen


def dense_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Returns a model's ordinary parameters, for an optimizer from `torch.optim`.

    Args:
        model: Any module.

    Returns:
        All parameters except those of `sparse_parameters`.
    """
    return [parameter for parameter in model.parameters() if not isinstance(parameter, RowParameter)]


def set_clock(model: nn.Module, unix_seconds: float) -> None:
    """Sets the current event time of all of a model's dynamic tables.

    Optimizer steps record this time in the rows that they train, and `expire()` measures the rows' age
    against it. A `Trainer` sets it for you.

    Args:
        model: Any module.
        unix_seconds: The time, in seconds since 1970.

    Raises:
        InputError: The time is not finite, or is implausibly large.
    """
    seconds = float(unix_seconds)
    if not abs(seconds) < MAX_TIME / 1000:
        raise InputError(f"{unix_seconds} is not a time in unix seconds")
    for rows in rows_in(model):
        rows.binding.clock = math.floor(1000 * seconds)


def rows_in(model: nn.Module) -> list[Rows]:
    return [module for module in model.modules() if isinstance(module, Rows)]


def have_rows(rows: Rows, table: str, ids: np.ndarray) -> np.ndarray:
    """Returns a mask of the ids that have a row. In a hashed table, all do."""
    if rows.configs[table].hashing:
        return np.ones(len(ids), bool)
    distinct, places = np.unique(ids, return_inverse=True)
    [pulled] = rows.store.pull([TableIds.of(rows.keys[table], distinct)], False)
    return pulled.found[places] | (ids == rows.configs[table].padding_idx)


def with_padding(features: Features, model: nn.Module) -> Features:
    """Gives each sequence its table's `padding_idx`, so that padding is dropped before it is truncated."""
    paddings = {
        name: config.padding_idx
        for rows in rows_in(model)
        for config in rows.configs.values()
        for name in config.features or [config.name]
        if config.padding_idx is not None
    }

    def padded(spec: IdSpec) -> IdSpec:
        if isinstance(spec, Sequence) and spec.padding is None and spec.name in paddings:
            return dataclasses.replace(spec, padding=paddings[spec.name])
        return spec

    return features.replacing(padded) if paddings and features.id_rules > 1 else features


def store_of(model: nn.Module) -> Store:
    """The one store of all the model's tables. Tables in separate stores of this process are joined first."""
    modules = rows_in(model)
    if modules and not isinstance(modules[0].store, LocalStore):
        if any(rows.store is not modules[0].store for rows in modules):
            raise InputError("only some of the model's tables are on parameter servers")
        return modules[0].store
    store = LocalStore()
    attach(model, store)
    return store


def attach(model: nn.Module, store: Store, *, move_rows: bool = True) -> None:
    """Moves all the model's tables to `store`, each under a name that is unique in the model."""
    named = _store_keys(model)
    store.create(
        {keys[name]: config for rows, keys in named.items() for name, config in rows.configs.items()}
    )
    for rows, keys in named.items():
        for name, key in keys.items() if move_rows and rows.store is not store else ():
            if isinstance(store, LocalStore) and isinstance(rows.store, LocalStore):
                store.tables[key] = rows.store.hand_over(rows.keys[name])
            else:
                store.load(
                    dataclasses.replace(item, table=key) for item in rows.store.export(rows.keys[name])
                )
        rows.rebind(store, keys)
    ignored = [name for name, parameter in model.named_parameters() if isinstance(parameter, RowParameter)]
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)


@contextlib.contextmanager
def without_rows(model: nn.Module) -> Iterator[None]:
    """Makes `state_dict` and `load_state_dict` skip the rows, which snapshots store separately."""
    modules = rows_in(model)
    for rows in modules:
        rows.in_state_dict = False
    try:
        yield
    finally:
        for rows in modules:
            rows.in_state_dict = True


def _store_keys(model: nn.Module) -> dict[Rows, dict[str, str]]:
    """A table is stored under its own name, or under its module's path if that is the default or taken."""
    modules = [(rows, path) for path, rows in model.named_modules() if isinstance(rows, Rows)]
    paths = {rows: uncompiled(path).rpartition(".")[0] for rows, path in modules}
    uses = Counter(name for rows in paths for name in rows.configs)

    def key(path: str, name: str) -> str:
        if name == "table":
            return path or name
        return name if uses[name] == 1 and name not in paths.values() else f"{path}.{name}"

    return {rows: {name: key(path, name) for name in rows.configs} for rows, path in paths.items()}
