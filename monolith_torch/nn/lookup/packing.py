"""Laying the inputs of several features end to end, as `kernels/pooling.py` takes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from monolith_torch.errors import InputError
from monolith_torch.features.bags import Bags, PackedBags
from monolith_torch.features.ragged import Ragged, offsets_of
from monolith_torch.nn.lookup.collisions import collide
from monolith_torch.table.config import MODES, TableConfig
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory import buffers

ONE_ID_EACH = np.empty(0, np.int64)


@dataclass
class Packed:
    """Every input is a list of bags here. A plain id is a bag of one, and padding is an empty bag."""

    ids: np.ndarray
    bag_offsets: np.ndarray  # or ONE_ID_EACH
    feature_bags: np.ndarray
    weights: torch.Tensor | None
    shapes: Sequence[tuple[int, ...]]  # of each feature's bags

    @property
    def feature_ids(self) -> np.ndarray:
        """Where each feature's ids begin."""
        return self.bag_offsets[self.feature_bags] if len(self.bag_offsets) else self.feature_bags


@dataclass
class _Feature:
    ids: np.ndarray
    offsets: np.ndarray | None
    weights: torch.Tensor | None
    shape: tuple[int, ...]

    def bag_offsets(self) -> np.ndarray:
        return np.arange(len(self.ids) + 1) if self.offsets is None else self.offsets


def pack(
    inputs: Sequence[Any],
    names: Sequence[str],
    configs: Sequence[TableConfig] | None,
    unpooled: Mapping[str, int],
) -> Packed:
    """Pack tensors, bags or `Ragged`s. `configs`, one for each, are needed only for padding and hashing."""
    if configs is None and not unpooled and _alike_id_tensors(inputs):
        shape, count = tuple(inputs[0].shape), inputs[0].numel()
        ids = as_ids(inputs[0] if len(inputs) == 1 else torch.stack(list(inputs))).reshape(-1)
        return Packed(ids, ONE_ID_EACH, np.arange(len(inputs) + 1) * count, None, [shape] * len(inputs))
    features = [_read(value, name, unpooled.get(name)) for value, name in zip(inputs, names, strict=True)]
    if configs is not None:
        features = [_rewrite(feature, config) for feature, config in zip(features, configs, strict=True)]
    starts = np.cumsum([0, *(len(feature.ids) for feature in features)])
    ids = np.concatenate([feature.ids for feature in features], out=buffers.empty((starts[-1],), np.int64))
    shapes = [feature.shape for feature in features]
    if all(feature.offsets is None for feature in features):
        return Packed(ids, ONE_ID_EACH, starts, None, shapes)
    ends = [feature.bag_offsets()[1:] + start for feature, start in zip(features, starts, strict=False)]
    feature_bags = np.cumsum([0, *map(len, ends)])
    return Packed(ids, np.concatenate([[0], *ends]), feature_bags, _weights(features), shapes)


def by_position(sequences: Ragged, length: int) -> Ragged:
    """A bag for each position, for a feature that is pooled."""
    feature = _by_position(sequences, None, length)
    return Ragged(feature.ids, feature.bag_offsets())


def pack_whole(bags: PackedBags) -> Packed:
    """All of its features in their order, for which nothing is copied."""
    count, offsets = len(bags.names), ONE_ID_EACH if bags.has_one_each else bags.offsets
    return Packed(bags.ids, offsets, np.arange(count + 1) * bags.size, None, [(bags.size,)] * count)


def pack_jagged(jagged: Any, names: Sequence[str], weighted: bool) -> Packed:
    """Pack a KeyedJaggedTensor whose keys are exactly `names`: it is laid out in this way already."""
    size, weights = jagged.stride(), jagged.weights_or_none() if weighted else None
    ids, offsets = as_ids(jagged.values()), as_ids(jagged.offsets())
    check_bags(ids, offsets)
    if len(offsets) != len(names) * size + 1:
        raise InputError("a KeyedJaggedTensor must have as many bags for each of its keys")
    # Backward reads the offsets again, and the caller may have reused them by then.
    return Packed(ids, offsets.copy(), np.arange(len(names) + 1) * size, weights, [(size,)] * len(names))


def unpack_jagged(jagged: Any, weighted: bool) -> Mapping[str, Bags]:
    return {
        name: Bags(part.values(), part.offsets(), part.weights_or_none() if weighted else None)
        for name, part in jagged.to_dict().items()
    }


def check_bags(ids: np.ndarray, offsets: np.ndarray) -> None:
    if ids.ndim != 1 or offsets.ndim != 1 or not len(offsets) or offsets[0] != 0 or offsets[-1] != len(ids):
        raise InputError("the offsets of bags must run from 0 to their number of ids")
    if (offsets[1:] < offsets[:-1]).any():
        raise InputError("the offsets of bags must not decrease")


def _alike_id_tensors(inputs: Sequence[Any]) -> bool:
    if set(map(type, inputs)) != {torch.Tensor}:
        return False
    kinds = {(value.shape, value.dtype, value.device) for value in inputs}
    return len(kinds) == 1 and inputs[0].dtype == torch.int64


def _read(value: Any, name: str, length: int | None) -> _Feature:
    try:
        if isinstance(value, Ragged):
            plain = _Feature(value.ids, value.offsets, None, (len(value),))
            return _by_position(value, None, length) if length else plain
        if not isinstance(value, Bags):
            if length:
                raise InputError(f"an unpooled feature takes Bags, not {type(value).__name__}")
            ids = as_ids(value)
            return _Feature(ids.reshape(-1), None, None, ids.shape)
        ids, offsets = as_ids(value.ids), as_ids(value.offsets)
        check_bags(ids, offsets)
        if value.weights is not None and value.weights.shape != ids.shape:
            raise InputError(f"{len(ids)} ids cannot have weights of shape {list(value.weights.shape)}")
        if length:
            positions = None if value.positions is None else as_ids(value.positions)
            return _by_position(Ragged(ids, offsets, positions), value.weights, length)
        return _Feature(ids, offsets, value.weights, (len(offsets) - 1,))
    except InputError as error:
        raise InputError(f"feature {name!r}: {error}") from None


def _by_position(sequences: Ragged, weights: torch.Tensor | None, length: int) -> _Feature:
    """A bag for each of the last `length` positions of each sequence, oldest first."""
    if sequences.positions is None and sequences.lengths.max(initial=0) <= length:
        has_id = np.arange(length, 0, -1) <= sequences.lengths[:, None]
        return _Feature(sequences.ids, offsets_of(has_id.ravel()), weights, has_id.shape)
    positions = sequences.with_positions().positions
    if positions is None or positions.shape != sequences.ids.shape or (positions < 0).any():
        raise InputError("each id must have one position, of 0 or more")
    kept = np.flatnonzero(positions < length)
    bags = (sequences.rows[kept] + 1) * length - 1 - positions[kept]
    kept = kept[np.argsort(bags, kind="stable")]
    offsets = offsets_of(np.bincount(bags, minlength=len(sequences) * length))
    weights = None if weights is None else weights[torch.from_numpy(kept)]
    return _Feature(sequences.ids[kept], offsets, weights, (len(sequences), length))


def _rewrite(feature: _Feature, config: TableConfig) -> _Feature:
    if config.padding_idx is not None:
        real = feature.ids != config.padding_idx
        offsets = offsets_of(real).take(feature.bag_offsets(), mode="clip")
        weights = None if feature.weights is None else feature.weights[torch.from_numpy(real)]
        feature = _Feature(feature.ids[real], offsets, weights, feature.shape)
    if config.hashing is not None:
        rows = collide(feature.ids, config)
        parts = rows.shape[1]
        weights = None if feature.weights is None else feature.weights.repeat_interleave(parts)
        if config.mode != "sum" and parts > 1:
            # The mean is over ids, and each id is the sum of its parts.
            weights = (torch.ones(rows.size) if weights is None else weights) * parts ** (
                MODES[config.mode] / 2
            )
        feature = _Feature(rows.reshape(-1), feature.bag_offsets() * parts, weights, feature.shape)
    return feature


def _weights(features: Sequence[_Feature]) -> torch.Tensor | None:
    given = next((feature.weights for feature in features if feature.weights is not None), None)
    if given is None:
        return None
    return torch.cat(
        [given.new_ones(len(f.ids)) if f.weights is None else f.weights.to(given.device) for f in features]
    )
