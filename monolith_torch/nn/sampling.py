"""Undoing the bias of negative sampling."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from monolith_torch.features.batch import Batch


def sampling_weights(batch: Batch) -> torch.Tensor:
    """How many examples each one stands for: a kept negative, with every label 0, stands for 1 / rate."""
    assert batch.labels is not None and batch.negative_rates is not None
    return torch.where(batch.labels.any(dim=1), 1.0, 1 / batch.negative_rates)


def corrected_loss(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """The log loss, summed over examples and labels, whose minimum predicts the rates before sampling."""
    assert batch.labels is not None and batch.negative_rates is not None
    if batch.labels.shape[1] == 1:
        # Keeping a share of the negatives divides the odds by that share.
        logits, weights = logits - batch.negative_rates.log()[:, None], None
    else:
        # An example that is negative for one label may have been kept for another, so no shift is right.
        weights = sampling_weights(batch)[:, None]
    return binary_cross_entropy_with_logits(logits, batch.labels, weights, reduction="sum")
