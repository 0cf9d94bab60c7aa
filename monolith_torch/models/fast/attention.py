"""Pooling and attention from one pull of distinct rows, with no tensor of every example's events."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from monolith_torch.kernels.dense import attention as kernels
from monolith_torch.models.fast.tensors import as_array
from monolith_torch.nn.lookup.pull import PooledLookup
from monolith_torch.nn.row_parameter import accumulate
from monolith_torch.nn.rows import DistinctRows
from monolith_torch.table.memory import buffers


class PulledRows:
    """The distinct rows of one lookup, each an embedding followed by first-order weights."""

    def __init__(self, pulled: DistinctRows) -> None:
        self._fused, self._lookup = pulled.fused, pulled.lookup
        self._vectors, self._linear = _Segments.apply(pulled, *pulled.fused.parameters)

    def pooled(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Both segments of the features that are pooled, each as [batch, features, dim]."""
        names = self._fused.features
        lookup = self._lookup.of_features(
            [at for at, name in enumerate(names) if name not in self._fused.unpooled]
        )
        return _Pool.apply(lookup, self._vectors), _Pool.apply(lookup, self._linear)

    def attended(self, fields: Sequence[str], queries: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """What `din.Attention` makes of the sum of these unpooled features."""
        table_features, modes, row_offsets, feature_bags, bag_offsets, inverse = self._lookup.route
        own = np.array([self._fused.features.index(name) for name in fields])
        shapes = (len(queries), places.shape[1]), (len(queries), len(places), self._vectors.shape[1])
        if {self._lookup.packed.shapes[at] for at in own} != {shapes[0]} or queries.shape != shapes[1]:
            # Kernels check no bounds.
            raise ValueError(f"queries of {list(queries.shape)} do not fit {fields}")
        tables = table_features.searchsorted(own, side="right") - 1
        route = feature_bags[own], row_offsets[tables], modes[own], bag_offsets, inverse
        return _Attend.apply(route, self._vectors, queries, places).flatten(1)


class _Segments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pulled: DistinctRows, *parameters: torch.Tensor) -> Any:
        ctx.pulled, ctx.parameters = pulled, parameters
        return tuple(map(torch.clone, torch.from_numpy(pulled.rows).split(pulled.fused.dims, dim=1)))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.pulled.is_trained:
            trained = zip(ctx.parameters, gradients, ctx.needs_input_grad[1:], strict=True)
            accumulate(ctx.pulled.lookup.touched, [(own, of) for own, of, wanted in trained if wanted])
        return (None,) * (1 + len(gradients))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: PooledLookup, rows: torch.Tensor) -> Any:
        ctx.lookup = lookup
        return lookup.pool(as_array(rows), [rows.shape[1]])[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, ctx.lookup.unpool(gradient)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Any, rows: torch.Tensor, queries: torch.Tensor, places: torch.Tensor) -> Any:
        (heads, length), asked = places.shape, as_array(queries)
        scratch = _empty((length, rows.shape[1])), np.empty(length, bool)
        weights, interests = buffers.empty((len(asked), heads, length), np.float32), _empty(asked.shape)
        kernels.forward(route, as_array(rows), asked, as_array(places), scratch, weights, interests)
        ctx.kept = route, as_array(rows), (asked, weights, interests), scratch
        return torch.from_numpy(interests)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        _, rows, (queries, weights, _), _ = ctx.kept
        found = buffers.empty(weights.shape, np.float32), _empty(queries.shape), _empty(rows.shape)
        found[2].fill(0)
        kernels.backward(*ctx.kept, as_array(gradient), *found)
        of_scores, of_queries, of_rows = map(torch.from_numpy, found)
        return None, of_rows, of_queries, of_scores.sum(dim=0)


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    """Torch's memory begins at a cache line, and NumPy's would split each vector over two."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
