"""Encoded examples as tensors: what a model's `forward` takes."""

import dataclasses
from collections.abc import MutableMapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import torch

from monolith_torch.features.bags import Bags, PackedBags, as_bags, as_ragged
from monolith_torch.features.columns.record_batch import EncodedColumns
from monolith_torch.features.columns.revisions import REVISIONS, Revisions
from monolith_torch.features.columns.values import LABEL_DELAY, NEGATIVE_RATE
from monolith_torch.features.encoded import kept_name, positions_name
from monolith_torch.features.past.given import given_name
from monolith_torch.features.past.recalled import Recalled
from monolith_torch.features.past.statistics import amount_name
from monolith_torch.features.pipeline import GROUP, WEIGHT, Features
from monolith_torch.features.ragged import Ragged, one_array


@dataclass(frozen=True)
class Batch:
    """A batch of encoded examples, which a model's `forward` takes. `len(batch)` is their number.

    Examples without labels have `ids` and `numbers`, and may have timestamps and histories.

    Args:
        ids: The `Bags` of each id feature, in the order of `Features.id_names`. They stay on the CPU.
        numbers: The numeric features, as float32 of shape `[batch, features.number_width]`.
        labels: The targets, as float32 of shape `[batch, len(features.labels)]`. A class is its index, and
            a missing label is NaN.
        negative_rates: The fraction of negative examples that sampling kept, as float32 of shape `[batch]`.
        timestamps: The unix seconds of each example, as a float64 NumPy array of shape `[batch]`.
        amounts: The values of each column that a statistic sums, as float32 of shape `[batch]`.
        weights: The example weights, as float32 of shape `[batch]`, if the features name a `weight`.
        groups: The group ids, as int64 of shape `[batch]` on the CPU, if the features name a `group`. A row
            without a group has the smallest int64.
        item_columns: For retrieval, the raw values that the catalogue stores for each row's item.
        label_delays: The seconds that each example waited for its labels, as a float64 NumPy array of shape
            `[batch]`, if there is a history or a statistic.
        given_histories: The histories that rows supplied themselves, by name, in an internal form.
        past: The histories and statistics of each example, once the model has looked them up.
        revisions: The earlier example that each one replaces, if any comes from `join emit=early`.
    """

    ids: MutableMapping[str, Bags]
    numbers: torch.Tensor
    labels: torch.Tensor | None = None
    negative_rates: torch.Tensor | None = None
    timestamps: np.ndarray | None = None
    amounts: dict[str, torch.Tensor] = field(default_factory=dict)
    weights: torch.Tensor | None = None
    groups: torch.Tensor | None = None
    item_columns: dict[str, pa.Array] = field(default_factory=dict)
    label_delays: np.ndarray | None = None
    given_histories: dict[str, Ragged] = field(default_factory=dict)
    past: Recalled | None = None
    revisions: Revisions | None = None

    @classmethod
    def from_arrow(cls, features: Features, examples: pa.Table) -> "Batch":
        """Copy encoded examples into tensors.

        Args:
            features: The features that encoded the examples.
            examples: The result of `features.encode`, or any rows of it.

        Returns:
            The batch, on the CPU. Its `labels` is None if the examples were encoded without labels.
        """

        def vector(name: str) -> torch.Tensor:
            return torch.from_numpy(examples.column(name).to_numpy().copy())

        present, names, sequences = set(examples.column_names), features.id_names, features.sequences
        labels = features.labels if present.issuperset(features.labels) else ()
        for name in labels:
            if (column := examples.column(name)).null_count:  # pandas turns NaN into null
                examples = examples.drop_columns(name).append_column(name, column.fill_null(np.nan))
        numbers = [(name, place.stop - place.start) for name, place in features.number_places.items()]
        columns = EncodedColumns(
            examples, (*names, *map(positions_name, sequences)), (*numbers, *((name, 1) for name in labels))
        )
        positions = {name: columns.lists([place])[0] for place, name in enumerate(sequences, len(names))}
        kept = {name: kept_name(name) for name in features.item_side.columns} if features.sides else {}
        timestamp = features.timestamp or features.past.timestamp
        given = {name: given_name(name) for name in features.past.layouts}
        batch = cls(
            ids=PackedBags(names, columns.lists(range(len(names))), positions),
            numbers=torch.from_numpy(columns.floats(slice(len(numbers)))),
            labels=torch.from_numpy(columns.floats(slice(len(numbers), None))) if labels else None,
            negative_rates=vector(NEGATIVE_RATE) if NEGATIVE_RATE in present else None,
            timestamps=examples[timestamp].to_numpy() if timestamp in present else None,
            amounts={n: vector(amount_name(n)) for n in features.amounts if amount_name(n) in present},
            weights=vector(WEIGHT) if WEIGHT in present else None,
            groups=vector(GROUP) if GROUP in present else None,
            item_columns={name: one_array(examples[own]) for name, own in kept.items() if own in present},
            label_delays=examples[LABEL_DELAY].to_numpy()
            if features.past and LABEL_DELAY in present
            else None,
            given_histories={
                n: Ragged.from_arrow(examples[own]) for n, own in given.items() if own in present
            },
        )
        if REVISIONS not in present or batch.labels is None:
            return batch
        weights = torch.ones(len(batch)) if batch.weights is None else batch.weights
        amounts = torch.column_stack([*batch.amounts.values(), weights]).numpy()
        return dataclasses.replace(batch, revisions=Revisions.of(examples, batch.labels.numpy(), amounts))

    def replaced(self) -> "Batch | None":
        """Return the earlier examples that this batch's revisions replace, row for row, or None if none.

        Rows that replace nothing get a sampling weight of 0.
        """
        if (own := self.revisions) is None or own.are_replaced or not own.numbers.any():
            return None
        labels, amounts = (
            torch.from_numpy(each).float().to(self.numbers.device) for each in (own.labels, own.amounts)
        )
        return dataclasses.replace(
            self,
            labels=labels,
            amounts=dict(zip(self.amounts, amounts.T[:-1], strict=True)),
            weights=None if self.weights is None else amounts[:, -1],
            revisions=dataclasses.replace(own, are_replaced=True),
        )

    def ragged(self, name: str) -> Ragged:
        """Return one id feature as NumPy arrays."""
        if isinstance(self.ids, PackedBags) and self.ids.is_packed:
            return self.ids.ragged(name)
        return as_ragged(self.ids[name])

    def take(self, rows: np.ndarray) -> "Batch":
        """Return the model's inputs for the given rows, without labels or weights."""
        ids = {name: as_bags(self.ragged(name).take(rows)) for name in self.ids}
        return Batch(
            ids,
            self.numbers[rows],
            timestamps=None if self.timestamps is None else self.timestamps[rows],
            given_histories={name: own.take(rows) for name, own in self.given_histories.items()},
            past=self.past and self.past.take(rows),
        )

    def __len__(self) -> int:
        return self.numbers.shape[0]

    @property
    def is_sampled(self) -> bool:
        """Whether negatives may have been sampled. On a GPU it is assumed, to avoid a synchronization."""
        rates = self.negative_rates
        return rates is not None and not (rates.is_cpu and (rates.numpy(force=True) == 1).all())

    def to(self, device: torch.device | str) -> "Batch":
        """Move the float tensors to a device. Ids and groups stay on the CPU, where the tables are.

        Args:
            device: The target device.

        Returns:
            A batch on that device. This batch is not changed.
        """
        if self.numbers.device == device:
            return self
        return dataclasses.replace(
            self,
            numbers=self.numbers.to(device),
            labels=None if self.labels is None else self.labels.to(device),
            negative_rates=None if self.negative_rates is None else self.negative_rates.to(device),
            amounts={name: amount.to(device) for name, amount in self.amounts.items()},
            weights=None if self.weights is None else self.weights.to(device),
        )
