"""How a model did after each epoch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.data.formats.outputs import as_csv
from monolith_torch.errors import InputError
from monolith_torch.metrics.charts import as_png, axes_or_new, entitle

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_PARTS = ("train", "validation")


@dataclass(frozen=True, repr=False)
class LearningCurve:
    """Figures on the validation rows and on a sample of the training rows. `kept` is the model's epoch."""

    epochs: Sequence[Mapping[str, Any]]
    kept: int

    def to_frame(self) -> "pd.DataFrame":
        """A row for each epoch, label and `data`, which is "train" or "validation"."""
        import pandas as pd

        return pd.DataFrame(
            {"epoch": each["epoch"], "data": part, "label": label, **figures}
            for each in self.epochs
            for part in _PARTS
            for label, figures in each[part].items()
        )

    def plot(self, ax: "Axes | None" = None, *, metric: str | None = None) -> "Axes":
        """By default the first label's first metric. `.figure.savefig(path)` keeps it."""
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

    def save(self, folder: RunFolder) -> None:
        folder.write("learning_curve.png", as_png([self.plot]))
        folder.write("learning_curve.csv", as_csv(self.to_frame(), "learning_curve.csv"))

    def __repr__(self) -> str:
        return f"<LearningCurve of {len(self.epochs)} epochs, with the model of epoch {self.kept} kept>"
