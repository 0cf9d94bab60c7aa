"""What a shard server answers: the methods of its store."""

import uuid
from collections.abc import Callable, Iterator
from typing import Any

from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.table.store import Store

_DIRECT = (
    *("create", "pull", "push", "assign", "blobs", "remove", "expire", "stats", "load"),
    *("stage", "upload", "forget", "restore", "verify"),
)
_IDS_IN_A_CHUNK = 1 << 20


def shard_methods(store: Store) -> dict[str, Callable[..., Any]]:
    """For a `Responder`. `export` and `ids` give a cursor, from which `next` reads a chunk at a time."""
    cursors: dict[str, Iterator[Any]] = {}

    def open_cursor(chunks: Iterator[Any]) -> str:
        cursors[cursor := uuid.uuid4().hex] = chunks
        return cursor

    def next_chunk(cursor: str) -> Any:
        if cursor not in cursors:
            raise PeerLostError("the server was replaced while its rows were being read")
        if (chunk := next(cursors[cursor], None)) is None:
            del cursors[cursor]
        return chunk

    def id_chunks(table: str) -> Iterator[Any]:
        ids = store.ids(table)
        return (ids[start : start + _IDS_IN_A_CHUNK] for start in range(0, len(ids), _IDS_IN_A_CHUNK))

    return {name: getattr(store, name) for name in _DIRECT} | {
        "export": lambda table: open_cursor(store.export(table)),
        "ids": lambda table: open_cursor(id_chunks(table)),
        "next": next_chunk,
    }
