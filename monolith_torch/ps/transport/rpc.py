"""The `torch.distributed.rpc` transport. It runs whatever a peer sends, so it belongs on a trusted network.

A process is in one RPC group at a time, and nobody can join a group in place of a dead member.
"""

import numpy as np
import torch
from torch.distributed import autograd, rpc

from monolith_torch.errors import InputError
from monolith_torch.ps.transport.interface import Handler, PeerLostError
from monolith_torch.ps.transport.rendezvous import Group

_handler: Handler | None = None


class RpcTransport:
    """Takes a place in `group`: as a server, which has a handler, or as a worker."""

    def __init__(self, group: Group, handler: Handler | None, timeout: float) -> None:
        global _handler
        if rpc._is_current_rpc_agent_set():
            raise InputError("this process is in an RPC group already: use transport='flight' beside it")
        _handler, self._timeout = handler, timeout
        name = f"{'server' if handler else 'worker'}-{group.index}"
        rank, size = group.index + (group.workers if handler else 0), group.workers + group.servers
        # Every other choice of transports and channels keeps an idle server spinning.
        options = rpc.TensorPipeRpcBackendOptions(_transports=["uv"], _channels=["basic"])
        # This is `init_rpc` less its collectives, which a newcomer could not take part in. It takes no store.
        autograd._init(rank)
        rpc.api._init_rpc_states(rpc.TensorPipeAgent(group.store, name, rank, size, options, {}, []))

    def call(self, server: int, request: np.ndarray) -> np.ndarray:
        arguments = (torch.from_numpy(request),)
        try:
            return rpc.rpc_sync(f"server-{server}", _answer, arguments, timeout=self._timeout).numpy()
        except RuntimeError as error:
            raise PeerLostError(f"no answer from server {server}: {error}") from None

    def close(self) -> None:
        rpc.shutdown(graceful=False)  # a graceful one waits for every member, dead or alive


def _answer(request: torch.Tensor) -> torch.Tensor:
    assert _handler is not None
    return torch.from_numpy(_handler(request.numpy()))
