"""Nested dicts and lists of tensors and plain values as one safetensors file, which never runs code."""

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch

from monolith_torch.errors import InputError

_STRUCTURE = "__structure__"


def to_bytes(value: Any) -> bytes:
    """A tensor is stored under its path, so any reader of safetensors can open a flat `state_dict`."""
    tensors: dict[str, torch.Tensor] = {}
    structure = bytearray(json.dumps(_plain(value, (), tensors)).encode())
    return safetensors.torch.save({**tensors, _STRUCTURE: torch.frombuffer(structure, dtype=torch.uint8)})


def from_bytes(content: bytes) -> Any:
    """What `to_bytes` was given, with lists for its tuples."""
    tensors = safetensors.torch.load(content)
    return _rich(json.loads(tensors[_STRUCTURE].numpy().tobytes()), tensors)


def _plain(value: Any, path: tuple[Any, ...], tensors: dict[str, torch.Tensor]) -> Any:
    name = ".".join(map(str, path))
    if isinstance(value, torch.Tensor):
        while name in tensors:
            name += "'"
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"items": [[key, _plain(item, (*path, key), tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_plain(item, (*path, place), tensors) for place, item in enumerate(value)]
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"{name} is a {type(value).__name__}; only tensors and plain values can be saved")


def _rich(value: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    if isinstance(value, list):
        return [_rich(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    return {key: _rich(item, tensors) for key, item in value["items"]}
