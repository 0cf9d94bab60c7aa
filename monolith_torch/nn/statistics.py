"""Running click rates, counts and sums for each key, kept as rows and read as bucket numbers."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import nn

from monolith_torch.features import Features, Ragged, Statistic
from monolith_torch.features.bags import Bags, as_bags
from monolith_torch.features.batch import Batch
from monolith_torch.kernels.updates import SUM
from monolith_torch.nn.eager import eager
from monolith_torch.nn.rows import Rows
from monolith_torch.nn.sampling import sampling_weights
from monolith_torch.table.config import EXACT, TableConfig
from monolith_torch.table.distinct import find_distinct
from monolith_torch.table.store import Push, TableIds, Update

_POLICIES = ("expire_after", "max_rows", "eviction")


class RunningStatistics(nn.Module):
    """The bucket that each of `features.statistics` is in, from the examples that `update` has been given.

    A key's row is (examples, total). A rate has a second table, whose one row holds the same for all
    examples: the prior. `options(name)` gives a statistic's table settings, of which expiry and caps apply.
    """

    def __init__(
        self, features: Features, options: Callable[[str], Mapping[str, Any]] = lambda _: {}
    ) -> None:
        super().__init__()
        self.specs, self._labels = features.statistics, features.label_specs
        self._places = {name: place for place, name in enumerate(features.labels)}
        configs = []
        for spec in self.specs:
            policies = {key: value for key, value in options(spec.name).items() if key in _POLICIES}
            configs.append(
                TableConfig(f"{spec.name}.totals", 2, init="zeros", seed=0, group=EXACT, **policies)
            )
            if spec.kind == "rate":
                configs.append(TableConfig(f"{spec.name}.prior", 2, init="zeros", seed=0, group=EXACT))
        self.rows = Rows(configs).requires_grad_(False)

    @eager
    def forward(self, batch: Batch) -> dict[str, Bags]:
        """For each statistic, a bucket number for each id of its key. Nothing changes."""
        buckets = self.buckets({spec.key: batch.ragged(spec.key) for spec in self.specs})
        return {name: as_bags(own) for name, own in buckets.items()}

    def buckets(self, keys: Mapping[str, Ragged]) -> dict[str, Ragged]:
        """The same, from the ids of each key."""
        distinct, _, places = self._find(keys)
        rows = self.rows.store.pull([distinct], False)[0].rows
        buckets = {}
        for spec in self.specs:
            examples, total = rows[places[f"{spec.name}.totals"]].T.astype(np.float64)
            if spec.kind == "rate":
                all_examples, all_total = rows[places[f"{spec.name}.prior"][0]]
                even = self._labels[self._places[str(spec.of)]].is_binary  # one example's worth of even odds
                prior = (all_total + even / 2) / max(all_examples + even, 1)
                weight = max(spec.smoothing, 1e-9)
                total = (total + weight * prior) / (examples + weight)
            numbers = np.searchsorted(spec.boundaries, total, side="right")
            buckets[spec.name] = Ragged(numbers, keys[spec.key].offsets)
        return buckets

    def update(self, batch: Batch) -> None:
        """Count a labelled batch in. Call it after the step, so that no example sees its own label."""
        keys = {spec.key: batch.ragged(spec.key) for spec in self.specs}
        distinct, counts, places = self._find(keys)
        weights = sampling_weights(batch, self._labels).numpy(force=True)
        additions = np.zeros((len(counts), 2))
        for spec in self.specs:
            amounts = np.column_stack([weights, weights * self._values(spec, batch)])
            amounts[np.isnan(amounts[:, 1])] = 0  # a row that lacks the label says nothing of its rate
            lengths = keys[spec.key].lengths
            np.add.at(additions, places[f"{spec.name}.totals"], amounts.repeat(lengths, axis=0))
            if spec.kind == "rate":
                additions[places[f"{spec.name}.prior"]] = amounts.sum(axis=0)
        update = Update(0, additions.astype(np.float32), SUM, {})
        may_be_new = np.ones(len(counts), bool)
        self.rows.store.push([Push(distinct, counts, may_be_new, None, self.rows.binding.clock, [update])])

    def _values(self, spec: Statistic, batch: Batch) -> np.ndarray | float:
        if spec.of is None:
            return 1.0
        if spec.kind == "sum":
            return batch.amounts[spec.of].numpy(force=True)
        assert batch.labels is not None
        return batch.labels[:, self._places[spec.of]].numpy(force=True)

    def _find(self, keys: Mapping[str, Ragged]) -> tuple[TableIds, np.ndarray, dict[str, np.ndarray]]:
        """The distinct keys of all tables, their counts, and each table's ids as places among those."""
        by_table = {f"{spec.name}.totals": keys[spec.key].ids for spec in self.specs}
        ids = [by_table.get(name, np.zeros(1, np.int64)) for name in self.rows.configs]
        offsets = np.cumsum([0, *map(len, ids)])
        distinct, counts, inverse = find_distinct(
            TableIds(tuple(self.rows.keys.values()), offsets, np.concatenate(ids))
        )
        parts = zip(self.rows.configs, np.split(inverse, offsets[1:-1]), distinct.offsets, strict=False)
        return distinct, counts, {name: part + start for name, part, start in parts}
