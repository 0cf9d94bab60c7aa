"""First-order and pairwise terms in one kernel, with no tensor of every example's vectors in between."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.autograd.function import once_differentiable

from monolith_torch.features.batch import Batch
from monolith_torch.kernels.dense import factorization as kernels
from monolith_torch.models.base import Model
from monolith_torch.models.fast.stock import computes_as, is_stock
from monolith_torch.models.fast.tensors import as_array, suit_kernels
from monolith_torch.models.layers import FirstOrder, Gains, Projection, Scale
from monolith_torch.models.standardize import Standardize
from monolith_torch.nn.collection import DynamicEmbeddingCollection
from monolith_torch.nn.row_parameter import accumulate
from monolith_torch.nn.rows import DistinctRows, Rows
from monolith_torch.table.memory import buffers
from monolith_torch.table.threads import spread

_STOCK = (DynamicEmbeddingCollection, FirstOrder, Gains, Projection, Rows, Scale, Standardize)


def factorized(
    model: Model,
    owner: type[Model],
    batch: Batch,
    passed_by: tuple[nn.Module, ...],
    pair_scale: Scale | None = None,
    kind: torch.dtype = torch.float32,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The first-order and pairwise terms, and `torch.cat([vectors, numbers], dim=1)` as `kind`.

    None unless the model computes them just as `owner` does: with no override, and nothing learned, hooked
    or replaced in the modules that this stands in for.
    """
    if torch.compiler.is_compiling() or not computes_as(model, owner):
        return None
    first_order: Any = model.first_order
    if type(first_order) is not FirstOrder or any(next(m.parameters(), None) is not None for m in passed_by):
        return None
    parts = model.tables, model.tables.rows, model.standardize, first_order, first_order.scale, *passed_by
    if model._unpooled or not all(is_stock(part, _STOCK) for part in parts):
        return None
    weight, bias = first_order.weight, first_order.bias
    if batch.numbers.requires_grad or not suit_kernels(batch.numbers, weight, bias):
        return None
    if (pulled := model.tables._distinct_rows(model.ids_of(batch), len(batch))) is None:
        return None
    numbers = model.standardize(batch.numbers)
    scales = first_order.scale.factor.item(), 0.0 if pair_scale is None else pair_scale.factor.item()
    return _Factorization.apply(pulled, numbers, scales, kind, weight, bias, *pulled.fused.parameters)


class _Factorization(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        pulled: DistinctRows,
        numbers: torch.Tensor,
        scales: tuple[float, float],
        kind: torch.dtype,
        weight: torch.Tensor,
        bias: torch.Tensor,
        *parameters: torch.Tensor,
    ) -> Any:
        size, width, outputs = *numbers.shape, len(bias)
        if weight.shape != (width, outputs) or pulled.fused.dims[-1] != outputs:  # kernels check no bounds
            raise ValueError(f"{width} numbers do not fit a first-order weight of {list(weight.shape)}")
        dim, count = pulled.rows.shape[1] - outputs, len(pulled.fused.features)
        sums, logits = buffers.empty((size, dim), np.float32), np.empty((size, outputs), np.float32)
        stored = np.uint16 if kind == torch.bfloat16 else np.float32
        inputs = buffers.empty((size, count * dim + width if dim else 0), stored)
        saved = buffers.empty((size, count), np.int32), sums, inputs
        dense = as_array(numbers), np.ascontiguousarray(as_array(weight).T), as_array(bias)
        tiles = np.arange(0, size + kernels.TILE, kernels.TILE) * count
        spread(kernels.forward, tiles, pulled.lookup.route, pulled.rows, dense, scales, saved, logits)
        ctx.kept = pulled.lookup, pulled.is_trained, parameters, dense[0], saved, scales
        given = torch.from_numpy(inputs).view(kind) if dim else numbers[:, :0]
        ctx.save_for_backward(given)
        return torch.from_numpy(logits), given

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        lookup, is_trained, parameters, numbers, saved, scales = ctx.kept
        _ = ctx.saved_tensors  # reading them makes autograd check that none was modified in place
        of_logits, of_inputs = map(as_array, gradients)
        outputs, rows = of_logits.shape[1], len(lookup.touched.counts)
        of_weight, of_bias = np.empty((outputs, numbers.shape[1]), np.float32), np.empty(outputs, np.float32)
        of_pairs = np.zeros(len(numbers), np.float32)
        kernels.backward_dense(numbers, of_logits, scales[1], of_weight, of_bias, of_pairs)
        if is_trained and any(needed := ctx.needs_input_grad[-len(parameters) :]):
            of_rows = [buffers.empty((rows, dim), np.float32) for dim in (saved[1].shape[1], outputs)]
            slopes = of_pairs, of_inputs, of_rows[0]
            spread(
                kernels.backward,
                lookup.id_offsets,
                lookup.route,
                saved,
                slopes,
                of_logits,
                scales[0],
                of_rows[1],
            )
            trained = zip(parameters, of_rows[-len(parameters) :], needed, strict=True)
            accumulate(lookup.touched, [(own, torch.from_numpy(of)) for own, of, wanted in trained if wanted])
        dense = torch.from_numpy(of_weight.T.copy()), torch.from_numpy(of_bias)
        return None, None, None, None, *dense, *[None] * len(parameters)
