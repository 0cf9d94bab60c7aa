"""Where the dense network runs, and what must go there with it."""

from collections.abc import Mapping

import torch
from torch import nn

from monolith_torch.errors import InputError, first_line
from monolith_torch.nn.model_tables import rows_in
from monolith_torch.nn.row_parameter import RowParameter


def usable(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device={device} cannot be used: {first_line(error)}") from None


def take_gpu(device: str, local_rank: int) -> None:
    """Sets this process's current GPU: the one named or, for plain "cuda", one chosen by local rank."""
    if device == "cuda" and (count := torch.cuda.device_count()):
        torch.cuda.set_device(local_rank % count)
    elif device.startswith("cuda:"):
        torch.cuda.set_device(usable(device))


def device_of(model: nn.Module) -> torch.device:
    """Returns the device for a model's batches: that of its dense weights, or else of its embeddings."""
    for parameter in model.parameters():
        if not isinstance(parameter, RowParameter):
            return parameter.device
    for rows in rows_in(model):
        return rows.device
    return next((buffer.device for buffer in model.buffers()), torch.device("cpu"))


def generator_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Returns an accelerator's RNG state, keyed by device type, since a run may resume on another."""
    return (
        {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    )


def restore_generator(device: torch.device, state: Mapping[str, torch.Tensor]) -> None:
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
