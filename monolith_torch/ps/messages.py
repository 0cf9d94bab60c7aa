"""What travels between a caller and a server. None of it is pickled."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from monolith_torch.errors import (
    CorruptFileError,
    InputError,
    MissingExtraError,
    StorageError,
    TransientError,
)
from monolith_torch.table import codec
from monolith_torch.table.memory import buffers

MOST_BYTES = 2**31 - 2**20  # what gRPC can carry

_PASSED_ON = (
    CorruptFileError,
    InputError,
    MissingExtraError,
    MemoryError,
    StorageError,
    TransientError,
    OSError,
)


@codec.record("Request")
@dataclass(frozen=True)
class Request:
    """A `channel` carries one call at a time, numbered upwards, so that a server knows a repeat."""

    channel: str
    number: int
    method: str
    arguments: Sequence[Any]


@codec.record("Pending")
@dataclass(frozen=True)
class Pending:
    """The reply to a call that is still running: ask again."""


@codec.record("Failure")
@dataclass(frozen=True)
class Failure:
    """The reply to a call that raised."""

    kind: str
    message: str
    errno: int | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        kind = next((kind for kind in _PASSED_ON if isinstance(error, kind)), None)
        if kind is None:
            return cls("RuntimeError", "".join(traceback.format_exception(error)))
        errno = getattr(error, "errno", None)
        return cls(kind.__name__, str(error).removeprefix(f"[Errno {errno}] "), errno)

    def error(self, server: int) -> Exception:
        kind = next((kind for kind in _PASSED_ON if kind.__name__ == self.kind), RuntimeError)
        message = f"{self.message} (on server {server})"
        return kind(message) if self.errno is None else kind(self.errno, message)


def pack(value: Any) -> np.ndarray:
    """The number of parts, their lengths, and the parts, each at a multiple of 8 bytes."""
    parts = codec.encode(value)
    lengths = [len(part) for part in parts]
    starts = _starts(lengths)
    if starts[-1] > MOST_BYTES:
        raise InputError(f"one call to a server carries under 2 GiB, not {starts[-1]:,} bytes: split it")
    message = buffers.empty((starts[-1],), np.uint8)
    message[: starts[0]].view("<i8")[:] = [len(parts), *lengths]
    for part, start, end in zip(parts, starts, starts[1:], strict=False):
        message[start : start + len(part)], message[start + len(part) : end] = part, 0
    return message


def unpack(message: np.ndarray) -> Any:
    count = int(message[:8].view("<i8")[0])
    lengths = message[8 : 8 + 8 * count].view("<i8").tolist()
    starts = _starts(lengths)
    if starts[-1] != len(message):
        raise InputError(f"a message of {len(message):,} bytes says that it has {starts[-1]:,}")
    return codec.decode([message[start : start + size] for start, size in zip(starts, lengths, strict=False)])


def _starts(lengths: Sequence[int]) -> list[int]:
    return list(accumulate(((length + 7) // 8 * 8 for length in lengths), initial=8 + 8 * len(lengths)))
