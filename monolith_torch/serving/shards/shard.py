"""A serving shard: one part of a run's rows, kept current and read over Arrow Flight. It needs no torch."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.io import Location
from monolith_torch.ps.calls import Responder
from monolith_torch.ps.transport.flight import Credentials, FlightListener
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.polling import Poller
from monolith_torch.serving.replica.version import PARTS, Key
from monolith_torch.serving.shards.recent import RecentVersions
from monolith_torch.table.change import Shard
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.store import Pulled, TableIds


@contextmanager
def shard_server(
    run_dir: Location,
    shard: Shard,
    host: str,
    port: int,
    credentials: Credentials,
    poll_seconds: float,
    version: int | None = None,
) -> Iterator[str]:
    """Serve within the block, which is given the shard's "host:port". `host` is as in a URL."""
    recent = RecentVersions()
    follower = Follower(run_dir, recent, shard, version)

    def refresh() -> None:
        try:
            follower.refresh()
        finally:
            recent.forget_unneeded()

    def check(expected: Shard) -> None:
        if expected != shard:
            raise InputError(
                f"shard={shard.index}/{shard.count} is listed where shard={expected.index}/{expected.count} "
                "belongs: shards= names all of them, in order"
            )

    def versions(expected: Shard, in_use: Key | None) -> list[Key]:
        check(expected)
        return recent.keys(in_use)

    def describe(key: Key, known: Key | None) -> dict[str, Any]:
        """The fields of a `Version`, less the large ones that the `known` version has too."""
        version, dims = recent.get(key)
        before = recent.get(known)[0] if known and known in recent.keys(known) else None
        fields = {name: value for name, value in vars(version).items() if name not in PARTS}
        changed = [part for part in PARTS if getattr(version, part) != getattr(before, part, None)]
        parts = {part: np.frombuffer(getattr(version, part), np.uint8) for part in changed}
        return {"fields": fields, "parts": parts, "dims": dims}

    def pull(expected: Shard, key: Key, batches: Sequence[TableIds], training: bool) -> Sequence[Pulled]:
        check(expected)
        return recent.pull(key, batches)

    def blobs(expected: Shard, key: Key, table: str, ids: np.ndarray) -> Blobs | None:
        check(expected)
        return recent.blobs(key, table, ids)

    responder = Responder({"versions": versions, "describe": describe, "pull": pull, "blobs": blobs})
    with (
        closing(Poller(refresh, poll_seconds)) as poller,
        FlightListener(responder, f"{host}:{port}", credentials) as listener,
    ):
        poller.start()
        yield f"{host}:{listener.port}"
