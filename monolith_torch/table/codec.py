"""Records as JSON beside raw arrays: the one encoding of files and of the wire. It never runs code."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

SCHEMA = pa.schema([("part", pa.large_binary())])

_Class = TypeVar("_Class", bound=type)
_RECORDS: dict[str, type] = {}
_TAGS: dict[type, str] = {}


def record(tag: str) -> Callable[[_Class], _Class]:
    """Let a dataclass be encoded. `tag` and its fields' names are part of the stored format."""

    def register(cls: _Class) -> _Class:
        _RECORDS[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def encode(value: Any) -> list[np.ndarray]:
    """Parts, as arrays of bytes: first the JSON, then each array that it refers to. Arrays are not copied."""
    arrays: list[np.ndarray] = []
    header = bytearray(json.dumps(_plain(value, arrays)).encode())
    return [np.frombuffer(header, np.uint8), *arrays]


def decode(parts: Sequence[np.ndarray]) -> Any:
    """The value that `encode` was given, with tuples for its lists."""
    return _rich(json.loads(parts[0].tobytes()), parts)


# Not closures: one that calls itself is a cycle, which would hold the arrays until the collector runs.
def _plain(value: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        arrays.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8))
        return {"array": len(arrays), "dtype": value.dtype.str, "shape": value.shape}
    if dataclasses.is_dataclass(value):
        fields = {f.name: _plain(getattr(value, f.name), arrays) for f in dataclasses.fields(value)}
        return {"record": _TAGS[type(value)], "fields": fields}
    if isinstance(value, Mapping):
        return {"mapping": {key: _plain(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [item if isinstance(item, str) else _plain(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _rich(value: Any, parts: Sequence[np.ndarray]) -> Any:
    if isinstance(value, list):
        return tuple(item if isinstance(item, str) else _rich(item, parts) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        # Numba compiles a kernel anew for an array that is read-only or not aligned.
        array = parts[value["array"]].view(value["dtype"]).reshape(value["shape"])
        return np.require(array, requirements=["A", "W"])
    if "record" in value:
        fields = {name: _rich(item, parts) for name, item in value["fields"].items()}
        return _RECORDS[value["record"]](**fields)
    return {key: _rich(item, parts) for key, item in value["mapping"].items()}


def to_arrow(value: Any) -> pa.RecordBatch:
    """A batch with one row for each part."""
    parts = encode(value)
    ends = np.cumsum([0, *map(len, parts)], dtype=np.int64)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(np.concatenate(parts))]
    return pa.record_batch([pa.Array.from_buffers(pa.large_binary(), len(parts), buffers)], SCHEMA)


def from_arrow(batch: pa.RecordBatch) -> Any:
    return decode([np.frombuffer(part.as_buffer(), np.uint8) for part in batch.column(0)])
