"""What the built-in models share: a table for each id feature, and the way from a batch to its vectors."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features import Features, Lookup, specs
from monolith_torch.features.batch import Batch
from monolith_torch.models.base_rate import BaseRate
from monolith_torch.models.migration import from_format_1
from monolith_torch.models.standardize import Standardize
from monolith_torch.nn.collection import DynamicEmbeddingCollection, Embeddings
from monolith_torch.nn.statistics import RunningStatistics
from monolith_torch.table.config import Segment, TableConfig
from monolith_torch.tasks import Tasks

TableOptions = Mapping[str, Any] | None

_SET_BY_THE_MODEL = ("name", "dim", "features", "segments")
_OPTIONS = [field.name for field in dataclasses.fields(TableConfig) if field.name not in _SET_BY_THE_MODEL]


class Model(nn.Module):
    """A base for ranking models. A subclass calls `embed` in its `forward(batch)`, and returns logits.

    Args:
        features: There is a table for each id feature and each statistic, named after it.
        dim: The length of each id's vector, or None for none.
        linear: Whether each id also has a first-order weight for each label.
        table: Options of `TableConfig` for all tables, and under "per_feature" for single ones:
            `{"min_count": 2, "per_feature": {"user_id": {"max_rows": 1_000_000}}}`.
        without_vectors: Features that have first-order weights alone.

    Each label's base rate is added to what `forward` returns. The arguments of a subclass's constructor are
    remembered, so that `mt.load` can build it again.
    """

    linear_optimizer: ClassVar[Mapping[str, Any] | None] = None  # where the vectors' does not suit
    arguments: dict[str, Any] | None
    sums_sequences: torch.Tensor  # as weights of format 1 were trained to

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not hasattr(cls.forward, "adds_base_rate"):
            cls.forward = _with_base_rate(cls.forward)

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
    ) -> None:
        super().__init__()
        if not isinstance(features, Features):
            raise InputError(
                f"a model takes features, such as `data.features`, not {type(features).__name__}"
            )
        if not features.ids or not features.labels:
            raise InputError(f"{type(self).__name__} needs at least one id feature and one label")
        names = [*features.id_names, *(statistic.name for statistic in features.statistics)]
        options = _options_by_feature(table or {}, names)
        self.tasks = Tasks(features)
        first_order = [Segment("linear", self.tasks.width, init="zeros")] if linear else []

        self._sequences = [
            spec.name for spec in features.ids if _is_sequence(spec) and "mode" not in options(spec.name)
        ]

        def config(name: str) -> TableConfig:
            own = options(name)
            if name in self._sequences:
                own["mode"] = "sqrtn"  # a sum of 50 vectors would drown the other features
            init = {key: own.pop(key) for key in ("init", "init_scale") if key in own}
            vector = [] if dim is None or name in without_vectors else [Segment("vector", dim, **init)]
            return TableConfig(name, segments=vector + first_order, **own)

        self.features = features
        self.table_count, self.vector_count = len(names), len(set(names) - set(without_vectors))
        self.tables = DynamicEmbeddingCollection([config(name) for name in names])
        self.statistics = RunningStatistics(features, options) if features.statistics else None
        self.standardize = Standardize(len(features.numbers))
        self.base_rate = BaseRate(self.tasks)
        self.register_buffer("sums_sequences", torch.tensor(False))

    def embed(self, batch: Batch) -> tuple[Embeddings, torch.Tensor]:
        """The rows of each feature, and the standardized numbers as [batch, numbers].

        `.stack("vector")` of the rows is [batch, vector_count, dim], and `.stack("linear")` is
        [batch, features, tasks.width].
        """
        ids = batch.ids if self.statistics is None else batch.ids | self.statistics(batch)
        return self.tables(ids), self.standardize(batch.numbers)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        from_format_1(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
        for name in self._sequences:
            self.tables.rows.pool_by(name, "sum" if self.sums_sequences else "sqrtn")


def _with_base_rate(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Not a hook, which a direct call of `forward` would pass by."""

    @functools.wraps(forward)
    def wrapper(self: Model, *args: Any, **kwargs: Any) -> Any:
        logits, batch = forward(self, *args, **kwargs), next(iter([*args, *kwargs.values()]), None)
        # A parent's `forward`, called through `super`, gives only a part of the logits.
        is_whole = type(self).forward is wrapper and isinstance(batch, Batch)
        return self.base_rate.added_to(logits, batch) if is_whole else logits

    wrapper.adds_base_rate = True  # type: ignore[attr-defined]
    return wrapper


def _is_sequence(spec: specs.Spec) -> bool:
    return isinstance(spec.value if isinstance(spec, Lookup) else spec, specs.Sequence)


def _options_by_feature(table: Mapping[str, Any], names: Sequence[str]) -> Callable[[str], dict[str, Any]]:
    shared = dict(table)
    per_feature = shared.pop("per_feature", None) or {}
    for name in per_feature.keys() - set(names):
        raise InputError(f"table.per_feature names {name!r}, and the features are {', '.join(names)}")
    for options in (shared, *per_feature.values()):
        if not isinstance(options, Mapping):
            raise InputError(
                f"table.per_feature holds a mapping of options for each feature, not {options!r}"
            )
        for key in options.keys() - set(_OPTIONS):
            raise InputError(f"a table has no option {key!r}; there are {', '.join(_OPTIONS)}")
    return lambda name: {**shared, **per_feature.get(name, {})}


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
