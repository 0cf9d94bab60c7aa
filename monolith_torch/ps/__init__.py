"""Parameter servers: tables sharded over processes, behind the store interface."""

from typing import Any

__all__ = ["local_cluster"]


def __getattr__(name: str) -> Any:
    # On first use, so that a launcher and a serving shard need not import torch.
    if name == "local_cluster":
        from monolith_torch.ps.local import local_cluster

        return local_cluster
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
