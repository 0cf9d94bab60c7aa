"""The result of simulated online training."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.data.formats.outputs import as_csv
from monolith_torch.errors import InputError
from monolith_torch.metrics.charts import as_png, axes_or_new, entitle
from monolith_torch.metrics.figures import Figures, as_text, in_words, mean_of, nested_if_several

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_FROZEN = "frozen_"


@dataclass(frozen=True, repr=False)
class Replay:
    """Each slice's scores by the model that went on learning, and by the model as it was at the start."""

    title: str
    labels: Sequence[str]
    slices: Sequence[Figures]

    @property
    def metrics(self) -> dict[str, Any]:
        """Means over the slices. With several labels they nest by label."""
        return nested_if_several(
            {
                label: {name: self._mean(label, name) for name in self._columns([label])}
                for label in self.labels
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """A row for each slice and label, and two columns for each metric."""
        import pandas as pd

        rows = [
            {"slice": number, "label": label, **by_label[label]}
            for number, by_label in enumerate(self.slices, start=1)
            for label in self.labels
        ]
        columns = self._columns(self.labels)
        return pd.DataFrame(rows, columns=["slice", "label", *columns]).astype(dict.fromkeys(columns, float))

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None) -> "Axes":
        """Online against frozen, slice by slice, for the labels that have `metric`, by default the first.

        `.figure.savefig(path)` keeps it.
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

    def save(self, folder: RunFolder) -> None:
        """The table, and a picture with a panel for the first metric of each kind of label."""
        firsts = dict.fromkeys(name for label in self.labels for name in self._names([label])[:1])
        folder.write("replay.png", as_png([partial(self.plot, metric=name) for name in firsts]))
        folder.write("replay.csv", as_csv(self.to_frame(), "replay.csv"))

    def __repr__(self) -> str:
        return f"<Replay of {self.title} in {len(self.slices)} slices: {in_words(self.metrics)}>"

    def _names(self, labels: Sequence[str]) -> list[str]:
        """A run that was resumed with other metrics has some in only a part of its slices."""
        names = (name for label in labels for by_label in self.slices for name in by_label[label])
        return list(dict.fromkeys(name.removeprefix(_FROZEN) for name in names))

    def _columns(self, labels: Sequence[str]) -> list[str]:
        return [prefix + name for name in self._names(labels) for prefix in ("", _FROZEN)]

    def _mean(self, label: str, column: str) -> float | None:
        return mean_of(by_label[label].get(column) for by_label in self.slices)


def beside(online: Figures, frozen: Figures) -> Figures:
    return {
        label: online[label] | {_FROZEN + name: value for name, value in frozen[label].items()}
        for label in online
    }
