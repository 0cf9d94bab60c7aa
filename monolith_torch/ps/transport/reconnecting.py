"""A transport that outlasts the replacement of other processes."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.transport import flight
from monolith_torch.ps.transport.interface import Handler, PeerLostError, Transport
from monolith_torch.ps.transport.rendezvous import Group, Rendezvous

_POLL_SECONDS = 0.1


class ReconnectingTransport:
    """Wraps a transport, and makes a new one whenever a member of the cluster is replaced.

    With `recovery="shard"`, a failed call is retried until the timeout. `is_over` says that no replacement
    will come.
    """

    def __init__(
        self,
        plan: LaunchPlan,
        rendezvous: Rendezvous,
        group: Group,
        handler: Handler | None,
        is_over: Callable[[], bool] = lambda: False,
    ) -> None:
        self._plan, self._rendezvous, self._handler, self._is_over = plan, rendezvous, handler, is_over
        self._timeout = plan.config.timeout_seconds
        self._patience = self._timeout if plan.config.recovery == "shard" else 0
        self._transport: Transport | None = self._join(group)
        self._calls = 0
        self._turns = threading.Condition()
        self._ended = threading.Event()
        self._reason = "the parameter servers have been shut down"
        self._follower = threading.Thread(target=self._follow, name="reconnect", daemon=True)
        self._follower.start()

    def call(self, server: int, request: np.ndarray) -> np.ndarray:
        deadline = time.monotonic() + self._patience
        while True:
            try:
                with self._borrowed() as transport:
                    return transport.call(server, request)
            except PeerLostError:
                if time.monotonic() >= deadline or self._is_over() or self._ended.wait(_POLL_SECONDS / 2):
                    raise

    def close(self) -> None:
        self._ended.set()
        self._follower.join()

    def serve(self) -> None:
        """Blocks for as long as this process is a member of the cluster."""
        self._follower.join()
        raise PeerLostError(self._reason)

    def _follow(self) -> None:
        try:
            while not self._ended.wait(_POLL_SECONDS):
                if self._rendezvous.has_changed():
                    self._leave()
                    group = self._rendezvous.gather(
                        self._timeout, lambda: self._ended.is_set() or self._is_over()
                    )
                    self._transport = self._join(group)
        except Exception as error:
            self._reason = str(error)
        finally:
            self._ended.set()
            self._leave()

    def _join(self, group: Group) -> Transport:
        plan = self._plan
        try:
            if plan.config.transport == "flight":
                return flight.join(group, self._handler, plan.host, plan.credentials, self._timeout)
            from monolith_torch.ps.transport.rpc import RpcTransport

            with listening_on(plan.interface()):
                return RpcTransport(group, self._handler, self._timeout)
        except RuntimeError as error:
            raise PeerLostError(f"cannot connect to the other processes: {error}") from error

    def _leave(self) -> None:
        with self._turns:
            transport, self._transport = self._transport, None
            self._turns.wait_for(lambda: self._calls == 0)
        if transport is not None:
            transport.close()

    @contextmanager
    def _borrowed(self) -> Iterator[Transport]:
        with self._turns:
            if (transport := self._transport) is None:
                raise PeerLostError(self._reason if self._ended.is_set() else "a server was not replaced")
            self._calls += 1
        try:
            yield transport
        finally:
            with self._turns:
                self._calls -= 1
                self._turns.notify()


@contextmanager
def listening_on(interface: str) -> Iterator[None]:
    """Gloo and TensorPipe take their interface from the environment alone."""
    earlier = {name: os.environ.get(name) for name in ("GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")}
    os.environ.update(dict.fromkeys(earlier, interface))
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
