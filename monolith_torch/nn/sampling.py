"""Undoing the bias of negative sampling."""

from collections.abc import Sequence

import torch

from monolith_torch.features import Label
from monolith_torch.features.batch import Batch


def sampling_weights(batch: Batch, labels: Sequence[Label]) -> torch.Tensor:
    """How many examples each one stands for: a kept negative, with no binary label at 1, for 1 / rate."""
    if batch.labels is None or batch.negative_rates is None or not batch.is_sampled:
        return batch.numbers.new_ones(len(batch))
    binary = [place for place, label in enumerate(labels) if label.is_binary]
    flags = batch.labels if len(binary) == len(labels) else batch.labels[:, binary]
    return torch.where((flags == 1).any(dim=1), 1.0, 1 / batch.negative_rates)
