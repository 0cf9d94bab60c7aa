"""The model server: a replica that keeps current, behind uvicorn."""

import functools
import logging
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.durations import to_seconds
from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.ps.calls import Caller
from monolith_torch.ps.transport.flight import Credentials, FlightTransport
from monolith_torch.serving.http.options import ServerOptions
from monolith_torch.serving.load import following
from monolith_torch.serving.predictor import Recommending
from monolith_torch.serving.ranker import Ranker
from monolith_torch.serving.replica.polling import Poller
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.served_replica import ServedReplica
from monolith_torch.serving.shards.shard_follower import ShardFollower

with needs_extra("serve"):
    import uvicorn

    from monolith_torch.serving.http.app import create_app
    from monolith_torch.serving.http.connections import (
        KEEP_ALIVE_SECONDS,
        MOST_CONNECTIONS,
        Connection,
        Connections,
    )
    from monolith_torch.serving.http.feature_log import FeatureLog
    from monolith_torch.serving.http.limits import RequestLimits
    from monolith_torch.serving.http.metrics import ServerMetrics

logger = logging.getLogger(__name__)

_SHARD_TIMEOUT_SECONDS = 5.0


@contextmanager
def model_server(options: ServerOptions, credentials: Credentials | None = None) -> Iterator[str]:
    """Serve within the block, which is given the server's URL. `credentials` are for the shards."""
    options.check()
    run_dir, shards, host, name = options.run_dir, options.shards, options.url_host, options.model_name
    limits = RequestLimits(int(options.max_body_mb * 2**20), options.max_batch)
    poll_seconds = to_seconds(options.poll_every, "poll_every")
    source = os.fspath(run_dir) if run_dir else "the set of shards"
    second = Replica(options.ranker, None, options.trust) if options.ranker else None
    ranker = Ranker(second.locked, options.ranker_label, options.candidates) if second else None
    replica = ServedReplica(source, None, options.trust, Recommending(options.index, ranker))
    with ExitStack() as stack:
        listener = stack.enter_context(_listen(host, options.port))
        if not run_dir:
            transport = FlightTransport(shards, credentials or Credentials(), _SHARD_TIMEOUT_SECONDS)
            caller = Caller(stack.enter_context(closing(transport)), len(shards))
            refresh = ShardFollower(caller, replica).refresh
        else:
            refresh = following([*filter(None, [second]), replica], poll_seconds, options.version)
        poller = stack.enter_context(closing(Poller(refresh, poll_seconds)))
        log = None
        if options.feature_log:
            # The joiner drops a repeated request, and one rejected record must not end the log.
            sink = open_sink(options.feature_log, options.kafka, idempotent=False)
            log = stack.enter_context(closing(FeatureLog(sink)))
        connections = Connections(limits)
        metrics = ServerMetrics(name, replica, lambda: poller.failures, log, connections.dropped)
        app = create_app(name, replica, metrics, log, limits, options.token)
        # Before the model is loaded, so that health checks have an answer meanwhile.
        stack.enter_context(_running(app, listener, connections))
        poller.start()
        if replica.version is None:
            logger.warning("There is no model in %s yet. Requests get 503 until there is.", source)
        yield f"http://{host}:{listener.getsockname()[1]}"


def _listen(host: str, port: int) -> socket.socket:
    """`host` is as in a URL, where an IPv6 address stands in brackets."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=MOST_CONNECTIONS)
    except OSError as error:
        raise InputError(f"host={host} port={port} cannot be listened on: {error}") from None
    # Connections inherit this. Without it, an answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _running(app: Any, listener: socket.socket, connections: Connections) -> Iterator[None]:
    protocol: Any = functools.partial(Connection, connections)
    config = uvicorn.Config(
        app,
        http=protocol,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=5,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
