"""One lookup in a set of fused tables, and its backward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from monolith_torch.features.ragged import offsets_of
from monolith_torch.kernels import pooling
from monolith_torch.nn.lookup.packing import ONE_ID_EACH, Packed
from monolith_torch.nn.row_parameter import PendingUpdate, RowParameter, accumulate
from monolith_torch.table.memory import buffers
from monolith_torch.table.threads import spread_evenly


@dataclass
class PooledLookup:
    """Ties the vectors that the caller gets to the distinct rows that the store gave.

    Features of one shape come out side by side, as [*shape, features, dim], which is how models use them.
    Otherwise their vectors follow one another, as [bags, dim].
    """

    packed: Packed
    table_features: np.ndarray
    modes: np.ndarray
    id_offsets: np.ndarray
    inverse: np.ndarray
    touched: PendingUpdate
    is_taken_whole: bool = False

    def __post_init__(self) -> None:
        packed, features = self.packed, len(self.packed.shapes)
        self.side_by_side = packed.shapes.count(packed.shapes[0]) == features
        self.shape = (*packed.shapes[0], features) if self.side_by_side else (int(packed.feature_bags[-1]),)
        if packed.weights is not None:
            # Torch pools weighted bags, from one vector an id: it differentiates by the weights too.
            self._kernel_shape: tuple[int, ...] = (len(packed.ids),)
            bags: tuple[Any, ...] = (packed.feature_ids, ONE_ID_EACH, self.inverse, packed.feature_ids, 1)
        else:
            self._kernel_shape = self.shape
            places = (np.arange(features), features) if self.side_by_side else (packed.feature_bags, 1)
            bags = (packed.feature_bags, packed.bag_offsets, self.inverse, *places)
        self._route = (self.table_features, self.modes, self.touched.batch.offsets, *bags)

    @property
    def route(self) -> tuple[np.ndarray, ...]:
        """From bags to rows, for a kernel that pools them itself."""
        return self._route[:6]

    def of_features(self, places: Sequence[int]) -> "PooledLookup":
        """The same for only these features, in their order. The lookup must have offsets and no weights."""
        packed, bounds = self.packed, self.packed.feature_ids
        ids = [slice(bounds[at], bounds[at + 1]) for at in places]
        lengths = [
            np.diff(packed.bag_offsets[packed.feature_bags[at] : packed.feature_bags[at + 1] + 1])
            for at in places
        ]
        bags, shapes = np.cumsum([0, *map(len, lengths)]), [packed.shapes[at] for at in places]
        own = Packed(
            np.concatenate([packed.ids[each] for each in ids]),
            offsets_of(np.concatenate(lengths)),
            bags,
            None,
            shapes,
        )
        tables = np.searchsorted(places, self.table_features)
        inverse = np.concatenate([self.inverse[each] for each in ids])
        return PooledLookup(own, tables, self.modes[places], own.feature_ids[tables], inverse, self.touched)

    def pool(self, rows: np.ndarray, dims: Sequence[int]) -> list[torch.Tensor]:
        """The vectors of each segment, not yet part of the graph."""
        outputs, column = [], 0
        for dim in dims:
            vectors = buffers.empty((*self._kernel_shape, dim), np.float32)
            spread_evenly(pooling.pool, self.id_offsets, *self._route, rows, column, vectors.reshape(-1, dim))
            outputs.append(torch.from_numpy(vectors))
            column += dim
        return outputs

    def unpool(self, gradient: torch.Tensor) -> torch.Tensor:
        dim = gradient.shape[-1]
        flat = gradient.to("cpu", torch.float32).contiguous().numpy().reshape(-1, dim)
        (places, stride), features = self._route[6:], len(self.packed.shapes)
        return self._unpool(
            flat.ctypes.data + 4 * dim * places[:features], np.full(features, stride * dim), dim
        )

    def unpool_features(self, gradients: Sequence[torch.Tensor]) -> torch.Tensor:
        """The same from a gradient for each feature, none of which is copied if its rows are contiguous."""
        dim = gradients[0].shape[-1]
        # Torch may leave zeros unwritten, and a sign to be flipped later.
        flat = [torch.zeros_like(each) if each._is_zerotensor() else each.resolve_neg() for each in gradients]
        flat = [each if each.ndim == 2 else each.reshape(-1, dim) for each in flat]
        flat = [each if each.stride(1) == 1 else each.contiguous() for each in flat]
        addresses = np.array([each.data_ptr() for each in flat])
        strides = np.array([each.stride(0) for each in flat])
        return self._unpool(addresses, strides, dim)

    def _unpool(self, addresses: np.ndarray, strides: np.ndarray, dim: int) -> torch.Tensor:
        by_row = buffers.empty((len(self.touched.counts), dim), np.float32)
        arguments = self.id_offsets, addresses, strides, np.empty(len(self.inverse), np.int64), by_row
        spread_evenly(pooling.unpool, self.id_offsets, *self.route, *arguments)
        return torch.from_numpy(by_row)

    def attach(
        self, vectors: list[torch.Tensor], parameters: Sequence[RowParameter], training: bool
    ) -> Sequence[torch.Tensor]:
        """Make the vectors part of the graph. Outside training their gradient goes nowhere."""
        attached = _Attach.apply(self if training else None, vectors, *parameters)
        return attached if self.packed.weights is None else [self._weigh(each) for each in attached]

    def split(self, attached: torch.Tensor, parameter: RowParameter) -> Sequence[torch.Tensor]:
        """`attached.unbind(-2)`, whose gradients go straight to the rows if they can, unstacked."""
        is_plain = attached.is_cpu and attached.dtype == torch.float32 and attached._version == 0
        if is_plain and not self.is_taken_whole and getattr(attached.grad_fn, "lookup", None) is self:
            return _Split.apply(self, attached, parameter)
        return attached.unbind(-2)

    def found(self) -> torch.Tensor:
        """For each bag of a lookup in one table, whether it has ids and all of them have rows."""
        missed, offsets = self.touched.missed[self.inverse], self.packed.bag_offsets
        if len(offsets):
            missed = (np.diff(offsets_of(missed)[offsets]) > 0) | (np.diff(offsets) == 0)
        return torch.from_numpy(~missed).view(self.packed.shapes[0])

    def mask(self, feature: int) -> torch.Tensor:
        """Which bags of a feature have ids."""
        first, last = self.packed.feature_bags[feature : feature + 2]
        lengths = np.diff(self.packed.bag_offsets[first : last + 1])
        return torch.from_numpy(lengths > 0).view(self.packed.shapes[feature])

    def _weigh(self, vectors: torch.Tensor) -> torch.Tensor:
        packed = self.packed
        assert packed.weights is not None
        lengths = np.diff(packed.bag_offsets)
        modes = np.repeat(self.modes, np.diff(packed.feature_bags))
        divisors = torch.from_numpy(np.maximum(lengths, 1) ** (modes / 2)).to(vectors)
        bags = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths)).to(vectors.device)
        weighted = vectors * packed.weights.to(vectors)[:, None]
        pooled = (
            vectors.new_zeros(len(lengths), vectors.shape[1]).index_add(0, bags, weighted) / divisors[:, None]
        )
        if not self.side_by_side:
            return pooled
        return (
            pooled.view(len(packed.shapes), *packed.shapes[0], vectors.shape[1]).movedim(0, -2).contiguous()
        )


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, lookup: PooledLookup | None, vectors: list[torch.Tensor], *parameters: RowParameter
    ) -> Any:
        ctx.lookup, ctx.parameters = lookup, parameters
        ctx.set_materialize_grads(len(vectors) > 1)  # for a lone segment, `_Split` may have done the work
        return tuple(vectors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.lookup is not None and gradients[0] is not None:
            trained = zip(ctx.parameters, gradients, ctx.needs_input_grad[2:], strict=True)
            by_row = [
                (parameter, ctx.lookup.unpool(gradient)) for parameter, gradient, needed in trained if needed
            ]
            accumulate(ctx.lookup.touched, by_row)
        return (None,) * (2 + len(gradients))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lookup: PooledLookup, vectors: torch.Tensor, parameter: RowParameter) -> Any:
        ctx.lookup, ctx.parameter = lookup, parameter
        return vectors.unbind(-2)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        if ctx.lookup.is_taken_whole:  # whoever holds it expects all gradients to pass through it
            return None, torch.stack(gradients, dim=-2), None
        if ctx.needs_input_grad[2]:
            accumulate(ctx.lookup.touched, [(ctx.parameter, ctx.lookup.unpool_features(gradients))])
        return None, None, None
