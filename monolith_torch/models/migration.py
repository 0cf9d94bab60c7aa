"""Reading the dense weights of format 1 so that they predict, and go on training, as they were saved to."""

import dataclasses
from typing import Any

import torch

from monolith_torch.models.base_rate import trained_state
from monolith_torch.models.layers import Scale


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
