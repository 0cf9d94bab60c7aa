"""The base class of the built-in models: their embedding tables, and the lookup of a batch."""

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

# The layout of one axis of a tensor: a width, a slice or width for each name, or a list of those.
Axis = int | Mapping[Any, slice | int] | Sequence[int | Mapping[Any, slice | int]]
WeightLayout = Mapping[str, Sequence[Axis | None] | Sequence[str]]

# From an accumulator of 0, Adagrad's first step is as large for a tiny gradient as for a strong one. That
# leaves noise in every embedding, which the model then memorizes. From a positive accumulator, early steps
# are proportional to the gradient. They stay small until the dense weights have grown, so those need a higher
# learning rate to match.
DAMPED_ADAGRAD = {"name": "adagrad", "lr": 0.1, "initial_accumulator_value": 0.1}
_FEW_VECTORS = 8
NO_IDS = Ragged(np.empty(0, np.int64), np.zeros(1, np.int64))


class Model(nn.Module):
    """The base class of ranking models: an embedding lookup, followed by a function of tensors.

    A subclass defines either `forward_dense`, which takes what `dense_inputs` returns, or a `forward(batch)`
    that calls `embed`. Each label's base rate is added to what `forward` returns. The arguments of a
    subclass's constructor are recorded, so that `mt.load` can build it again.

    Args:
        features: The features and labels, usually `data.features`. Each id feature and statistic gets an
            embedding table, unless it shares one. Each field of a history is a sequence feature with a name
            such as "recent.item".
        dim: The embedding dimension, or None for first-order weights alone.
        linear: Whether each id also has a first-order weight for each output.
        table: Options of `TableConfig` for all tables. The key "per_feature" holds options for single
            features, which may include `dim`: `{"min_count": 2, "per_feature": {"user_id": {"dim": 32}}}`.
        without_vectors: Features that have first-order weights and no embedding.
        unpooled: Sequences and histories that keep an embedding for each position.

    Attributes:
        features: The features that the model reads, including any that it has added.
        tasks: The `Tasks` of the labels. The output has `tasks.width` columns.
        tables: The `DynamicEmbeddingCollection` that holds the embeddings.
        vector_dims: The dimension of each pooled feature that has an embedding, in the order of `vectors`.
        input_layout: Each feature's slice of the columns of `torch.cat([vectors, numbers], dim=1)`.
        input_width: The number of those columns.
        output_layout: Each label's slice of the output's columns.

    Raises:
        InputError: The features have no label, a table option is invalid, or `unpooled` names a feature that
            is not a sequence or a history.
    """

    # Keyed like the trainer's `optimizer`. `initial_accumulator_value` is in units of one example's gradient.
    optimizer_defaults: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    is_retrieval: ClassVar[bool] = False
    arguments: dict[str, Any] | None
    forward_dense: Callable[..., Any]
    """The dense network, as a method that a subclass defines.

    It takes the tensors of `dense_inputs` as keyword arguments and reads no table, so it can be compiled and
    exported. It returns `[batch, tasks.width]`, before the base rate is applied.
    """
    sums_sequences: torch.Tensor  # True for weights of format 1, which were trained with summed sequences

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
        """Computes the outputs for a batch, including each label's base rate.

        Args:
            batch: The examples, encoded by `self.features`.

        Returns:
            Logits, or values for a regression label, as float32 `[batch, tasks.width]`.
        """
        return self.forward_dense(**self.dense_inputs(batch))

    def embed(self, batch: Batch) -> tuple[Embeddings, torch.Tensor]:
        """Looks up a batch's embeddings and standardizes its numeric features.

        Args:
            batch: The examples, encoded by `self.features`.

        Returns:
            The `Embeddings` by feature name, and the numeric features as float32
                `[batch, features.number_width]`. The embeddings have the segment "vector" and, with
                `linear=True`, the segment "linear".
        """
        return self.tables(self.ids_of(batch)), self.standardize(batch.numbers)

    def ids_of(self, batch: Batch) -> Mapping[str, Bags]:
        """Returns the ids to look up: the batch's own, each statistic's bucket and each history's fields."""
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
        """Returns a batch's histories and statistics.

        Args:
            batch: The examples.

        Returns:
            Those that the trainer or `batches_of` attached to the batch, or else the model's stored ones.

        Raises:
            InputError: A model with histories is being trained on a batch that has none attached.
        """
        if batch.past or self.past is None:
            return batch.past or Recalled({}, {})
        if self.training and batch.labels is not None and torch.is_grad_enabled():
            if self.features.histories:
                raise InputError(
                    "to train histories in a custom training loop, iterate over model.batches_of(data)"
                )
            _warn_of_idle_statistics()
        return self.past(batch)

    def batches_of(self, data: Dataset, batch_size: int = 1024) -> Iterable[Batch]:
        """Iterates over a data set with histories and statistics attached, for a training loop of your own.

        In training mode, the data's events are also added to the model's stored histories and statistics.

        Args:
            data: The data set, which is encoded by the model's features.
            batch_size: The number of examples in a batch.

        Returns:
            The batches, in the data set's order.
        """
        data = data.with_features(self.features)
        return data.batches(batch_size) if self.past is None else self.past.batches(data, batch_size)

    def embed_history(self, batch: Batch, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        """Looks up the embeddings of a history's events.

        An event is the concatenated embeddings of its fields: those in `of`, and then the time since it.

        Args:
            batch: The examples.
            name: The history's name.

        Returns:
            The events as float32 `[batch, length, width_of(name)]` with the newest last, and a bool
                `[batch, length]` that is True where there is an event.

        Raises:
            InputError: The model has no such history.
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
        """Returns the dimension of a feature's embedding, or of one event of a history.

        Args:
            name: The name of an id feature, a statistic or a history.

        Raises:
            KeyError: The model has no such feature.
        """
        return sum(self._dims_of(name).values())

    def dense_inputs(self, batch: Batch) -> dict[str, Any]:
        """Calls `embed` and returns the keyword arguments of `forward_dense`.

        Args:
            batch: The examples, encoded by `self.features`.

        Returns:
            A dict of float32 tensors. `vectors` is the concatenated pooled embeddings,
                `[batch, sum of vector_dims]`. `numbers` is `[batch, features.number_width]`, standardized.
                With `linear=True`, `linear` is `[batch, pooled features, tasks.width]`. With `unpooled`,
                `sequences` maps each of those names to a pair: `[batch, length, width]` and its bool mask.
        """
        rows, numbers = self.embed(batch)
        vectors = rows.concat("vector") if self.vector_count else numbers[:, :0]
        inputs: dict[str, Any] = {"vectors": vectors, "numbers": numbers}
        if self._has_linear and self.table_count:
            inputs["linear"] = rows.stack("linear")
        elif self._has_linear:
            inputs["linear"] = numbers.new_zeros(numbers.shape[0], 0, self.tasks.width)
        if self._unpooled:
            inputs["sequences"] = {name: self._sequence(rows, name) for name in self._unpooled}
        return inputs

    def _dims_of(self, name: str) -> dict[str, int]:
        return {each: self._feature_dims[each] for each in self._history_fields.get(name, [name])}

    def _look_up(self, bags: Mapping[str, Ragged]) -> Embeddings:
        """Looks up only the features in `bags`."""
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
        """Returns `optimizer_defaults`, adjusted for the number of embeddings.

        The embeddings' noise adds up, so the damped learning rate falls when there are many. The accumulator
        falls with it, so that the first steps keep their size.
        """
        if self.optimizer_defaults.get("rows") is not DAMPED_ADAGRAD:
            return self.optimizer_defaults
        share, rows = min(1.0, _FEW_VECTORS / max(self.vector_count, 1)), dict[str, Any](DAMPED_ADAGRAD)
        rows["lr"] *= share
        rows["initial_accumulator_value"] *= share**2
        return {**self.optimizer_defaults, "rows": rows}

    def weight_layout(self) -> WeightLayout:
        """Describes which weights belong to which feature or label.

        Override it so that a warm start can copy the weights when features or labels have changed.

        Returns:
            A mapping from attribute paths to layouts. A `Linear`, or a `Sequential` of them, has the axes of
                its outputs and inputs. A tensor has an axis for each dimension. A `ModuleList` or
                `ModuleDict` has the feature or label that owns each item. An axis is None if it does not
                depend on the features. Otherwise it maps names to slices or widths, as `input_layout` does,
                or is a list of such mappings and plain widths.
        """
        return {}

    def prepare_warm_start(self, old: Self, kept: Collection[str]) -> None:
        """Is called before a warm start copies weights from `old`.

        Override it, and call `super()`, if the model's structure depends on its features.

        Args:
            old: The model that was loaded. Convert it in place to this model's structure. It is then
                discarded.
            kept: The names of the features that are carried over from `old`.
        """
        for module in self.modules():
            if isinstance(module, Gains):
                module.silence_all_but(kept)

    def _pool_sequences(self) -> None:
        # A plain sum of 50 embeddings would dominate the other features.
        self.tables.rows.pool_by(dict.fromkeys(self._sequences, "sum" if self.sums_sequences else "sqrtn"))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        from_format_1(self, state_dict, prefix)
        from_bare_totals(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._pool_sequences()


def _with_base_rate(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward`. A hook would be skipped by a direct call of `forward`."""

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
    logger.warning(
        "Statistics are not updated in a custom training loop, unless it iterates over "
        "model.batches_of(data)."
    )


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
