"""Collisionless embedding tables and online training for recommendation models."""

from importlib import import_module
from typing import Any

# Names load on first use, so that `monolith-torch --help` and the stream jobs never import torch.
_SUBPACKAGES = ("callbacks", "data", "export", "features", "metrics", "models", "nn", "optim", "ps", "tasks")
_HOMES = {
    "Bags": "features.bags",
    "Batch": "features.batch",
    "DynamicEmbedding": "nn",
    "DynamicEmbeddingBag": "nn",
    "DynamicEmbeddingCollection": "nn",
    "Features": "features",
    "InputError": "errors",
    "Segment": "table.config",
    "StorageError": "errors",
    "TableConfig": "table.config",
    "Trainer": "training.trainer",
    "TransientError": "errors",
    "dense_parameters": "nn",
    "load": "serving.load",
    "local_cluster": "ps.local",
    "promote": "checkpoint.versions.orders",
    "rollback": "checkpoint.versions.orders",
    "set_clock": "nn",
    "sparse_parameters": "nn",
    "versions": "checkpoint.versions.orders",
}
__all__ = [*_SUBPACKAGES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
