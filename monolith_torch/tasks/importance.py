"""Permutation importance: how much worse a model does when one feature is shuffled among the examples."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.bags import as_bags
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.recalled import Recalled
from monolith_torch.metrics.breakdown import Breakdown
from monolith_torch.metrics.charts import axes_or_new, entitle
from monolith_torch.metrics.figures import Figures, mean_of, nested_if_several
from monolith_torch.metrics.metric import MetricChoice
from monolith_torch.tasks.evaluation import Evaluation, scoring_batch_size
from monolith_torch.tasks.task_list import Tasks

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_USUAL_ROWS = 100_000
_MOST_SHUFFLES = 10


class FeatureImportance(Breakdown):
    """For each feature, how much worse each metric gets when that feature is shuffled.

    The most important feature comes first. With several labels, the metrics nest by label.

    Attributes:
        overall: The metrics with nothing shuffled, as `evaluate` otherwise returns them.
    """

    _key_name = "feature"

    def plot(self, metric: str | None = None, ax: "Axes | None" = None) -> "Axes":
        """Draw a bar for each feature.

        Args:
            metric: A column of `to_frame()`. The default is the first.
            ax: The axes to draw on. The default is a new figure's.

        Returns:
            The axes.

        Raises:
            InputError: If there is no such metric.
        """
        frame = self.to_frame()
        if (metric := metric or frame.columns[0]) not in frame:
            raise InputError(f"metric={metric!r} must be one of {', '.join(frame.columns)}")
        ax = axes_or_new(ax, (8, 1.5 + 0.3 * len(frame)))
        ax.barh(range(len(frame)), frame[metric].astype(float), label=f"{metric} lost when shuffled")
        ax.set_yticks(range(len(frame)), frame.index, parse_math=False)
        ax.invert_yaxis()
        return entitle(ax, "Permutation importance")


def importance_rows(importance: bool | int, by: str | None, features: Features) -> int:
    """The most rows to shuffle among, or 0 if no importance is asked for."""
    if not isinstance(importance, int) or importance < 0 or (importance is not True and importance == 1):
        raise InputError(f"importance={importance!r} must be true, false, or a number of rows above 1")
    if importance and by is not None:
        raise InputError("evaluate takes either by or importance, not both")
    if importance and features.sides:
        raise InputError("importance is for ranking models: a retrieval model reads items from its catalogue")
    return _USUAL_ROWS if importance is True else importance


@torch.no_grad()
def permutation_importance(
    data: Dataset,
    rows: int,
    metrics: Iterable[MetricChoice],
    batches_of: Callable[[Dataset, int], Iterable[Batch]],
    outputs_of: Callable[[Batch], torch.Tensor],
    overall: dict[str, Any],
) -> FeatureImportance:
    """`batches_of` cuts a part of `data` into batches of a size, with their histories and statistics.

    Values move among all of the sample. Within one batch of a sorted log, the day or the user hardly varies.
    """
    features, tasks = data.features, Tasks(data.features)
    sample, size = data if len(data) <= rows else data.shuffled().head(rows), scoring_batch_size(tasks)
    [whole], batches = batches_of(sample, len(sample)), list(batches_of(sample, size))

    def scored(name: str | None, seed: int) -> Evaluation:
        evaluation, donors = Evaluation(tasks, metrics), np.random.default_rng(seed).permutation(len(whole))
        for batch in batches:
            own = donors[evaluation.examples :][: len(batch)]
            evaluation.add(outputs_of(_with_values_of(name, batch, whole, own, features)), batch)
        return evaluation

    plain = scored(None, 0)
    before = plain.compute()

    def lost(name: str) -> Figures:
        # One shuffle of a few rows is noisy, so a small sample gets several.
        shuffles = [scored(name, seed).compute() for seed in range(min(rows // len(whole), _MOST_SHUFFLES))]
        return {
            label: {
                metric: _change(
                    before[label][metric], mean_of(each[label][metric] for each in shuffles), is_higher
                )
                for metric, is_higher in own.items()
                if is_higher is not None
            }
            for label, own in plain.directions.items()
        }

    names = (*features.id_names, *features.number_names, *(spec.name for spec in features.past.specs))
    found = {name: lost(name) for name in names}
    order = sorted(found, key=lambda name: -_first_figure(found[name]))
    return FeatureImportance({name: nested_if_several(found[name]) for name in order}, overall)


def _with_values_of(
    name: str | None, batch: Batch, whole: Batch, donors: np.ndarray, features: Features
) -> Batch:
    """`batch`, with one feature's values from the rows `donors` of `whole`. The model may change its copy."""
    copy = batch.take(np.arange(len(batch)))
    if name is None:
        return copy
    if name in features.number_places:
        place = features.number_places[name]
        copy.numbers[:, place] = whole.numbers[donors, place]
    elif name in copy.ids:
        copy.ids[name] = as_bags(whole.ragged(name).take(donors))
    else:
        assert copy.past and whole.past
        histories, buckets = dict(copy.past.histories), dict(copy.past.buckets)
        if name in histories:
            histories[name] = whole.past.histories[name].take(donors)
        else:
            buckets[name] = whole.past.buckets[name].take(donors)
        return dataclasses.replace(copy, past=Recalled(histories, buckets))
    return copy


def _change(before: float | None, after: float | None, higher_is_better: bool) -> float | None:
    if before is None or after is None:
        return None
    return before - after if higher_is_better else after - before


def _first_figure(figures: Figures) -> float:
    return next((value for own in figures.values() for value in own.values() if value is not None), 0.0)
