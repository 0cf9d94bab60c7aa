"""Filling a new run's model and optimizer from an old run's last snapshot."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.saved_model import ModelSpec, load_dense, original
from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.checkpoint.versions.stored import Versions
from monolith_torch.errors import InputError, first_line
from monolith_torch.features import Features
from monolith_torch.io import Location, StoragePath
from monolith_torch.models import Model
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.model_tables import dense_parameters, rows_in, store_of
from monolith_torch.nn.retrieval.packing import repacked
from monolith_torch.nn.rows import Rows
from monolith_torch.table.config import TableConfig
from monolith_torch.training.progress import earlier_runs
from monolith_torch.training.progress.train_progress import TrainProgress
from monolith_torch.training.run_state import RunState
from monolith_torch.training.warm_start.matching import names_in, redefined, with_old_quantiles
from monolith_torch.training.warm_start.optimizer_state import carry_state, stored_states
from monolith_torch.training.warm_start.probe import answer_alike
from monolith_torch.training.warm_start.rows import KeptTable, carried
from monolith_torch.training.warm_start.weights import LAYOUT_HINT, carry_weights, old_places

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 8


def begin_from(run_dir: Location, state: RunState) -> None:
    """Every worker calls this, before the first step."""
    name = str(StoragePath(run_dir))
    snapshot = state.workers.on_leader(lambda: Versions(run_dir).chosen(to_train=True).last)
    recipe = ModelSpec.from_bytes(snapshot.read("recipe"))
    stored = tensor_file.from_bytes(snapshot.read("trainer"))
    before = recipe.features
    state.set_features(with_old_quantiles(state.features, before) if state.has_features else before)
    try:
        if old := _rebuilt(recipe, original(state.model)):
            changed = _carry_by_name(snapshot, old, state, stored["optimizer"])
        else:
            changed = _carry_whole(snapshot, before, state)
    except InputError as error:
        raise type(error)(f"warm_start={name}: {error}") from error
    state.workers.copy_from(0, dense_parameters(state.model))
    state.clock.load_state_dict(stored["clock"])
    inherited = stored["optimizer"].get("inherited_examples") or 0
    state.train_step.batch_sizes.inherited = inherited + snapshot.summary["examples"]
    state.data_kind = snapshot.summary["data"]
    state.label_check.has_passed = (
        snapshot.step > 0 and set(state.features.labels) <= set(before.labels) - changed
    )
    notes = {earlier_runs.NOTE: earlier_runs.note_of(name, before, stored["ledger"])}
    state.progress = TrainProgress(notes=notes, workers=state.workers)
    _report(f"{name} at step {snapshot.step:,}", names_in(before), names_in(state.features), changed)


def _rebuilt(recipe: ModelSpec, model: nn.Module) -> Model | None:
    """The old model, with no weights, if the new one's class can build it. Nothing is imported."""
    kind, old_kind = (
        each.target.rpartition(".")[2] for each in (ModelSpec.of(model, recipe.features), recipe)
    )
    if kind != old_kind:
        raise InputError(f"its model is a {old_kind}, and this one is a {kind}")
    if not isinstance(model, Model) or kind != type(model).__name__:
        return None
    if (arguments := model.arguments if recipe.arguments is None else recipe.arguments) is None:
        return None
    try:
        return type(model)(recipe.features, **arguments)
    except TypeError as error:
        raise InputError(f"its {kind} cannot be built from {arguments}: {first_line(error)}") from error


def _carry_whole(snapshot: Snapshot, before: Features, state: RunState) -> set[str]:
    if names_in(before) != names_in(state.features) or redefined(before, state.features):
        raise InputError(
            "its features differ, and only a subclass of mt.models.Model with named arguments can tell which "
            f"weights belong to which: {LAYOUT_HINT}"
        )
    snapshot.check_tables(list(state.store.configs))
    state.rewind(snapshot)
    return set()


def _carry_by_name(snapshot: Snapshot, old: Model, state: RunState, optimizer: Mapping[str, Any]) -> set[str]:
    """Copy the weights by feature name. Returns the shared features and labels that start afresh anyway."""
    new = original(state.model)
    assert isinstance(new, Model)
    snapshot.check_tables(list(store_of(old).configs))
    load_dense(old, snapshot.read("dense"))
    changed = redefined(old.features, new.features)
    tables = _keep_tables(old, new, changed)
    kept_tables = {table.old.name for table in tables.values()}
    before, after = _table_of_each(old), _table_of_each(new)
    changed |= {
        name for name in before.keys() & after.keys() if not before[name] == after[name] in kept_tables
    }
    kept = set(names_in(old.features)) & set(names_in(new.features)) - changed
    if not kept - set(new.features.labels):
        raise InputError("no feature has the name, the definition and the dimension that it had there")

    states = stored_states(old, optimizer)
    new.prepare_warm_start(old, kept)
    is_stated = "weight_layout" in vars(type(new))
    origins = carry_weights(old, new, changed, guess=not is_stated)
    if not is_stated and not answer_alike(old, new, tables, kept):
        raise InputError(
            f"the weights of a {type(new).__name__} cannot be matched to its features: {LAYOUT_HINT}"
        )
    carry_state(state.train_step.optimizer, origins, states, optimizer)
    records = (item for file in snapshot.rows for item in file.read(snapshot.folder))
    state.workers.on_leader(lambda: state.store.load(carried(records, tables)))
    return changed


def _table_of_each(model: Model) -> dict[str, str]:
    return {name: config.name for config in model.tables.rows.configs.values() for name in config.features}


def _keep_tables(old: Model, new: Model, changed: Collection[str]) -> dict[str, KeptTable]:
    """The tables to copy, by their names in the old store. The new ones take their seeds and clock."""
    modules = {path: module for path, module in old.named_modules() if isinstance(module, Rows)}
    outputs = old_places(old.output_layout, new.output_layout, changed)
    clock, features = max(rows.binding.clock for rows in rows_in(old)), set(names_in(new.features))
    tables = {}
    for path, rows in new.named_modules():
        if not isinstance(rows, Rows):
            continue
        rows.binding.clock, seeds = clock, {}
        for name in rows.configs.keys() & (modules[path].configs.keys() if path in modules else set()):
            before, after = modules[path].configs[name], rows.configs[name]
            is_past = path == "past.rows"
            readers = {name.rpartition(".")[0]} if is_past else {*before.features} & {*after.features}
            if path != "tables.rows" and not readers <= features and set(changed) - set(new.features.labels):
                raise InputError(
                    f"{min(changed)!r} has another definition, and the table {name!r} may hold its ids: "
                    "name that table's `features`"
                )
            columns = _columns(before, after, outputs if path == "tables.rows" else None)
            if readers and readers.isdisjoint(changed) and columns:
                tables[modules[path].keys[name]] = KeptTable(rows.keys[name], before, columns)
                seeds[name] = modules[path].seeds[name]
        rows.reseed(seeds)
    if old.past is not None and new.past is not None:
        new.past.set_extra_state(old.past.get_extra_state())
    if isinstance(old, RetrievalModel) and isinstance(new, RetrievalModel):
        _keep_catalogue(old, new, tables)
    return tables


def _keep_catalogue(old: RetrievalModel, new: RetrievalModel, tables: dict[str, KeptTable]) -> None:
    """Convert the catalogue. A column that the old items lack is empty until each item is seen again."""
    before, after = old.catalogue, new.catalogue
    if before.key not in tables or before.id_column != after.id_column:
        raise InputError(f"its item is {old.sides.item!r}, and this model's is another")
    are_kept = {
        name: name in before.columns and before.vector_columns.get(name) == after.vector_columns.get(name)
        for name in after.columns
    }
    repack = partial(repacked, names=before.columns, places=are_kept)
    tables[before.key] = dataclasses.replace(tables[before.key], repack=repack)


def _columns(old: TableConfig, new: TableConfig, outputs: np.ndarray | None) -> list[np.ndarray] | None:
    """Each segment's old column numbers, or None if the old rows do not fit.

    First-order weights follow their labels, as `outputs` maps them.
    """

    def is_by_label(segment: str) -> bool:
        return segment == "linear" and outputs is not None

    def shape(config: TableConfig) -> list[Any]:
        segments = [(each.name, is_by_label(each.name) or each.dim) for each in config.segments]
        return [config.hashing, config.buckets, segments]

    if shape(old) != shape(new):
        return None
    return [np.asarray(outputs) if is_by_label(each.name) else np.arange(each.dim) for each in new.segments]


def _report(source: str, before: list[str], after: list[str], changed: Collection[str]) -> None:
    def listed(names: Iterable[str]) -> str:
        shown, more = (names := list(names))[:_NAMES_SHOWN], len(names) - _NAMES_SHOWN
        return ", ".join(shown) + (f" and {more} more" if more > 0 else "")

    parts = {
        "kept": listed(name for name in after if name in before and name not in changed),
        "added": listed(name for name in after if name not in before),
        "dropped": listed(name for name in before if name not in after),
    }
    logger.info("Warm start from %s: %s.", source, "; ".join(f"{k} {v}" for k, v in parts.items() if v))
    if changed:
        logger.warning(
            "These have a different definition or table than in the old run, and start from scratch: %s.",
            listed(sorted(changed)),
        )
