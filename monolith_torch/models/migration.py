"""Converts the dense weights of format 1, so that they predict and continue to train as before."""

import dataclasses
from typing import Any

import torch

from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.models.base_rate import trained_state
from monolith_torch.models.layers import Scale


def from_bare_totals(model: Any, state: dict[str, Any], prefix: str) -> None:
    """Converts statistics that were stored as totals alone. They are dated at the run's clock."""
    old, new = f"{prefix}statistics.", f"{prefix}past."
    if f"{old}rows.clock" not in state or model.past is None:
        return
    state.update(
        {new + name.removeprefix(old): state.pop(name) for name in list(state) if name.startswith(old)}
    )
    clock, extra = int(state[f"{new}rows.clock"]), model.past.get_extra_state().fill_(-1)
    extra[0, :2] = clock / 1000 if model.features.timestamp and clock != NO_CLOCK else 0
    state[f"{new}_extra_state"] = extra


def from_format_1(model: Any, state: dict[str, Any], prefix: str) -> None:
    """Add what the `state_dict` of a `Model` lacks, if it is of format 1."""
    if f"{prefix}standardize.count" not in state or f"{prefix}standardize.nonzero" in state:
        return
    model.features = dataclasses.replace(model.features, id_rules=1)
    mean, variance = (state[f"{prefix}standardize.{name}"] for name in ("mean", "variance"))
    added = {
        "standardize.nonzero": torch.stack([torch.ones_like(mean), mean, variance]),
        "sums_sequences": torch.tensor(True),
    }
    for name, module in model.named_modules():
        if isinstance(module, Scale):
            added[f"{name}.factor"] = torch.tensor(1.0)

    # Only logistic regression has counts, and their log-odds are its offset.
    offset, counts = torch.zeros(len(model.get_buffer("base_rate.offset"))), None
    if f"{prefix}base_rate.positives" in state:
        examples, positives = (state.pop(f"{prefix}base_rate.{name}") for name in ("examples", "positives"))
        offset = (positives / examples).logit().float()
        counts = torch.stack([examples - positives, positives]).double().numpy(force=True)
    added |= {"base_rate._extra_state": trained_state(len(offset), counts), "base_rate.offset": offset}
    state.update({prefix + name: value for name, value in added.items()})
