"""Many tables behind one call."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.bags import PackedBags
from monolith_torch.nn.lookup.fused_tables import FusedTables, InitRows
from monolith_torch.nn.rows import DistinctRows, Embedded, Rows
from monolith_torch.nn.table_view import TableView, describe, expire, without_rows_line
from monolith_torch.table.config import TableConfig
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory.storage import draw_first_values

_TABLES_SHOWN = 40


class Embeddings(Mapping[str, torch.Tensor]):
    """The result of a collection's lookup: a mapping from each feature's name to its embeddings.

    Features are ordered by table, and then as each table lists them. `stack` and `concat` return all pooled
    features at once, and `sequence` returns an unpooled one.
    """

    def __init__(self, embedded: Sequence[Embedded], places: Mapping[str, tuple[int, int]]) -> None:
        self._embedded, self._places = embedded, places

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __getitem__(self, feature: str) -> torch.Tensor:
        fused, place = self._places[feature]
        return self._by_feature[fused][place]

    def __repr__(self) -> str:
        return f"Embeddings({', '.join(f'{name}: {list(vectors.shape)}' for name, vectors in self.items())})"

    def stack(self, segment: str | None = None) -> torch.Tensor:
        """Stacks the embeddings of all pooled features.

        If all tables have the same group and segments, selecting one segment usually copies nothing.

        Args:
            segment: The segment to take, from those features that have it. The default is whole embeddings.

        Returns:
            A tensor of shape `[batch, features, dim]`.

        Raises:
            InputError: The dimensions differ, or no pooled feature has the segment.
        """
        if isinstance(parts := self._pooled(segment), torch.Tensor):
            return parts
        if len(dims := {part.shape[-1] for part in parts}) > 1:
            raise InputError(f"vectors of the dimensions {sorted(dims)} cannot be stacked: use `concat`")
        return torch.stack(parts, dim=-2)

    def concat(self, segment: str | None = None) -> torch.Tensor:
        """Concatenates the embeddings of all pooled features, whose dimensions may differ.

        Args:
            segment: The segment to take, from those features that have it. The default is whole embeddings.

        Returns:
            A tensor of shape `[batch, sum of dimensions]`.

        Raises:
            InputError: No pooled feature has the segment.
        """
        parts = self._pooled(segment)
        return parts.flatten(-2) if isinstance(parts, torch.Tensor) else torch.cat(parts, dim=-1)

    def sequence(self, feature: str, segment: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns an unpooled feature's embedding at each position, with the newest item last.

        Args:
            feature: A feature that the collection's `unpooled` names.
            segment: The segment to take. The default is whole embeddings.

        Returns:
            The embeddings as `[batch, length, dim]`, and a bool `[batch, length]` that is True where there is
                an item. Elsewhere the embeddings are zeros.

        Raises:
            InputError: The feature is not unpooled, or its table has no such segment.
        """
        fused, place = self._places.get(feature, (None, 0))
        if fused is None or not self._is_unpooled(fused, place):
            raise InputError(f"{feature!r} is not unpooled: name it in the constructor's `unpooled`")
        embedded = self._embedded[fused]
        if (vectors := _select(embedded, segment)) is None:
            raise InputError(f"the table of {feature!r} has no segment {segment!r}")
        return _split(embedded, vectors)[place], embedded.lookup.mask(place).to(vectors.device)

    def leave_uncounted(self) -> None:
        """Trains these rows without counting the lookup, so that it admits no id and delays no expiry."""
        for each in self._embedded:
            each.lookup.touched.counts = np.zeros_like(each.lookup.touched.counts)

    def _pooled(self, segment: str | None) -> torch.Tensor | list[torch.Tensor]:
        """Returns each pooled feature's embeddings, as one tensor if they are already stacked."""
        chosen = {
            fused: vectors
            for fused, each in enumerate(self._embedded)
            if (vectors := _select(each, segment)) is not None
        }
        if len(chosen) == 1:
            [(fused, vectors)] = chosen.items()
            if self._embedded[fused].lookup.side_by_side and not self._embedded[fused].fused.unpooled:
                self._embedded[fused].lookup.is_taken_whole = True
                return vectors
        split = {fused: _split(self._embedded[fused], vectors) for fused, vectors in chosen.items()}
        parts = [
            split[fused][place]
            for fused, place in self._places.values()
            if fused in split and not self._is_unpooled(fused, place)
        ]
        if not parts:
            raise InputError(f"no table of a pooled feature has a segment {segment!r}")
        return parts

    def _is_unpooled(self, fused: int, place: int) -> bool:
        tables = self._embedded[fused].fused
        return tables.features[place] in tables.unpooled

    @cached_property
    def _by_feature(self) -> list[Sequence[torch.Tensor]]:
        return [self._features_of(each) for each in self._embedded]

    def _features_of(self, embedded: Embedded) -> Sequence[torch.Tensor]:
        if embedded.lookup.side_by_side and len(embedded.vectors) == 1 and not torch.compiler.is_compiling():
            return embedded.lookup.split(embedded.vectors[0], embedded.fused.parameters[0])
        return _split(embedded, embedded.whole_rows())


def _select(embedded: Embedded, segment: str | None) -> torch.Tensor | None:
    if segment is None:
        return embedded.whole_rows()
    for parameter, vectors in zip(embedded.fused.parameters, embedded.vectors, strict=True):
        if parameter.segment == segment:
            return vectors
    return None


def _split(embedded: Embedded, vectors: torch.Tensor) -> Sequence[torch.Tensor]:
    if embedded.lookup.side_by_side:
        return vectors.unbind(-2)
    packed = embedded.lookup.packed
    parts = vectors.split(np.diff(packed.feature_bags).tolist())
    return [part.view(*shape, vectors.shape[-1]) for part, shape in zip(parts, packed.shapes, strict=True)]


class DynamicEmbeddingCollection(nn.Module):
    """Several dynamic tables that are looked up in one call.

    The cost of a lookup depends on the number of ids, and not on the number of tables. `collection["user"]`
    is a `TableView` of one table, and iterating gives the tables' names. A subclass may override `forward`
    and `init_rows`.

    Args:
        tables: The settings of each table. A feature that is in several tables is returned once for each,
            under the name `feature@table`.
        unpooled: The length of each feature that is to be returned as a sequence, by feature name.

    Raises:
        InputError: Two tables have the same name, a table lists a feature twice, or `unpooled` has an unknown
            feature or an invalid length.

    Examples:
        >>> tables = DynamicEmbeddingCollection([TableConfig("item", dim=8, features=["shown", "bought"])])
        >>> tables({"shown": torch.tensor([1, 2]), "bought": torch.tensor([[1, 5, 6], [2, 2, 9]])})
        Embeddings(shown: [2, 8], bought: [2, 3, 8])
    """

    def __init__(self, tables: Sequence[TableConfig], unpooled: Mapping[str, int] | None = None) -> None:
        super().__init__()
        for name, length in (unpooled or {}).items():
            if not any(name in config.features for config in tables):
                raise InputError(f"unpooled names {name!r}, which no table has as a feature")
            if not isinstance(length, int) or length < 1:
                raise InputError(f"the length of the unpooled {name!r} must be at least 1, not {length!r}")
        self.rows = Rows(tables, unpooled)
        self._places = _output_places(tables, self.rows.fused_tables)

    def forward(self, features: Any) -> Embeddings:
        """Looks up the embeddings of all features.

        Args:
            features: A mapping from each feature's name to integer ids or `Bags`, or a TorchRec
                `KeyedJaggedTensor`. Features that no table lists are ignored.

        Returns:
            The embeddings by feature. Ids of any shape give `[..., dim]`. `Bags` are pooled by their table's
                `mode`, and give `[bags, dim]`.

        Raises:
            InputError: A feature is missing, its ids are not integers, or its offsets do not fit them.
        """
        return Embeddings(self.rows(features, self._own_init_rows()), self._places)

    def init_rows(self, table: str, ids: torch.Tensor) -> torch.Tensor:
        """Returns the initial embeddings of new ids. Override it to choose them yourself.

        It is called at each training lookup until the id has a row, so its result should depend only on the
        table and the id.

        Args:
            table: The table's name.
            ids: Distinct ids that have no row there, as int64 `[n]`.

        Returns:
            Finite values, as float32 `[n, dim]`.
        """
        return torch.from_numpy(draw_first_values(self.rows.configs[table], as_ids(ids).reshape(-1)))

    def __getitem__(self, table: str) -> TableView:
        return TableView(self.rows, table, self.init_rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self.rows.configs)

    def stats(self) -> dict[str, dict[str, float]]:
        """Returns what `TableView.stats` does for every table, by table name."""
        by_key = self.rows.store.stats(list(self.rows.keys.values()))
        return {name: by_key[key] for name, key in self.rows.keys.items()}

    def expire(self) -> int:
        """Removes the expired rows of every table that has `expire_after`.

        It warns, and removes nothing, if `mt.set_clock` has not been called.

        Returns:
            The number of rows that were removed.
        """
        return expire(self.rows, list(self.rows.configs))

    def __repr__(self) -> str:
        return without_rows_line(super().__repr__())

    def extra_repr(self) -> str:
        lines = [
            f"{name}: {describe(self.rows.configs[name], stats)}" for name, stats in self.stats().items()
        ]
        more = [f"... and {len(lines) - _TABLES_SHOWN} more"] if len(lines) > _TABLES_SHOWN else []
        return "\n".join(lines[:_TABLES_SHOWN] + more)

    def _distinct_rows(self, features: Mapping[str, Any], size: int) -> DistinctRows | None:
        return self.rows.distinct_rows(features, size, self._own_init_rows())

    def _prefetch(self, features: Mapping[str, Any], submit: Callable[..., Future]) -> None:
        if self._reads_only(features):
            self.rows.prefetch(features, self._own_init_rows(), submit)

    def _prepare(self, features: Mapping[str, Any]) -> None:
        if isinstance(features, PackedBags) and self._reads_only(features):
            self.rows.prepare(features)

    def _reads_only(self, features: Mapping[str, Any]) -> bool:
        given = set(features)
        return all(given.issuperset(fused.features) for fused in self.rows.fused_tables)

    def _own_init_rows(self) -> InitRows | None:
        is_default = type(self).init_rows is DynamicEmbeddingCollection.init_rows
        return None if is_default and "init_rows" not in vars(self) else self.init_rows


def _output_places(
    tables: Sequence[TableConfig], fused_tables: Sequence[FusedTables]
) -> dict[str, tuple[int, int]]:
    """For each output's name, which `FusedTables` has it and its place there."""
    places = {}
    for number, fused in enumerate(fused_tables):
        pairs = [(config.name, feature) for config in fused.configs for feature in config.features]
        places.update({pair: (number, place) for place, pair in enumerate(pairs)})
    uses = Counter(feature for config in tables for feature in config.features)
    if len(places) != uses.total():
        raise InputError("a table lists one of its features twice")
    return {
        feature if uses[feature] == 1 else f"{feature}@{config.name}": places[config.name, feature]
        for config in tables
        for feature in config.features
    }
