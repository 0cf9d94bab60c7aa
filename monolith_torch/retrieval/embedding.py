"""Items and queries as vectors whose inner product is the model's score, for searching and for export."""

import numpy as np
import pyarrow as pa
import torch

from monolith_torch.features.batch import Batch
from monolith_torch.models.retrieval.base import RetrievalModel
from monolith_torch.nn.devices import device_of
from monolith_torch.nn.retrieval.frequency import Frequencies


@torch.no_grad()
def embed_items(
    model: RetrievalModel, ids: np.ndarray, seen: Frequencies | None = None, raw: pa.Table | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The item tower's output and then the item's popularity, and which items are known."""
    vectors, are_known = model.item_vectors(ids, raw)
    popularity = model.catalogue.popularity(seen or model.catalogue.frequencies(ids)[0])
    return np.column_stack([vectors.float().numpy(force=True), popularity]), are_known.numpy(force=True)


@torch.no_grad()
def embed_queries(model: RetrievalModel, queries: Batch) -> tuple[np.ndarray, np.ndarray]:
    """The query tower's output and then a 1, which picks up the popularity, and which queries are known."""
    vectors, are_known = model.query_vectors(queries.to(device_of(model)))
    ones = np.ones(len(vectors), np.float32)
    return np.column_stack([vectors.float().numpy(force=True), ones]), are_known.numpy(force=True)
