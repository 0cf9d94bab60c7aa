"""Predicted against observed, in bins of equal weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from monolith_torch.errors import InputError
from monolith_torch.metrics.charts import axes_or_new, entitle
from monolith_torch.metrics.histogram import Histogram, HistogramMetric
from monolith_torch.metrics.metric import Scored

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_BINS = 1000


class Reliability(HistogramMetric):
    """Collects a calibration curve. For several classes, it uses the most probable and if that is right."""

    name, kinds = "_curve", ("binary", "regression", "multiclass")

    def __init__(self, bins: int = 10) -> None:
        if not (isinstance(bins, int) and 1 <= bins <= _MOST_BINS):
            raise InputError(f"bins={bins!r} must be a whole number from 1 to {_MOST_BINS:,}")
        self._bins = bins

    def binned(self, scored: Scored) -> Histogram:
        if (chances := scored.predictions).ndim == 1:
            return Histogram.of(chances, scored)
        is_right = chances.argmax(axis=1) == scored.targets
        return Histogram.of(chances.max(axis=1), replace(scored, targets=is_right))

    def compute(self) -> None:
        return None

    def curve(self) -> Histogram:
        return self.histogram.quantiles(self._bins)


@dataclass(frozen=True, repr=False)
class CalibrationCurve:
    """The mean prediction and the mean label in bins of equal weight, for each label.

    `Trainer.calibration_curve` returns it. For a multi-class label, it compares the probability of the most
    probable class with how often that class is right.

    Args:
        title: The plot's title.
        curves: Each label's bins.
    """

    title: str
    curves: Mapping[str, Histogram]

    @classmethod
    def of(cls, title: str, metrics: Mapping[str, Mapping[str, Any]]) -> "CalibrationCurve":
        """Builds the curves from each label's metrics, keyed by name."""
        name = Reliability.name
        return cls(title, {label: own[name].curve() for label, own in metrics.items() if name in own})

    def to_frame(self) -> "pd.DataFrame":
        """Converts the curves to a DataFrame.

        Returns:
            A row for each label and bin, with the columns `label`, `predicted`, `observed` and `weight`.
        """
        import pandas as pd

        rows = [
            (label, float(predicted), total / weight, weight)
            for label, curve in self.curves.items()
            for predicted, total, weight in zip(curve.values, curve.totals, curve.weights, strict=True)
        ]
        return pd.DataFrame(rows, columns=["label", "predicted", "observed", "weight"])

    def plot(self, ax: "Axes | None" = None, *, label: str | None = None) -> "Axes":
        """Plots the curves, with the diagonal of perfect calibration.

        Args:
            ax: The Matplotlib axes to draw on. By default a new figure is made.
            label: The label to plot. The default is all of them.

        Returns:
            The axes. Use `.figure.savefig(path)` to save the plot.

        Raises:
            InputError: There is no curve for `label`.
        """
        if label is not None and label not in self.curves:
            raise InputError(f"there is no curve of {label!r}; there are {', '.join(self.curves)}")
        ax, frame = axes_or_new(ax, (5, 5)), self.to_frame()
        frame = frame if label is None else frame[frame["label"] == label]
        for name, rows in frame.groupby("label", sort=False):
            ax.plot(rows["predicted"], rows["observed"], "o-", label=name)
        ends = [frame["predicted"].min(), frame["predicted"].max()]
        ax.plot(ends, ends, ":", color="gray", label="calibrated")
        ax.set(xlabel="mean prediction", ylabel="mean label")
        return entitle(ax, self.title)

    def __repr__(self) -> str:
        return f"<CalibrationCurve of {self.title}: {', '.join(self.curves)}>"
