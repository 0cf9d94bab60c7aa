"""Where each dense weight of a new model was in an old one, by the names of features and labels."""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.models import Model
from monolith_torch.models.base import Axis, WeightLayout
from monolith_torch.models.layers import FirstOrder, Gains, Projection
from monolith_torch.nn.model_tables import without_rows
from monolith_torch.nn.past.past import Past
from monolith_torch.nn.rows import Rows
from monolith_torch.table.names import uncompiled
from monolith_torch.tasks.baselines import STATE_ROWS

LAYOUT_HINT = "docs/retraining.md says how a model of your own states its `weight_layout`"


@dataclass(frozen=True)
class Origin:
    """An old tensor and, for each axis of the new one, the old index of each position, or -1."""

    tensor: torch.Tensor
    places: list[np.ndarray]

    @property
    def has_added(self) -> bool:
        return any((places < 0).any() for places in self.places)

    def moved(self, old: torch.Tensor, onto: torch.Tensor | None = None) -> torch.Tensor:
        """Rearrange a tensor of the old shape into the new. Added positions are zeros, or from `onto`."""
        shape = [len(places) for places in self.places]
        new = old.new_zeros(shape) if onto is None else onto.to(old, copy=True)
        kept = [np.flatnonzero(places >= 0) for places in self.places]
        new[np.ix_(*kept)] = old[np.ix_(*(each[own] for each, own in zip(self.places, kept, strict=True)))]
        return new


def old_places(old: Axis, new: Axis, changed: Collection[str]) -> np.ndarray:
    """For each position along `new`, its index along `old`, or -1."""
    spans = _spans(old)
    starts = dict(zip(spans, itertools.accumulate((width for *_, width in spans), initial=0), strict=False))
    places = [np.empty(0, np.int64)]
    for span in _spans(new):
        key, _, width = span
        is_kept = span in starts and not any(name in changed for name in _names(key))
        places.append(starts[span] + np.arange(width) if is_kept else np.full(width, -1))
    return np.concatenate(places)


def carry_weights(old: Model, new: Model, changed: Collection[str], *, guess: bool) -> dict[Any, Origin]:
    """Fill `new`, and return its tensors' origins. With `guess`, undeclared axes are matched by size."""
    before, after, origins = _Weights(old), _Weights(new), {}
    if not guess and (unmatched := before.required ^ after.required):
        raise InputError(f"only one of the two models has {min(unmatched)}: give both the same layers")
    state, usual = dict(after.state), _usual_axes(old, new) if guess else []
    for identity, name in after.names.items():
        if identity not in before.names or any(owner in changed for owner in identity[1:]):
            continue
        own, source = state[name], before.state[old_name := before.names[identity]]
        if not isinstance(own, torch.Tensor):
            state[name] = source
            continue
        stated = dict(
            enumerate(itertools.zip_longest(before.axes.get(old_name, ()), after.axes.get(name, ())))
        )
        axes = [
            _fitting(stated.get(number), usual[::-1] if number else usual, sizes)
            for number, sizes in enumerate(itertools.zip_longest(source.shape, own.shape))
        ]
        if not all(axes):
            raise InputError(
                f"{name} is {list(source.shape)} in the old model and {list(own.shape)} in the new one: "
                f"give both the same sizes of layers. If features or labels are the cause, {LAYOUT_HINT}"
            )
        origin = origins[own] = Origin(source, [old_places(*pair, changed) for pair in filter(None, axes)])
        # Added inputs get zeros in matrices only. If a scale before one were zero too, neither could learn.
        is_matrix = isinstance(own, nn.Parameter) and own.ndim > 1
        state[name] = origin.moved(source.detach(), None if is_matrix else own.detach())
    with without_rows(new):
        new.load_state_dict(state)
    return origins


def _fitting(stated: Any, usual: list[tuple[Axis, Axis]], sizes: tuple[int, int]) -> tuple[Axis, Axis] | None:
    """An axis as the old and the new model have it."""
    options = [stated] if stated and stated != (None, None) else [*usual, (sizes[0], sizes[0])]
    return next((pair for pair in options if tuple(map(_width, pair)) == sizes), None)


class _Weights:
    """A model's dense state. `names` is keyed by identities that survive a reordering of labels."""

    def __init__(self, model: Model) -> None:
        with without_rows(model):
            self.state = model.state_dict(keep_vars=True)
        self.axes: dict[str, Any] = {}
        self._owners: dict[str, str] = {}
        base = _base_layout(model)
        try:
            for path, entry in {**base, **model.weight_layout()}.items():
                self._note(model, path, entry)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"{type(model).__name__}.weight_layout does not fit it ({error}): {LAYOUT_HINT}"
            ) from error
        tables = tuple(
            f"{path}." for path, module in model.named_modules() if isinstance(module, Rows | Past)
        )
        self.names = {self._identity(name): name for name in self.state if not name.startswith(tables)}
        self.required = {key[0] for key, name in self.names.items() if len(key) == 1 and name not in base}

    def _note(self, model: nn.Module, path: str, entry: Any) -> None:
        if path in self.state:
            self.axes[path] = entry
        elif isinstance(module := model.get_submodule(path), nn.ModuleList | nn.ModuleDict):
            for (key, _), owner in zip(module.named_children(), entry, strict=True):
                self._owners[f"{path}.{key}."] = owner
        else:
            outputs, inputs = entry
            layers = [name for name, each in module.named_modules(prefix=path) if isinstance(each, nn.Linear)]
            for layer in layers:
                own = outputs if layer == layers[-1] else None
                self.axes[f"{layer}.weight"] = own, inputs if layer == layers[0] else None
                self.axes[f"{layer}.bias"] = (own,)

    def _identity(self, name: str) -> tuple[str, ...]:
        """The name without its list indices, followed by the feature or label that owns each list item."""
        items = [prefix for prefix in sorted(self._owners, key=len) if name.startswith(prefix)]
        for prefix in reversed(items):
            name = f"{prefix[:-1].rpartition('.')[0]}.*.{name[len(prefix) :]}"
        return uncompiled(name), *(self._owners[prefix] for prefix in items)


def _base_layout(model: Model) -> WeightLayout:
    """The layout of the parts that every model has, and of the built-in layers."""
    numbers, outputs = model.features.number_places, model.output_layout
    figures = [STATE_ROWS, len(model.base_rate.get_extra_state()) - STATE_ROWS]
    layout: dict[str, Any] = {
        **{f"standardize.{name}": (numbers,) for name in ("count", "mean", "variance")},
        "standardize.nonzero": (None, numbers),
        "base_rate.offset": (outputs,),
        "base_rate._extra_state": (figures, outputs),
    }
    for path, module in model.named_modules():
        if isinstance(module, FirstOrder):
            layout |= {f"{path}.weight": (numbers, outputs), f"{path}.bias": (outputs,)}
        elif isinstance(module, Gains) and module.names:
            layout[f"{path}.weight"] = (module.names,)
        elif isinstance(module, Projection):
            layout[f"{path}.matrices"] = module.projected
    return layout


def _usual_axes(old: Model, new: Model) -> list[tuple[Axis, Axis]]:
    """Candidate axes, from the likeliest for a matrix's rows to the likeliest for its columns."""

    def usual(model: Model) -> list[Axis]:
        return [model.output_layout, model.features.number_places, model.vector_dims, model.input_layout]

    return list(zip(usual(old), usual(new), strict=True))


def _spans(axis: Axis) -> list[tuple[Hashable, int, int]]:
    """The name of each span, how often that came before, and its width. A plain width has the name None."""
    spans, seen = [], Counter[Hashable]()
    for part in [axis] if isinstance(axis, Mapping | int) else axis:
        for key, span in part.items() if isinstance(part, Mapping) else [(None, part)]:
            spans.append((key, seen[key], span.stop - span.start if isinstance(span, slice) else span))
            seen[key] += 1
    return spans


def _width(axis: Axis | None) -> int | None:
    return None if axis is None else sum(width for *_, width in _spans(axis))


def _names(key: Hashable) -> Collection[Hashable]:
    return key if isinstance(key, tuple | frozenset) else [key]
