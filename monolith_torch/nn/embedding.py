"""The embedding modules that have one table."""

from typing import Any

import numpy as np
import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.bags import Bags
from monolith_torch.nn.eager import eager
from monolith_torch.nn.lookup.packing import check_bags
from monolith_torch.nn.lookup.pull import PooledLookup
from monolith_torch.nn.rows import Rows
from monolith_torch.nn.table_view import TableAccess, describe, without_rows_line
from monolith_torch.table.config import TableConfig
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory.storage import draw_first_values


class _OneTable(TableAccess, nn.Module):
    def __init__(self, dim: int, *, name: str = "table", **options: Any) -> None:
        super().__init__()
        self.rows, self._name = Rows([TableConfig(name, dim, **options)]), name
        self.dim = self.embedding_dim = self.config.dim

    @eager
    def lookup(self, ids: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Looks up embeddings, and says which ids have a row.

        Args:
            ids: Integer ids of any shape, or `Bags`.

        Returns:
            The embeddings as `[..., dim]`, and a bool tensor of shape `[...]` that is True where the id has a
                row. A bag counts as found if it has ids and all of them have rows.

        Raises:
            InputError: The ids are not integers.
        """
        vectors, lookup = self._embed(ids)
        return vectors, lookup.found().to(vectors.device)

    def init_rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Returns the initial embeddings of new ids. Override it to choose them yourself.

        It is called at each training lookup until the id has a row, so its result should depend only on the
        id.

        Args:
            ids: Distinct ids that have no row, as int64 `[n]`.

        Returns:
            Finite values, as float32 `[n, dim]`.
        """
        return torch.from_numpy(draw_first_values(self.config, as_ids(ids).reshape(-1)))

    def __repr__(self) -> str:
        return without_rows_line(super().__repr__())

    def extra_repr(self) -> str:
        return describe(self.config, self.stats())

    def _overrides(self, hook: str) -> bool:
        return hook in vars(self) or getattr(type(self), hook) is not getattr(_OneTable, hook)

    @eager
    def _embed(self, ids: Any) -> tuple[torch.Tensor, PooledLookup]:
        init_rows = (lambda _, ids: self.init_rows(ids)) if self._overrides("init_rows") else None
        (embedded,) = self.rows({self.config.features[0]: ids}, init_rows)
        return embedded.whole_rows().squeeze(-2), embedded.lookup


class DynamicEmbedding(_OneTable):
    """An `nn.Embedding` with no fixed size, in which any 64-bit id can have its own row.

    A lookup only reads. An id gets its row in the first optimizer step that trains it, subject to `min_count`
    and `admit_probability`. Until then it reads as zeros in `eval()` mode. In training it reads as its
    initial value, or as zeros if either of those options is set.

    Train the rows with an optimizer from `mt.optim`. `len(module)` is the number of rows, and `id in module`
    says whether an id has one. A subclass may override `forward`, `lookup` and `init_rows`.

    Args:
        dim: The embedding dimension.
        name: The table's name, which together with the seed determines the initial values.
        **options: Options of `TableConfig`, such as `min_count` and `expire_after`.

    Raises:
        InputError: An option is out of range.

    Examples:
        >>> users = DynamicEmbedding(16, min_count=2, expire_after="30d", max_rows=10_000_000)
        >>> users(torch.tensor([[196, -1, 196]])).shape
        torch.Size([1, 3, 16])
    """

    def forward(self, ids: Any) -> torch.Tensor:
        """Looks up embeddings.

        Args:
            ids: Integer ids of any shape, or `Bags`, which are pooled by the option `mode`.

        Returns:
            `[..., dim]`, or `[bags, dim]` with zeros for an empty bag. It has the module's device and dtype,
                by default float32.

        Raises:
            InputError: The ids are not integers.
        """
        return self.lookup(ids)[0] if self._overrides("lookup") else self._embed(ids)[0]


class DynamicEmbeddingBag(_OneTable):
    """An `nn.EmbeddingBag` with no fixed size. Ids get their rows as in `DynamicEmbedding`.

    Args:
        dim: The embedding dimension.
        mode: How a bag is pooled: "mean", "sum" or "max".
        include_last_offset: Whether `offsets` has a last element that is the number of ids.
        **options: Options of `TableConfig`, such as `name` and `min_count`.

    Raises:
        InputError: `mode` is unknown, or an option is out of range.

    Examples:
        >>> tags = DynamicEmbeddingBag(16, mode="sum")
        >>> tags(torch.tensor([7, 3, 4]), offsets=torch.tensor([0, 1, 1])).shape  # [7], [], [3, 4]
        torch.Size([3, 16])
    """

    def __init__(
        self, dim: int, mode: str = "mean", *, include_last_offset: bool = False, **options: Any
    ) -> None:
        if mode not in ("mean", "sum", "max"):
            raise InputError(f"mode={mode!r} must be one of 'mean', 'sum', 'max'")
        super().__init__(dim, mode="sum" if mode == "max" else mode, **options)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self, input: Any, offsets: torch.Tensor | None = None, per_sample_weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Looks up bags of ids, and pools each bag.

        Args:
            input: Integer ids as `[bags, length]`, flat ids with `offsets`, or `Bags`.
            offsets: For flat ids, the index at which each bag starts.
            per_sample_weights: A weight for each id, in the shape of `input`. It needs `mode="sum"`.

        Returns:
            `[bags, dim]`, with zeros for an empty bag. It has the module's device and dtype, by default
                float32.

        Raises:
            InputError: The ids are not integers, the offsets or weights do not fit them, or there are weights
                and the mode is not "sum".
        """
        bags = input if isinstance(input, Bags) else self._as_bags(input, offsets, per_sample_weights)
        if bags.weights is not None and self.mode != "sum":
            raise InputError(f"per-sample weights need mode='sum', not {self.mode!r}")
        if self.mode != "max" and not self._overrides("lookup"):
            return self._embed(bags)[0]
        # Pooling is fused with the lookup above. Here each id's own vector is needed first.
        check_bags(as_ids(bags.ids), as_ids(bags.offsets))
        vectors = self.lookup(bags.ids)[0]
        positions = torch.arange(1, len(vectors) + 1, device="cpu")
        if self.config.padding_idx is not None:
            positions[torch.from_numpy(as_ids(bags.ids) == self.config.padding_idx)] = 0
        return nn.functional.embedding_bag(
            positions.to(vectors.device),
            nn.functional.pad(vectors, (0, 0, 1, 0)),
            bags.offsets.to(vectors.device, torch.int64),
            mode=self.mode,
            per_sample_weights=None if bags.weights is None else bags.weights.to(vectors),
            include_last_offset=True,
            padding_idx=0,
        )

    @eager
    def _as_bags(self, input: Any, offsets: torch.Tensor | None, weights: torch.Tensor | None) -> Bags:
        ids = torch.from_numpy(as_ids(input))
        if weights is not None and weights.shape != ids.shape:
            raise InputError(
                f"per_sample_weights has shape {list(weights.shape)}, and the ids {list(ids.shape)}"
            )
        if ids.ndim == 2 and offsets is None:
            ends = np.arange(len(ids) + 1) * ids.shape[1]
        elif ids.ndim == 1 and offsets is not None and offsets.ndim == 1:
            ends = as_ids(offsets) if self.include_last_offset else np.append(as_ids(offsets), len(ids))
        else:
            raise InputError("expected ids of shape [bags, length] with no offsets, or flat ids with offsets")
        return Bags(ids.view(-1), torch.from_numpy(ends), None if weights is None else weights.reshape(-1))
