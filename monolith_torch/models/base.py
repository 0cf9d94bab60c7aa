"""What the built-in models share: the tables of the id features, and the way from a batch to its vectors."""

import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Lookup, Ragged, specs
from monolith_torch.features.bags import Bags, PackedBags
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.recalled import Recalled
from monolith_torch.models.base_rate import BaseRate
from monolith_torch.models.layers import Gains
from monolith_torch.models.migration import from_bare_totals, from_format_1
from monolith_torch.models.standardize import Standardize
from monolith_torch.models.table_options import TableOptions, TablePlan
from monolith_torch.nn.collection import DynamicEmbeddingCollection, Embeddings
from monolith_torch.nn.lookup.packing import by_position
from monolith_torch.nn.model_tables import with_padding
from monolith_torch.nn.past.past import Past
from monolith_torch.table.config import Segment
from monolith_torch.tasks import Tasks

logger = logging.getLogger(__name__)

# The places along one axis of a tensor: a width, a slice or a width for each name, or a list of those.
Axis = int | Mapping[Any, slice | int] | Sequence[int | Mapping[Any, slice | int]]
WeightLayout = Mapping[str, Sequence[Axis | None] | Sequence[str]]

# Adagrad's first step is as long for a faint gradient as for a strong one, which leaves noise in every vector
# for a model to learn by heart. From a sum above 0, the early steps follow the gradient's size. They are
# short until the dense weights have grown, so those need a higher rate to go with it.
DAMPED_ADAGRAD = {"name": "adagrad", "lr": 0.1, "initial_accumulator_value": 0.1}
_FEW_VECTORS = 8
NO_IDS = Ragged(np.empty(0, np.int64), np.zeros(1, np.int64))


class Model(nn.Module):
    """A base for ranking models: a lookup, `embed`, and then a function of tensors, `forward_dense`.

    A subclass defines `forward_dense`, or else a `forward(batch)` that calls `embed`.

    Args:
        features: Each id feature has rows in the table that it names, and each statistic in its own.
            Each field of a history is a sequence, such as "recent.item".
        dim: The length of each id's vector, or None for none.
        linear: Whether each id also has a first-order weight for each output.
        table: Options of `TableConfig` for all tables, and under "per_feature" for single ones, which may
            also have a `dim`: `{"min_count": 2, "per_feature": {"user_id": {"dim": 32}}}`.
        without_vectors: Features that have first-order weights alone.
        unpooled: Sequences and histories that keep a vector for each position.

    Attributes:
        vector_dims: The dimension of each pooled feature that has a vector, in the order of `vectors`.
        input_layout: The columns of `torch.cat([vectors, numbers], dim=1)` that each feature has.
        input_width: The number of those columns.
        output_layout: The columns of the output that each label has.

    Each label's base rate is added to what `forward` returns. The arguments of a subclass's constructor are
    remembered, so that `mt.load` can build it again.
    """

    # By the parts of the trainer's `optimizer`. An `initial_accumulator_value` is in one example's gradients.
    optimizer_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    is_retrieval: ClassVar[bool] = False
    arguments: dict[str, Any] | None
    forward_dense: Callable[..., Any]  # takes what `dense_inputs` gives, by name, and nothing but tensors
    sums_sequences: torch.Tensor  # as weights of format 1 were trained to

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.forward, "adds_base_rate"):
            cls.forward = _with_base_rate(cls.forward)  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls)
        model.arguments = _named_arguments(cls, args, kwargs)
        return model

    def __init__(
        self,
        features: Features,
        dim: int | None = 16,
        *,
        linear: bool = False,
        table: TableOptions = None,
        without_vectors: Sequence[str] = (),
        unpooled: Sequence[str] = (),
    ) -> None:
        super().__init__()
        if not isinstance(features, Features):
            raise InputError(
                f"a model takes features, such as `data.features`, not {type(features).__name__}"
            )
        if features.sides and not self.is_retrieval:
            features = dataclasses.replace(features, sides=None)
        if not (features.labels or self.is_retrieval):
            raise InputError(
                f"there is nothing to predict: {type(self).__name__} needs at least one label in `labels`. "
                "If every row is a positive, train a TwoTower (model=two_tower)"
            )
        self.tasks = Tasks(features)
        tables, layouts = features.tables | features.past.tables, features.past.layouts
        plan, self._unpooled = TablePlan(table, tables, list(layouts)), _lengths(features, unpooled)
        self._history_fields = {name: list(each.tables) for name, each in layouts.items()}
        lengths = {
            part: size
            for name, size in self._unpooled.items()
            for part in self._history_fields.get(name, [name])
        }
        first_order = [Segment("linear", self.tasks.width, init="zeros")] if linear else []
        configs = plan.configs(dim, without_vectors, first_order)
        self.tables = DynamicEmbeddingCollection(configs, lengths)
        # An item that is in fifty histories has still occurred once.
        self.tables.rows.uncounted = frozenset(n for n, own in features.past.tables.items() if own != n)
        self.features = with_padding(features, self.tables)
        self.past = Past(features, plan.options) if features.past else None
        self.standardize = Standardize(features.number_width, [spec.size for spec in features.numbers])
        self.base_rate = BaseRate(self.tasks)
        self.register_buffer("sums_sequences", torch.tensor(False))

        modes = {name: plan.options(name).get("mode") for name in tables}
        sequences = [
            *(spec.name for spec in features.ids if _is_sequence(spec)),
            *chain(*self._history_fields.values()),
        ]
        self._sequences = [name for name in sequences if not modes[name]]
        self.tables.rows.pool_by({name: mode or "sum" for name, mode in modes.items()})
        self._pool_sequences()

        firsts = {name: config.segments[0] for config in configs for name in config.features}
        self._feature_dims = {name: first.dim * (first.name == "vector") for name, first in firsts.items()}
        pooled = [name for name in firsts if name not in lengths]
        self.vector_dims = {name: self._feature_dims[name] for name in pooled if self._feature_dims[name]}
        self.table_count, self.vector_count, self._has_linear = len(pooled), len(self.vector_dims), linear
        widths = self.vector_dims | {spec.name: spec.size for spec in features.numbers}
        ends = dict(zip(widths, accumulate(widths.values()), strict=True))
        self.input_layout = {name: slice(ends[name] - width, ends[name]) for name, width in widths.items()}
        self.input_width = sum(widths.values())
        self.output_layout = dict(zip(self.tasks.names, self.tasks.columns, strict=True))

    def forward(self, batch: Batch) -> Any:
        return self.forward_dense(**self.dense_inputs(batch))

    def embed(self, batch: Batch) -> tuple[Embeddings, torch.Tensor]:
        """The rows of each feature, and the standardized numbers as [batch, features.number_width].

        Of the rows, `.stack("vector")` is [batch, vector_count, dim] if all have one dimension,
        `.concat("vector")` is [batch, sum of vector_dims], and `.sequence(name)` gives an unpooled feature.
        """
        return self.tables(self.ids_of(batch)), self.standardize(batch.numbers)

    def ids_of(self, batch: Batch) -> Mapping[str, Bags]:
        """What the tables look up: the batch's ids, each statistic's bucket and each history's fields."""
        if self.past is None:
            return batch.ids
        past = self.past_of(batch)
        if not (isinstance(batch.ids, PackedBags) and batch.ids.is_packed):  # they may have been changed
            return {**batch.ids, **PackedBags.of(past.ids())}
        if past.prepared.get(self, [None])[0] is not batch.ids:
            found, fused = past.ids(), self.tables.rows.fused_tables
            names = (name for each in fused for name in each.features)
            ids = PackedBags.of(
                {name: found[name] if name in found else batch.ragged(name) for name in names}
            )
            past.prepared[self] = batch.ids, ids
        return past.prepared[self][1]

    def past_of(self, batch: Batch) -> Recalled:
        """The batch's histories and statistics: those that a trainer gave it, or else the stored ones."""
        if batch.past or self.past is None:
            return batch.past or Recalled({}, {})
        if self.training and batch.labels is not None and torch.is_grad_enabled():
            if self.features.histories:
                raise InputError("to train histories in a loop of your own, take model.batches_of(data)")
            _warn_of_idle_statistics()
        return self.past(batch)

    def batches_of(self, data: Dataset, batch_size: int = 1024) -> Iterable[Batch]:
        """For a loop of your own: those of `data`, each with its past. In `train` mode that takes them in."""
        data = data.with_features(self.features)
        return data.batches(batch_size) if self.past is None else self.past.batches(data, batch_size)

    def embed_history(self, batch: Batch, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A history's events as [batch, length, width], with the newest last, and their mask.

        An event is the vectors of its fields side by side: those of `of`, and then the time since.
        """
        if name not in self._history_fields:
            raise InputError(
                f"there is no history {name!r}; the model has {', '.join(self._history_fields) or 'none'}"
            )
        events = self.past_of(batch).histories[name]
        bags, length = events.ids(), events.layout.spec.length
        if name not in self._unpooled:
            bags = {field: by_position(own, length) for field, own in bags.items()}
        vectors = self._joined(self._look_up(bags), name).unflatten(0, (len(batch), length))
        return vectors, events.mask.to(vectors.device)

    def width_of(self, name: str) -> int:
        """Of a vector of this feature, or of an event of this history."""
        return sum(self._dims_of(name).values())

    def dense_inputs(self, batch: Batch) -> dict[str, Any]:
        """What `embed` finds, as the arguments of `forward_dense`.

        vectors     [batch, sum of vector_dims]
        numbers     [batch, features.number_width]
        linear      [batch, table_count, tasks.width], if the model has first-order weights
        sequences   for each unpooled feature, if there are any, [batch, length, dim] and its mask
        """
        rows, numbers = self.embed(batch)
        vectors = rows.concat("vector") if self.vector_count else numbers[:, :0]
        inputs: dict[str, Any] = {"vectors": vectors, "numbers": numbers}
        if self._has_linear and self.table_count:
            inputs["linear"] = rows.stack("linear")
        elif self._has_linear:
            inputs["linear"] = numbers.new_zeros(len(numbers), 0, self.tasks.width)
        if self._unpooled:
            inputs["sequences"] = {name: self._sequence(rows, name) for name in self._unpooled}
        return inputs

    def _dims_of(self, name: str) -> dict[str, int]:
        return {each: self._feature_dims[each] for each in self._history_fields.get(name, [name])}

    def _look_up(self, bags: Mapping[str, Ragged]) -> Embeddings:
        """The features that are left out get no rows."""
        return self.tables({**dict.fromkeys(self._feature_dims, NO_IDS), **bags})

    def _sequence(self, rows: Embeddings, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        vectors, masks = zip(
            *(rows.sequence(each, "vector") for each in self._history_fields.get(name, [name])), strict=True
        )
        return torch.cat(vectors, dim=-1), functools.reduce(torch.logical_or, masks)

    def _joined(self, rows: Embeddings, name: str) -> torch.Tensor:
        return torch.cat(
            [rows[each].flatten(0, -2)[:, : self._feature_dims[each]] for each in self._history_fields[name]],
            dim=1,
        )

    def _default_optimizers(self) -> Mapping[str, Mapping[str, Any]]:
        """`optimizer_defaults` for this model's features.

        The noise in the vectors adds up, so with many the damped rate falls. Their first steps stay as long.
        """
        if self.optimizer_defaults.get("rows") is not DAMPED_ADAGRAD:
            return self.optimizer_defaults
        share, rows = min(1.0, _FEW_VECTORS / max(self.vector_count, 1)), dict[str, Any](DAMPED_ADAGRAD)
        rows["lr"] *= share
        rows["initial_accumulator_value"] *= share**2
        return {**self.optimizer_defaults, "rows": rows}

    def weight_layout(self) -> WeightLayout:
        """Which weights belong to which feature or label, so that a warm start can carry them over.

        For a `Linear` or a `Sequential` of them, its outputs and its inputs; for a tensor, each of its axes;
        for a `ModuleList` or `ModuleDict`, the name that owns each item. See docs/retraining.md.
        """
        return {}

    def prepare_warm_start(self, old: Self, kept: Collection[str]) -> None:
        """Where other features give other layers, bring `old`, which is then thrown away, to this form."""
        for module in self.modules():
            if isinstance(module, Gains):
                module.silence_all_but(kept)

    def _pool_sequences(self) -> None:
        # A sum of 50 vectors would drown the other features.
        self.tables.rows.pool_by(dict.fromkeys(self._sequences, "sum" if self.sums_sequences else "sqrtn"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        from_format_1(self, state_dict, prefix)
        from_bare_totals(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._pool_sequences()


def _with_base_rate(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Not a hook, which a direct call of `forward` would pass by."""

    @functools.wraps(forward)
    def wrapper(self: Model, *args: Any, **kwargs: Any) -> Any:
        logits, batch = forward(self, *args, **kwargs), next(iter([*args, *kwargs.values()]), None)
        # A parent's `forward`, called through `super`, gives only a part of the logits.
        is_whole = type(self).forward is wrapper and not self.is_retrieval
        return self.base_rate.added_to(logits, batch) if is_whole and isinstance(batch, Batch) else logits

    wrapper.adds_base_rate = True  # type: ignore[attr-defined]
    return wrapper


@functools.cache
def _warn_of_idle_statistics() -> None:
    logger.warning("Statistics count nothing in a loop of your own, unless it takes model.batches_of(data).")


def _is_sequence(spec: specs.Spec) -> bool:
    return isinstance(spec.value if isinstance(spec, Lookup) else spec, specs.Sequence)


def _lengths(features: Features, unpooled: Sequence[str]) -> dict[str, int]:
    names = [unpooled] if isinstance(unpooled, str) else unpooled
    lengths = features.sequences | {spec.name: spec.length for spec in features.histories}
    if others := [name for name in names if name not in lengths]:
        known = ", ".join(lengths) or "none"
        raise InputError(
            f"only a sequence or a history can stay unpooled, and {others[0]!r} is not one; there are {known}"
        )
    return {name: lengths[name] for name in names}


def _named_arguments(
    cls: type[Model], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any] | None:
    """All arguments but the features, by name. Defaults count too, since a later version may change them."""
    signature = inspect.signature(cls.__init__)
    try:
        bound = signature.bind(None, *args, **kwargs)
    except TypeError:
        return None  # a copy is being made, or the constructor is about to name the mistake
    bound.apply_defaults()
    named = dict(list(bound.arguments.items())[2:])
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            named |= named.pop(name, {})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            return None
    return named
