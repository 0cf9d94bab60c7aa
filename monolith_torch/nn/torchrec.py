"""TorchRec's two collections on dynamic tables: change the import, and feed raw 64-bit ids."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.nn.collection import DynamicEmbeddingCollection, Embeddings
from monolith_torch.nn.init_fn import initializer_of
from monolith_torch.table.config import TableConfig

with needs_extra("torchrec"):
    from torchrec import EmbeddingBagConfig, EmbeddingConfig, JaggedTensor, KeyedJaggedTensor, KeyedTensor

__all__ = ["EmbeddingBagCollection", "EmbeddingCollection"]

_HONOURED = {
    *("name", "num_embeddings", "embedding_dim", "feature_names", "pooling"),
    *("init_fn", "weight_init_min", "weight_init_max"),  # TorchRec makes the default `init_fn` of those two
}
_PRECISIONS = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}


class _TorchRecTables(DynamicEmbeddingCollection):
    def __init__(
        self,
        tables: Sequence[Any],
        device: torch.device | str | None,
        table_options: Mapping[str, Mapping[str, Any]] | None,
        options: Mapping[str, Any],
    ) -> None:
        table_options = table_options or {}
        if unknown := set(table_options) - {table.name for table in tables}:
            raise InputError(f"table_options names no such table: {', '.join(sorted(unknown))}")
        for table in tables:
            table.feature_names = table.feature_names or [table.name]  # TorchRec's models read this back
        own_rows = type(self).init_rows is not DynamicEmbeddingCollection.init_rows
        super().__init__(
            [_convert(table, {**options, **table_options.get(table.name, {})}, own_rows) for table in tables]
        )
        self._torchrec_configs = list(tables)
        # TorchRec users say "meta" to put off allocating, and nothing is allocated here anyway.
        if device is not None and torch.device(device).type != "meta":
            self.to(device)

    @property
    def device(self) -> torch.device:
        """The device on which embeddings are returned."""
        return self.rows.device


class EmbeddingBagCollection(_TorchRecTables):
    """A replacement for TorchRec's `EmbeddingBagCollection` whose tables have no fixed size.

    Args:
        tables: TorchRec's table configs. `num_embeddings` is not a limit: any 64-bit id can have a row.
        is_weighted: Whether the input has a weight for each id.
        device: The device on which embeddings are returned. The rows stay in host memory. "meta" is ignored.
        table_options: Options of `TableConfig` for single tables, by table name.
        **options: Options of `TableConfig` for all tables, such as `min_count`.

    Raises:
        InputError: A config has a setting or an initializer that dynamic tables do not support, or
            `table_options` names an unknown table.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        table_options: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(tables, device, table_options, options)
        self._is_weighted = is_weighted
        self._dims = [table.embedding_dim for table in tables for _ in table.feature_names]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Looks up and pools each feature.

        Args:
            features: The ids of every feature that the tables list.

        Returns:
            The pooled embeddings, whose values have the shape `[batch, sum of dimensions]`.

        Raises:
            InputError: A feature is missing, or the collection is weighted and the input has no weights.
        """
        if self._is_weighted and features.weights_or_none() is None:
            raise InputError("this collection is weighted, and the KeyedJaggedTensor has no weights")
        vectors = Embeddings(self.rows(features, self._own_init_rows(), self._is_weighted), self._places)
        return KeyedTensor(keys=list(vectors), length_per_key=self._dims, values=vectors.concat())

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._torchrec_configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class EmbeddingCollection(_TorchRecTables):
    """A replacement for TorchRec's `EmbeddingCollection` whose tables have no fixed size.

    Args:
        tables: TorchRec's table configs, all of one dimension. `num_embeddings` is not a limit: any 64-bit id
            can have a row.
        device: The device on which embeddings are returned. The rows stay in host memory. "meta" is ignored.
        need_indices: Whether each result has the ids as its `weights`, as in TorchRec.
        table_options: Options of `TableConfig` for single tables, by table name.
        **options: Options of `TableConfig` for all tables, such as `min_count`.

    Raises:
        InputError: The dimensions differ, a config has a setting or an initializer that dynamic tables do not
            support, or `table_options` names an unknown table.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        table_options: Mapping[str, Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        if len({table.embedding_dim for table in tables}) > 1:
            raise InputError("all tables of an EmbeddingCollection must have the same dimension")
        super().__init__(tables, device, table_options, options)
        self._need_indices = need_indices

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:  # type: ignore[override]
        """Looks up each id, without pooling.

        Args:
            features: The ids of every feature that the tables list.

        Returns:
            A `JaggedTensor` for each feature, whose values have the shape `[ids, dim]`.

        Raises:
            InputError: A feature is missing.
        """
        jagged = features.to_dict()
        vectors = super().forward({name: part.values() for name, part in jagged.items()})
        inputs = [jagged[feature] for table in self._torchrec_configs for feature in table.feature_names]
        return {
            name: JaggedTensor(
                values, lengths=part.lengths(), weights=part.values() if self._need_indices else None
            )
            for (name, values), part in zip(vectors.items(), inputs, strict=True)
        }

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._torchrec_configs

    def embedding_dim(self) -> int:
        return self._torchrec_configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        names = iter(self._places)
        return [[next(names) for _ in table.feature_names] for table in self._torchrec_configs]

    def need_indices(self) -> bool:
        return self._need_indices


def _convert(table: Any, options: Mapping[str, Any], has_init_rows: bool) -> TableConfig:
    precision = _PRECISIONS.get(table.data_type.name)
    honoured = _HONOURED | {"data_type"} if precision else _HONOURED
    for field in dataclasses.fields(table):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name not in honoured and (value := getattr(table, field.name)) != default:
            raise InputError(f"table {table.name!r}: a dynamic table cannot honour {field.name}={value}")
    first_values = initializer_of(table.init_fn, (max(table.num_embeddings, 1), table.embedding_dim))
    if first_values is None and not has_init_rows and "init" not in options:
        raise InputError(
            f"table {table.name!r}: init_fn, or weight_init_min and weight_init_max, must give a constant, "
            "or a uniform or normal distribution around zero; for other initial values, override init_rows"
        )
    mode = table.pooling.name.lower() if hasattr(table, "pooling") else "sum"
    settings = {**(first_values or {}), "mode": mode, "precision": precision, **options}
    return TableConfig(table.name, table.embedding_dim, table.feature_names, **settings)
