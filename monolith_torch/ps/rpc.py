"""The `torch.distributed.rpc` transport. It runs whatever a peer sends, so it belongs on a trusted network.

A process is in one RPC group at a time, and nobody can join a group in place of a dead member.
"""

import numpy as np
import torch
from torch.distributed import autograd, rpc

from monolith_torch.errors import InputError
from monolith_torch.ps.roster import JOIN_TIMEOUT, Group
from monolith_torch.ps.transport import Handler, PeerLostError

_handler: Handler | None = None


class RpcTransport:
    """Takes a place in `group`: as a server, which has a handler, or as a worker."""

    def __init__(self, group: Group, handler: Handler | None, timeout: float) -> None:
        global _handler
        if rpc._is_current_rpc_agent_set():
            raise InputError("this process is in an RPC group already: use transport='flight' beside it")
        _handler, self._timeout = handler, timeout
        # RPC counts its collectives by their members' names, and a newcomer's count is zero. So names are new.
        names = [f"{group.name}-{rank}" for rank in range(group.workers + group.servers)]
        self._servers = names[group.workers :]
        rank = group.index + (group.workers if handler else 0)
        options = rpc.TensorPipeRpcBackendOptions(
            rpc_timeout=JOIN_TIMEOUT.total_seconds(),
            # Every other choice keeps an idle server spinning.
            _transports=["uv"],
            _channels=["basic"],
        )
        rpc.constants.DEFAULT_PROCESS_GROUP_TIMEOUT = JOIN_TIMEOUT
        # This is `init_rpc`, which cannot be given a store.
        autograd._init(rank)
        rpc._init_rpc_backend(
            rpc.BackendType.TENSORPIPE, group.meeting, names[rank], rank, len(names), options
        )

    def call(self, server: int, request: np.ndarray) -> np.ndarray:
        arguments = (torch.from_numpy(request),)
        try:
            return rpc.rpc_sync(self._servers[server], _answer, arguments, timeout=self._timeout).numpy()
        except RuntimeError as error:
            raise PeerLostError(f"no answer from server {server}: {error}") from None

    def close(self) -> None:
        rpc.shutdown(graceful=False)  # a graceful one waits for every member, dead or alive


def _answer(request: torch.Tensor) -> torch.Tensor:
    assert _handler is not None
    return torch.from_numpy(_handler(request.numpy()))
