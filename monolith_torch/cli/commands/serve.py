"""Answer predictions over HTTP, and keep up with the run as it learns.

monolith-torch serve run_dir=runs/a port=8080

For a model too large for one host, start serving shards, and a server in front of them:

monolith-torch serve run_dir=runs/a shard=0/2 port=9000
monolith-torch serve run_dir=runs/a shard=1/2 port=9001
monolith-torch serve 'shards=[127.0.0.1:9000,127.0.0.1:9001]' port=8080
"""

import re
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from monolith_torch.cli.signals import stop_on_signals
from monolith_torch.durations import to_seconds
from monolith_torch.errors import InputError


@dataclass
class FlightConfig:
    """Files that secure the way to the shards. `insecure` lets one listen beyond loopback without a token."""

    token_file: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    insecure: bool = False


@dataclass
class ServeConfig:
    run_dir: str | None = None
    host: str = "127.0.0.1"
    port: int = 8080
    model_name: str = "monolith"
    token: str | None = None
    feature_log: str | None = None
    trust: bool = False
    threads: int = 1
    poll_every: Any = 0.2
    max_body_mb: float = 8
    max_batch: int = 10_000
    shard: str | None = None
    shards: list[str] = field(default_factory=list)
    flight: FlightConfig = field(default_factory=FlightConfig)
    kafka: dict[str, Any] = field(default_factory=dict)


def run(config: ServeConfig) -> None:
    _check(config)
    with _server(config) as address, stop_on_signals() as stop:
        print(f"Serving at {address}", flush=True)
        # A signal that another thread takes does not end a wait.
        while not stop.wait(0.5):
            pass


def _server(config: ServeConfig) -> AbstractContextManager[str]:
    from monolith_torch.ps.transport.flight import Credentials

    host = f"[{config.host}]" if ":" in config.host else config.host
    poll_seconds = to_seconds(config.poll_every, "poll_every")
    flight = config.flight
    credentials = Credentials.read(flight.token_file, flight.tls_certificate, flight.tls_key, flight.insecure)
    if config.run_dir and config.shard:
        from monolith_torch.serving.shards.shard import shard_server
        from monolith_torch.table.change import Shard

        shard = Shard(*_index_and_count(config.shard))
        return shard_server(config.run_dir, shard, host, config.port, credentials, poll_seconds)

    import torch

    from monolith_torch.serving.http.server import model_server

    torch.set_num_threads(config.threads)
    return model_server(
        config.run_dir or None,
        shards=config.shards,
        credentials=credentials,
        host=host,
        port=config.port,
        model_name=config.model_name,
        token=config.token,
        feature_log=config.feature_log,
        kafka=config.kafka,
        trust=config.trust,
        poll_seconds=poll_seconds,
        max_body_mb=config.max_body_mb,
        max_batch=config.max_batch,
    )


def _index_and_count(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"shard={shard} must be INDEX/COUNT, counted from 0: the first of four is 0/4")
    return int(match[1]), int(match[2])


def _check(config: ServeConfig) -> None:
    flight = config.flight
    if bool(config.run_dir) == bool(config.shards):
        raise InputError("serve needs run_dir=... or, in front of serving shards, shards=[...]; not both")
    if not config.host or not 0 <= config.port < 2**16:
        raise InputError(f"host={config.host} port={config.port} must be a host, and a port up to 65535")
    if config.threads < 1:
        raise InputError(f"threads={config.threads} must be at least 1")
    if config.token is not None and not re.fullmatch(r"[!-~]+", config.token):
        raise InputError("token must be printable ASCII without spaces, and not empty")
    for address in config.shards:
        if not re.fullmatch(r"[^/\s]+:\d{1,5}", address):
            raise InputError(f"shards has {address!r}, which is not host:port")
    if config.shard is None:
        if flight != FlightConfig() and not config.shards:
            raise InputError("flight.* secures the way to serving shards. For HTTP, say token=...")
    elif config.shards or config.feature_log or config.token or config.model_name != ServeConfig.model_name:
        raise InputError(
            "a shard answers no HTTP: shards, model_name, feature_log and token belong to the server in front"
        )
    elif bool(flight.tls_certificate) != bool(flight.tls_key):
        raise InputError("a shard's TLS needs both flight.tls_certificate and flight.tls_key")
