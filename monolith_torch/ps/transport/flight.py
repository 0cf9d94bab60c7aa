"""The Arrow Flight transport. It carries no pickles, takes a token and TLS, and needs no torch."""

import hmac
import ipaddress
import logging
import socket
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from pyarrow import flight

from monolith_torch.errors import InputError
from monolith_torch.ps.transport.interface import Handler, PeerLostError, Transport

if TYPE_CHECKING:
    from monolith_torch.ps.transport.rendezvous import Group

logger = logging.getLogger(__name__)

# All servers hold one certificate, made out to this name, and it is the only one that callers trust.
CERTIFIED_NAME = "monolith-torch"
_ACTION = "call-1"
_CHANNEL = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]


@dataclass(frozen=True)
class Credentials:
    """A token that every call must bear, and a certificate and its key in PEM. Callers need no key.

    `insecure` lets a server without a token listen beyond loopback.
    """

    token: str | None = field(default=None, repr=False)
    certificate: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)
    insecure: bool = False

    @classmethod
    def read(
        cls, token_file: str | None, certificate: str | None, key: str | None, insecure: bool = False
    ) -> "Credentials":
        token = _read(token_file)
        if token is not None and not (token.isascii() and token.decode().isprintable()):
            raise InputError(f"{token_file} must hold one line of printable ASCII")
        credentials = cls(None if token is None else token.decode(), _read(certificate), _read(key), insecure)
        for secret in filter(None, (token_file, key)):
            if Path(secret).expanduser().stat().st_mode & stat.S_IROTH:
                logger.warning("%s is a secret, and its mode lets every user read it: chmod 600 it.", secret)
        return credentials

    def scoped(self, scope: str) -> "Credentials":
        """With a token that follows from this one, and is of no use outside `scope`."""
        token = self.token and hmac.new(self.token.encode(), scope.encode(), "sha256").hexdigest()
        return replace(self, token=token)

    def url(self, address: str) -> str:
        return f"grpc+{'tls' if self.certificate else 'tcp'}://{address}"


class FlightListener(flight.FlightServerBase):
    """Answers at `address`, "host:port", until `shutdown()`. For port 0, `port` says which it took."""

    def __init__(self, handler: Handler, address: str, credentials: Credentials) -> None:
        self._handler = handler
        if not (credentials.token or credentials.insecure or is_loopback(address.rpartition(":")[0])):
            raise InputError(
                f"{address} is not on loopback, and without a token anyone who reaches it could read the "
                "model: give flight.token_file=FILE or, on a network that you trust, flight.insecure=true"
            )
        try:
            super().__init__(
                credentials.url(address),
                middleware={"token": _TokenCheck(credentials.token)} if credentials.token else None,
                tls_certificates=[(credentials.certificate, credentials.key)] if credentials.key else None,
            )
        except pa.ArrowException as error:
            causes = "is the port free" + (
                ", and does the key match the certificate" if credentials.key else ""
            )
            raise InputError(f"cannot listen on {address}: {causes}?") from error

    def do_action(self, context: Any, action: flight.Action) -> Iterator[pa.Buffer]:
        if action.type != _ACTION:
            raise flight.FlightServerError("the caller runs another release of monolith_torch")
        yield pa.py_buffer(self._handler(np.frombuffer(action.body, np.uint8)))


class FlightTransport:
    """Calls the listeners at `addresses`. One that is restarted at its address is found again.

    With a `scope`, each has a token of its own. So whoever takes a dead server's port learns none that works.
    """

    def __init__(
        self, addresses: Sequence[str], credentials: Credentials, timeout: float, scope: str | None = None
    ) -> None:
        self.listener: FlightListener | None = None
        self._addresses = addresses
        self._options = []
        for server in range(len(addresses)):
            token = (credentials.scoped(f"{scope}/{server}") if scope else credentials).token
            bearer = [(b"authorization", f"Bearer {token}".encode())] if token else None
            self._options.append(flight.FlightCallOptions(timeout=timeout, headers=bearer))
        trust = {"tls_root_certs": credentials.certificate, "override_hostname": CERTIFIED_NAME}
        self._clients = [
            flight.FlightClient(
                credentials.url(address),
                generic_options=_CHANNEL,
                **(trust if credentials.certificate else {}),
            )
            for address in addresses
        ]

    def call(self, server: int, request: np.ndarray) -> np.ndarray:
        action = flight.Action(_ACTION, pa.py_buffer(request))
        try:
            (reply,) = self._clients[server].do_action(action, self._options[server])
        except flight.FlightUnauthenticatedError:
            raise InputError(f"server {server} at {self._addresses[server]} refused the token") from None
        except (flight.FlightError, pa.ArrowException) as error:
            raise PeerLostError(
                f"no answer from server {server} at {self._addresses[server]}: {error}"
            ) from None
        return np.frombuffer(reply.body, np.uint8)

    def close(self) -> None:
        for client in self._clients:
            client.close()
        if self.listener is not None:
            self.listener.shutdown()


def join(
    group: "Group", handler: Handler | None, host: str, credentials: Credentials, timeout: float
) -> Transport:
    """Take a place in `group`: as a server, which has a handler, or as a worker."""
    if handler is None:
        addresses = [group.store.get(f"address/{server}").decode() for server in range(group.servers)]
        return FlightTransport(addresses, credentials, timeout, scope=group.name)
    host = f"[{host}]" if ":" in host else host
    transport = FlightTransport([], credentials, timeout)
    transport.listener = FlightListener(
        handler, f"{host}:0", credentials.scoped(f"{group.name}/{group.index}")
    )
    group.store.set(f"address/{group.index}", f"{host}:{transport.listener.port}")
    return transport


def is_loopback(host: str) -> bool:
    """Whether all the addresses of this name are."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None)
    except (OSError, UnicodeError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


class _TokenCheck(flight.ServerMiddlewareFactory):
    def __init__(self, token: str) -> None:
        self._expected = f"Bearer {token}".encode()

    def start_call(self, info: Any, headers: Mapping[str, Sequence[str]]) -> None:
        if not hmac.compare_digest(headers.get("authorization", [""])[0].encode(), self._expected):
            raise flight.FlightUnauthenticatedError("wrong or missing token")


def _read(path: str | None) -> bytes | None:
    if path is None:
        return None
    try:
        content = Path(path).expanduser().read_bytes().strip()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is empty")
    return content
