"""Embedding modules whose tables give every id a row of its own."""

from monolith_torch.nn.collection import DynamicEmbeddingCollection
from monolith_torch.nn.embedding import DynamicEmbedding, DynamicEmbeddingBag
from monolith_torch.nn.model_tables import dense_parameters, set_clock, sparse_parameters

__all__ = [
    "DynamicEmbedding",
    "DynamicEmbeddingBag",
    "DynamicEmbeddingCollection",
    "dense_parameters",
    "set_clock",
    "sparse_parameters",
]
