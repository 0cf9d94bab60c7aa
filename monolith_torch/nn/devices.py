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
    """Make a GPU this process's current one: the one named or, for plain "cuda", the host's in turn."""
    if device == "cuda" and (count := torch.cuda.device_count()):
        torch.cuda.set_device(local_rank % count)
    elif device.startswith("cuda:"):
        torch.cuda.set_device(usable(device))


def device_of(model: nn.Module) -> torch.device:
    """Where its batches belong: with its dense weights or, if it has none, where its vectors arrive."""
    for parameter in model.parameters():
        if not isinstance(parameter, RowParameter):
            return parameter.device
    for rows in rows_in(model):
        return rows.device
    return next((buffer.device for buffer in model.buffers()), torch.device("cpu"))


def generator_state(device: torch.device) -> dict[str, torch.Tensor]:
    """Under the kind of device, since a run may be resumed on another. The CPU's is not among these."""
    return (
        {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    )


def restore_generator(device: torch.device, state: Mapping[str, torch.Tensor]) -> None:
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
