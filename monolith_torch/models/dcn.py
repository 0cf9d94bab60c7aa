"""DCN-V2 (Wang et al., 2021), in its parallel form."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import nn

from monolith_torch.features import Features
from monolith_torch.models.base import DAMPED_ADAGRAD, Model, WeightLayout
from monolith_torch.models.layers import mlp, output_axis
from monolith_torch.models.table_options import TableOptions


class DCNv2(Model):
    """DCN-V2 (Wang et al., 2021): cross layers in parallel with an MLP.

    Args:
        features: The features and labels to train on, usually `data.features`.
        dim: The embedding dimension of each id feature.
        hidden: The sizes of the MLP's hidden layers.
        cross_layers: The number of cross layers. Each raises the order of feature interactions by one.
        rank: The rank of each cross layer's low-rank matrix, or None for full matrices. A matrix is also kept
            full if it is at most twice as wide as this.
        table: Options for the embedding tables. They are those of `TableConfig`, as described in `Model`.

    Raises:
        InputError: The features have no label, or a layer size or a table option is invalid.
    """

    optimizer_defaults: ClassVar = {"rows": DAMPED_ADAGRAD, "dense": {"name": "adam", "lr": 0.005}}

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        hidden: Sequence[int] = (64, 32),
        cross_layers: int = 2,
        rank: int | None = 32,
        table: TableOptions = None,
    ) -> None:
        super().__init__(features, dim, table=table)
        width, self._rank = self.input_width, rank
        self.crosses = nn.ModuleList(_square(width, rank) for _ in range(cross_layers))
        self.deep = mlp(width, hidden)
        self.output = nn.Linear(width + [width, *hidden][-1], self.tasks.width)

    def forward_dense(self, vectors: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        crossed = inputs = torch.cat([vectors, numbers], dim=1)
        for cross in self.crosses:
            crossed = torch.addcmul(crossed, inputs, cross(crossed))
        return self.output(torch.cat([crossed, self.deep(inputs)], dim=1))

    def weight_layout(self) -> WeightLayout:
        inputs = self.input_layout
        return {
            **{f"crosses.{place}": (inputs, inputs) for place in range(len(self.crosses))},
            "deep": (None, inputs),
            "output": (self.output_layout, [inputs, output_axis(self.deep, inputs)]),
        }

    def prepare_warm_start(self, old: Self, kept: Collection[str]) -> None:
        """Converts the cross layers of `old`, since the input width decides whether they are low-rank."""
        super().prepare_warm_start(old, kept)
        if self._rank is None or self._rank != old._rank:
            return
        for place, (own, before) in enumerate(zip(self.crosses, old.crosses, strict=False)):
            if isinstance(own, nn.Sequential):
                old.crosses[place] = (
                    _factored(before, self._rank) if isinstance(before, nn.Linear) else before
                )
                _set_rank(own, len(old.crosses[place].get_parameter("0.weight")))
            elif isinstance(before, nn.Sequential):
                first, second = _factors(before)
                second.weight = nn.Parameter(second.weight @ first.weight)
                old.crosses[place] = second

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for place, cross in enumerate(self.crosses):
            stored = len(state_dict.get(f"{prefix}crosses.{place}.0.weight", ()))
            if isinstance(cross, nn.Sequential) and self._rank and self._rank <= stored <= 2 * self._rank:
                _set_rank(cross, stored)  # a warm start may have raised the rank
        super()._load_from_state_dict(state_dict, prefix, *args)


def _square(width: int, rank: int | None) -> nn.Module:
    if rank is None or 2 * rank >= width:
        return nn.Linear(width, width)
    return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))


def _factored(whole: nn.Linear, least_rank: int) -> nn.Sequential:
    """Returns two layers that together compute exactly what `whole` did."""
    width = whole.in_features
    first = nn.Linear(width, max(width, least_rank), bias=False)
    first.weight.data[:width] = torch.eye(width)
    whole.weight = nn.Parameter(nn.functional.pad(whole.weight, (0, first.out_features - width)))
    return nn.Sequential(first, whole)


def _factors(cross: nn.Sequential) -> list[nn.Linear]:
    return [layer for layer in cross if isinstance(layer, nn.Linear)]


def _set_rank(cross: nn.Sequential, rank: int) -> None:
    """In place, since an optimizer may hold the parameters already. They are about to be filled."""
    first, second = factors = _factors(cross)
    if first.out_features != rank:
        first.out_features = second.in_features = rank
        for layer in factors:
            layer.weight.data = layer.weight.new_zeros(layer.out_features, layer.in_features)
