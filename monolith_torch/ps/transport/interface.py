"""The interface that RPC and Flight share: bytes to a numbered server, and bytes back."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

Handler = Callable[[np.ndarray], np.ndarray]


class PeerLostError(ConnectionError):
    """Another process of the cluster has died, or does not answer."""


class Transport(Protocol):
    """Messages are flat arrays of bytes. Any number of threads may call at once."""

    def call(self, server: int, request: np.ndarray) -> np.ndarray:
        """What that server's handler returns. After a `PeerLostError` the handler may or may not have run."""

    def close(self) -> None:
        """Stop calling and answering. No call may be under way."""
