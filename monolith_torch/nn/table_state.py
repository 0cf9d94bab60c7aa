"""A table's records of change as the tensors of a `state_dict`, in order of id."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from monolith_torch.errors import InputError
from monolith_torch.table.change import Change, Shard, ShardState
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.memory.precision import BFLOAT16, precision_of

_BY_ROW = ("ids", "weights", "state", "history")
_TOTALS = ("admitted", "refused", "expired", "evicted")
PARTS = (*_BY_ROW, "rules", "counters", "sketch")
OPTIONAL_PARTS = ("counts", "blobs", "blob_offsets")  # which stored format 1 lacks


def to_tensors(records: Iterable[Change | ShardState]) -> dict[str, torch.Tensor]:
    records = list(records)
    changes = [item for item in records if isinstance(item, Change)]
    shards = [item for item in records if isinstance(item, ShardState)]
    order = np.argsort(np.concatenate([change.ids for change in changes]))
    arrays = {
        part: np.concatenate([getattr(c, part) for c in changes]).take(order, axis=0) for part in _BY_ROW
    }
    if blobs := Blobs.joined([change.blobs for change in changes], [len(change.ids) for change in changes]):
        blobs = blobs.take(order)
        arrays |= {"blobs": blobs.data, "blob_offsets": blobs.offsets}
    totals = [sum(getattr(shard, name) for shard in shards) for name in _TOTALS]
    first = shards[0]
    arrays["rules"] = np.array(changes[0].rules)
    arrays["counters"] = np.array([first.step, *totals, first.sketch_bits, first.sketch_additions])
    arrays["counts"] = np.sort(np.concatenate([s.counts for s in shards if s.counts is not None]))
    # The sketches of several shards do not add up to one. All that is kept is whether they held counts.
    counted = [1] if any(shard.sketch.any() for shard in shards) else []
    arrays["sketch"] = first.sketch if len(shards) == 1 else np.array(counted, np.int64)
    tensors = {part: torch.from_numpy(array) for part, array in arrays.items()}
    if precision_of(arrays["weights"]) is BFLOAT16:
        tensors["weights"] = tensors["weights"].view(torch.bfloat16)
    return tensors


def from_tensors(table: str, tensors: Mapping[str, Any]) -> list[Change | ShardState]:
    arrays = {
        part: tensor.float().numpy(force=True) if part in ("weights", "state") else as_ids(tensor)
        for part, tensor in tensors.items()
        if part != "blobs"
    }
    has_blobs = tensors.keys() >= {"blobs", "blob_offsets"}
    blobs = Blobs(tensors["blobs"].numpy(force=True), arrays["blob_offsets"]) if has_blobs else None
    if arrays["counters"].shape != (len(_TOTALS) + 3,):
        raise InputError(f"counters cannot have shape {list(arrays['counters'].shape)}")
    if not np.diff(np.sort(arrays["ids"].reshape(-1))).all():
        raise InputError("an id is there twice")
    by_row = {part: arrays[part] for part in _BY_ROW}
    step, admitted, refused, expired, evicted, bits, additions = arrays["counters"].tolist()
    waiting = arrays["sketch"], arrays["counts"].reshape(-1) if "counts" in arrays else None
    return [
        Change(table, **by_row, rules=tuple(arrays["rules"].tolist()), replaces=Shard(), blobs=blobs),
        ShardState(table, Shard(), step, admitted, refused, expired, evicted, bits, additions, *waiting),
    ]


def seed_to_tensor(seed: int) -> torch.Tensor:
    """In two halves, since a seed may be signed or unsigned."""
    return torch.tensor(divmod(seed, 2**32), device="cpu")


def seed_from_tensor(tensor: torch.Tensor) -> int:
    halves = as_ids(tensor)
    if halves.shape != (2,):
        raise InputError(f"a seed cannot have shape {list(halves.shape)}")
    return int(halves[0]) * 2**32 + int(halves[1])
