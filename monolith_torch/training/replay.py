"""The result of simulated online training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.data.formats.outputs import as_csv
from monolith_torch.errors import InputError
from monolith_torch.io import Location
from monolith_torch.metrics.charts import as_png, axes_or_new, entitle
from monolith_torch.metrics.figures import Figures, as_text, in_words, mean_of, nested_if_several

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_FROZEN = "frozen_"


@dataclass(frozen=True, repr=False)
class Replay:
    """The result of `Trainer.replay`: each slice's metrics for the online model and the frozen baseline.

    The online model scores each slice before it trains on it. The baseline is the model as it was when the
    replay began, and its metrics have the prefix `frozen_`.

    Args:
        title: The name of the data.
        labels: The names of the labels.
        slices: The metrics of each slice in time order, by label and then by name.
    """

    title: str
    labels: Sequence[str]
    slices: Sequence[Figures]

    @property
    def metrics(self) -> dict[str, Any]:
        """The mean of each metric over the slices, by name, such as `auc` and `frozen_auc`.

        With several labels, it is a dict of those dicts by label. A metric that no slice has is None.
        """
        return nested_if_several(
            {
                label: {name: self._mean(label, name) for name in self._columns([label])}
                for label in self.labels
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return the metrics as a table.

        Returns:
            One row for each slice and label. The columns are `slice` (int, from 1), `label`, and the float
                columns `NAME` and `frozen_NAME` for each metric, with NaN where it is undefined.
        """
        import pandas as pd

        rows = [
            {"slice": number, "label": label, **by_label[label]}
            for number, by_label in enumerate(self.slices, start=1)
            for label in self.labels
        ]
        columns = self._columns(self.labels)
        return pd.DataFrame(rows, columns=["slice", "label", *columns]).astype(dict.fromkeys(columns, float))

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None) -> "Axes":
        """Plot one metric of the online and the frozen model against the slice, for each label that has it.

        Args:
            ax: The Matplotlib axes to draw on. By default a new figure is created.
            metric: The metric to plot. The default is the first label's first metric.

        Returns:
            The axes. Save the plot with `.figure.savefig(path)`.

        Raises:
            InputError: The replay has no such metric.
        """
        names = self._names(self.labels)
        if metric is not None and metric not in names:
            raise InputError(f"the replay has no metric {metric!r}; it has {', '.join(names)}")
        ax, metric = axes_or_new(ax), metric or next(iter(names), "")
        for label, rows in self.to_frame().groupby("label", sort=False):
            if metric in self._names([label]):
                prefix = f"{label}, " if len(self.labels) > 1 else ""
                for name, column, style in (("online", metric, "-"), ("frozen", _FROZEN + metric, "--")):
                    legend = f"{prefix}{name}: mean {as_text(self._mean(label, column))}"
                    ax.plot(rows["slice"], rows[column], style, label=legend)
        ax.set(xlabel="slice, in time order", ylabel=f"{metric.upper()} before training on the slice")
        return entitle(ax, self.title)

    def save(self, folder: Location | RunFolder) -> None:
        """Write the table as `replay.csv`, and plots of each label's first metric as `replay.png`.

        Args:
            folder: The folder's path or URL.
        """
        folder = folder if isinstance(folder, RunFolder) else RunFolder(folder)
        firsts = dict.fromkeys(name for label in self.labels for name in self._names([label])[:1])
        folder.write("replay.png", as_png([partial(self.plot, metric=name) for name in firsts]))
        folder.write("replay.csv", as_csv(self.to_frame(), "replay.csv"))

    def __repr__(self) -> str:
        return f"<Replay of {self.title} in {len(self.slices)} slices: {in_words(self.metrics)}>"

    def _names(self, labels: Sequence[str]) -> list[str]:
        """The metrics of any slice. They differ between slices if the run was resumed with other metrics."""
        names = (name for label in labels for by_label in self.slices for name in by_label[label])
        return list(dict.fromkeys(name.removeprefix(_FROZEN) for name in names))

    def _columns(self, labels: Sequence[str]) -> list[str]:
        return [prefix + name for name in self._names(labels) for prefix in ("", _FROZEN)]

    def _mean(self, label: str, column: str) -> float | None:
        return mean_of(by_label[label].get(column) for by_label in self.slices)


def with_baseline(online: Figures, frozen: Figures) -> Figures:
    return {
        label: online[label] | {_FROZEN + name: value for name, value in frozen[label].items()}
        for label in online
    }
