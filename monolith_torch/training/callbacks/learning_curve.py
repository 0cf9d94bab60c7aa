"""How a model did after each epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.data.formats.outputs import as_csv
from monolith_torch.errors import InputError
from monolith_torch.io import Location
from monolith_torch.metrics.charts import as_png, axes_or_new, entitle

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_PARTS = ("train", "validation")


@dataclass(frozen=True, repr=False)
class LearningCurve:
    """The metrics after each epoch of `fit`, on the validation data and on a sample of the training data.

    Args:
        epochs: One dict for each epoch, with its number under `epoch`, and each label's metrics under
            `train` and `validation`.
        kept: The number of the epoch whose model the trainer kept.
    """

    epochs: Sequence[Mapping[str, Any]]
    kept: int

    def to_frame(self) -> "pd.DataFrame":
        """Return the curve as a table.

        Returns:
            One row for each epoch, data split and label. The columns are `epoch` (int), `data` (`train` or
                `validation`), `label`, and one column for each metric.
        """
        import pandas as pd

        return pd.DataFrame(
            {"epoch": each["epoch"], "data": part, "label": label, **figures}
            for each in self.epochs
            for part in _PARTS
            for label, figures in each[part].items()
        )

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None) -> "Axes":
        """Plot one metric against the epoch, for the training and the validation data.

        Args:
            ax: The Matplotlib axes to draw on. By default a new figure is created.
            metric: The metric to plot. The default is the first label's first metric.

        Returns:
            The axes. Save the plot with `.figure.savefig(path)`.

        Raises:
            InputError: The curve has no such metric.
        """
        frame = self.to_frame()
        names = list(frame.columns[3:])
        if (metric := metric or names[0]) not in names:
            raise InputError(f"the curve has no metric {metric!r}; there are {', '.join(names)}")
        ax = axes_or_new(ax)
        for (label, part), rows in frame.dropna(subset=metric).groupby(["label", "data"], sort=False):
            legend = f"{label}, {part}" if frame["label"].nunique() > 1 else part
            ax.plot(rows["epoch"], rows[metric], "o--" if part == "train" else "o-", label=legend)
        ax.axvline(self.kept, color="grey", linestyle=":", label=f"kept: epoch {self.kept}")
        ax.locator_params(axis="x", integer=True)
        ax.set_xlabel("epoch")
        return entitle(ax, metric)

    def save(self, folder: Location | RunFolder) -> None:
        """Write the table as `learning_curve.csv` and the plot as `learning_curve.png`.

        Args:
            folder: The folder's path or URL.
        """
        folder = folder if isinstance(folder, RunFolder) else RunFolder(folder)
        folder.write("learning_curve.png", as_png([self.plot]))
        folder.write("learning_curve.csv", as_csv(self.to_frame(), "learning_curve.csv"))

    def __repr__(self) -> str:
        return f"<LearningCurve of {len(self.epochs)} epochs, with the model of epoch {self.kept} kept>"
