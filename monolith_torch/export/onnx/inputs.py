"""What an exported model takes: a padded array of ids for each id feature, and an array for each number."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features.bags import Bags, as_ragged
from monolith_torch.features.batch import Batch
from monolith_torch.models import Model
from monolith_torch.nn.lookup.packing import by_position
from monolith_torch.serving.predictor import Predictor
from monolith_torch.table.config import MODES, TableConfig

NO_ID = np.iinfo(np.int64).min


@dataclass(frozen=True)
class IdInput:
    """An id feature. One that stays a sequence has a `length`, and is pooled at each of its positions."""

    name: str
    table: TableConfig
    pooling: str
    length: int | None

    @property
    def positions(self) -> tuple[int, ...]:
        """Its axes between the batch and the ids."""
        return (self.length,) if self.length else ()

    @property
    def mask_name(self) -> str:
        return f"{self.name}:mask"


def ranking_model(module: nn.Module) -> Model:
    model = original(module)
    if not isinstance(model, Model):
        raise InputError(f"only a subclass of mt.models.Model exports to ONNX, not a {type(model).__name__}")
    if model.is_retrieval:
        raise InputError("a retrieval model is exported as vectors: set tower=item or tower=query")
    return model


def id_inputs(model: Model) -> list[IdInput]:
    """In the order of the model's embeddings."""
    rows, names = model.tables.rows, {number: name for name, number in MODES.items()}
    found = {
        name: (names[mode], fused.unpooled.get(name))
        for fused in rows.fused_tables
        for name, mode in zip(fused.features, fused.modes, strict=True)
    }
    return [IdInput(name, table, *found[name]) for table in rows.configs.values() for name in table.features]


def onnx_inputs(predictor: Predictor, data: Any) -> dict[str, np.ndarray]:
    """Turn raw rows into the inputs of an exported `model.onnx`.

    This runs the feature pipeline, and reads histories and statistics from the model.

    Args:
        predictor: The model that was exported, from `mt.load`.
        data: Rows in any form that `predict` takes.

    Returns:
        An array for each input: int64 `[batch, ids]` for an id feature, padded with `-2**63`, or
            `[batch, length, ids]` for an unpooled sequence; float32 `[batch, size]` for a numeric feature.

    Raises:
        InputError: If a column is missing or has a bad value, or the model cannot be exported to ONNX.
    """
    model, features = ranking_model(predictor.model), predictor.features
    features.past.check_request(data, features)
    raw = features.tabulate(data.with_features(features).to_frame() if isinstance(data, Dataset) else data)
    batch = Batch.from_arrow(features, features.encode(raw, labelled=False))
    return as_arrays(model, model.ids_of(batch), batch.numbers.numpy())


def as_arrays(model: Model, ids: Mapping[str, Bags], numbers: np.ndarray) -> dict[str, np.ndarray]:
    arrays = {}
    for each in id_inputs(model):
        bags = ids[each.name]
        lists = by_position(as_ragged(bags), each.length) if each.length else as_ragged(bags)
        has_id = np.arange(lists.lengths.max(initial=1)) < lists.lengths[:, None]
        padded = np.full(has_id.shape, NO_ID)
        padded[has_id] = lists.ids
        arrays[each.name] = padded.reshape(len(bags), *each.positions, has_id.shape[1])
    return arrays | {name: numbers[:, place].copy() for name, place in model.features.number_places.items()}
