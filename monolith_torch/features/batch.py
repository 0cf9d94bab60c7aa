"""Encoded examples as tensors: what a model's `forward` takes."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch

from monolith_torch.features.bags import Bags
from monolith_torch.features.columns.values import NEGATIVE_RATE
from monolith_torch.features.encoded import positions_name, stack_numbers
from monolith_torch.features.pipeline import GROUP, WEIGHT, Features
from monolith_torch.features.ragged import Ragged
from monolith_torch.features.statistics import amount_name


@dataclass(frozen=True)
class Batch:
    """B examples.

    ids              the bags of each id feature, in the order of `Features.id_names`, always on the CPU
    numbers          [B, features.number_width]: a column for each number, and `size` for each vector
    labels           [B, len(features.labels)]: a class as its index, and NaN where a row lacks the label
    negative_rates   [B]: the share of negative examples that sampling kept
    timestamps       [B], in unix seconds
    amounts          [B] for each column that a statistic sums
    weights          [B], if the features name a `weight`
    groups           int64 [B], if they name a `group`, on the CPU; `pipeline.NO_GROUP` where a row has none

    Examples without labels have only the first two.
    """

    ids: dict[str, Bags]
    numbers: torch.Tensor
    labels: torch.Tensor | None = None
    negative_rates: torch.Tensor | None = None
    timestamps: np.ndarray | None = None
    amounts: dict[str, torch.Tensor] = field(default_factory=dict)
    weights: torch.Tensor | None = None
    groups: torch.Tensor | None = None

    @classmethod
    def from_arrow(cls, features: Features, examples: pa.Table) -> "Batch":
        """Copy what `features.encode` returned, or any rows of it."""

        def vector(name: str) -> torch.Tensor:
            return torch.from_numpy(examples.column(name).to_numpy().copy())

        def matrix(names: Sequence[str]) -> torch.Tensor:
            values = np.empty((len(examples), len(names)), np.float32)
            for place, name in enumerate(names):
                values[:, place] = examples.column(name).to_numpy()
            return torch.from_numpy(values)

        def bags(name: str) -> Bags:
            ragged = Ragged.from_arrow(examples.column(name))
            positions = bags(positions_name(name)).ids if name in features.sequences else None
            return Bags(
                torch.from_numpy(ragged.ids.copy()), torch.from_numpy(ragged.offsets), None, positions
            )

        present = set(examples.column_names)
        return cls(
            ids={name: bags(name) for name in features.id_names},
            numbers=torch.from_numpy(stack_numbers(examples, features.number_places)),
            labels=matrix(features.labels) if features.labels and present >= set(features.labels) else None,
            negative_rates=vector(NEGATIVE_RATE) if NEGATIVE_RATE in present else None,
            timestamps=examples[features.timestamp].to_numpy() if features.timestamp in present else None,
            amounts={n: vector(amount_name(n)) for n in features.amounts if amount_name(n) in present},
            weights=vector(WEIGHT) if WEIGHT in present else None,
            groups=vector(GROUP) if GROUP in present else None,
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def to(self, device: torch.device | str) -> "Batch":
        """Move the floats. Ids stay on the host, where the tables are."""
        return dataclasses.replace(
            self,
            numbers=self.numbers.to(device),
            labels=None if self.labels is None else self.labels.to(device),
            negative_rates=None if self.negative_rates is None else self.negative_rates.to(device),
            amounts={name: amount.to(device) for name, amount in self.amounts.items()},
            weights=None if self.weights is None else self.weights.to(device),
        )
