"""Undoing the bias of negative sampling."""

from collections.abc import Sequence

import torch

from monolith_torch.features import Label
from monolith_torch.features.batch import Batch
from monolith_torch.features.columns.revisions import are_sampled


def sampling_weights(batch: Batch, labels: Sequence[Label]) -> torch.Tensor:
    """Returns how many examples each one represents: 1 / rate for a kept negative, and otherwise 1."""
    weights = batch.numbers.new_ones(len(batch))
    if batch.labels is not None and batch.negative_rates is not None and batch.is_sampled:
        weights = torch.where(_are_positive(batch.labels, labels), 1.0, 1 / batch.negative_rates)
    return weights if batch.revisions is None else weights * are_counted(batch, labels)


def are_counted(batch: Batch, labels: Sequence[Label]) -> torch.Tensor:
    """For a batch with revisions, returns a mask of the examples that negative sampling keeps."""
    assert batch.revisions is not None and batch.labels is not None and batch.negative_rates is not None
    own, device = batch.revisions, batch.labels.device
    sampled = torch.from_numpy(are_sampled(own.requests, batch.negative_rates.numpy(force=True))).to(device)
    counted = sampled | _are_positive(batch.labels, labels)
    return counted & torch.from_numpy(own.numbers > 0).to(device) if own.are_replaced else counted


def _are_positive(targets: torch.Tensor, labels: Sequence[Label]) -> torch.Tensor:
    binary = [place for place, label in enumerate(labels) if label.is_binary]
    return ((targets if len(binary) == len(labels) else targets[:, binary]) == 1).any(dim=1)
