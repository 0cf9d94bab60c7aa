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

from monolith_torch.durations import to_seconds
from monolith_torch.errors import InputError
from monolith_torch.serving.http.options import ServerOptions
from monolith_torch.signals import stop_on_signals, wait_for_stop


@dataclass
class FlightConfig:
    """What secures the connections between a server and its serving shards.

    Attributes:
        token_file: A file with the secret that the shards and the server in front of them share.
        tls_certificate: The shards' TLS certificate, as a PEM file.
        tls_key: The private key of that certificate, which only the shards need.
        insecure: Whether a shard may listen beyond loopback without a token.
    """

    token_file: str | None = None
    tls_certificate: str | None = None
    tls_key: str | None = None
    insecure: bool = False


@dataclass
class ServeConfig(ServerOptions):
    """The server's options, and what the command adds to them.

    Attributes:
        threads: The number of threads that torch scores with.
        shard: Makes this process the serving shard `INDEX/COUNT`, which holds that part of the tables.
    """

    threads: int = 1
    shard: str | None = None
    flight: FlightConfig = field(default_factory=FlightConfig)


def run(config: ServeConfig) -> None:
    _check(config)
    with _server(config) as address, stop_on_signals() as stop:
        print(f"Serving at {address}", flush=True)
        wait_for_stop(stop)


def _server(config: ServeConfig) -> AbstractContextManager[str]:
    from monolith_torch.ps.transport.flight import Credentials

    flight = config.flight
    credentials = Credentials.read(flight.token_file, flight.tls_certificate, flight.tls_key, flight.insecure)
    if config.run_dir and config.shard:
        from monolith_torch.serving.shards.shard import shard_server
        from monolith_torch.table.change import Shard

        shard = Shard(*_index_and_count(config.shard))
        poll_seconds = to_seconds(config.poll_every, "poll_every")
        return shard_server(
            config.run_dir, shard, config.url_host, config.port, credentials, poll_seconds, config.version
        )

    import torch

    from monolith_torch.serving.http.server import model_server

    torch.set_num_threads(config.threads)
    return model_server(config, credentials)


def _index_and_count(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", shard)
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"shard={shard} must be INDEX/COUNT, counted from 0: the first of four is 0/4")
    return int(match[1]), int(match[2])


def _check(config: ServeConfig) -> None:
    config.check()
    flight = config.flight
    if config.threads < 1:
        raise InputError(f"threads={config.threads} must be at least 1")
    if config.shard is None:
        if flight != FlightConfig() and not config.shards:
            raise InputError("flight.* secures the connection to serving shards. For HTTP, set token=...")
    elif (
        any([config.shards, config.feature_log, config.token, config.ranker])
        or config.model_name != ServeConfig.model_name
    ):
        raise InputError(
            "a shard does not serve HTTP: shards, model_name, feature_log and token belong to the server in "
            "front"
        )
    elif bool(flight.tls_certificate) != bool(flight.tls_key):
        raise InputError("a shard's TLS needs both flight.tls_certificate and flight.tls_key")
