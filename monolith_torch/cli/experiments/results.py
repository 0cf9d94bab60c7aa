"""An experiment's outcomes as a Markdown table, a plot and CSV files."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from monolith_torch.cli.experiments.trial import TrialResult
from monolith_torch.data.formats.outputs import as_csv
from monolith_torch.io import StoragePath

_KEYS = ["variant", "column", "seed"]


class Results:
    """`trials` has a row for each variant, column and seed, and `curves` one for each of their points."""

    def __init__(self, title: str, outcomes: Mapping[tuple[str, str, int], TrialResult]) -> None:
        self.title = title
        index = pd.MultiIndex.from_tuples(list(outcomes), names=_KEYS)
        self.trials = pd.DataFrame([{"auc": each.auc, **each.metrics} for each in outcomes.values()], index)
        self._unit = next(iter(outcomes.values())).unit
        points = [(*key, *point) for key, each in outcomes.items() for point in enumerate(each.curve, 1)]
        self.curves = pd.DataFrame(points, columns=[*_KEYS, self._unit, "auc"]).astype({"auc": float})

    def table(self) -> str:
        """Means over seeds, ± their standard deviation. A change is from the first variant, seed by seed."""
        auc = self.trials["auc"]
        cells = auc.groupby(["variant", "column"], sort=False).agg(_spread)
        variants, columns = (auc.index.unique(level) for level in ("variant", "column"))
        table = cells.unstack().loc[variants, columns]
        if len(columns) == 1:
            table.columns = ["AUC"]
            changes = (auc - auc.groupby("seed").transform("first")).drop(variants[0], level="variant")
            table["change"] = changes.groupby("variant").agg(_spread, "+")
            for name, means in self.trials.drop(columns="auc").groupby("variant").mean().items():
                table[name] = means.map(("{:.4f}" if means.max() <= 1 else "{:,.0f}").format)
        rows = table.astype(object).fillna("").itertuples()
        lines = [["", *table.columns], ["---"] * (len(table.columns) + 1), *rows]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def save(self, folder: StoragePath) -> None:
        (folder / "table.md").write_bytes(f"{self.table()}\n".encode())
        (folder / "trials.csv").write_bytes(as_csv(self.trials.reset_index(), "trials.csv"))
        figure = Figure(figsize=(8, 4), layout="constrained")
        ax = figure.add_subplot()
        if self.curves.empty:
            self._plot_trials(ax)
        else:
            (folder / "curves.csv").write_bytes(as_csv(self.curves, "curves.csv"))
            self._plot_curves(ax)
        ax.set_title(self.title, parse_math=False)
        ax.grid(alpha=0.3)
        if ax.get_legend_handles_labels()[0]:
            figure.legend(loc="outside right upper")
        with (folder / "plot.png").create() as file:
            figure.savefig(file, format="png", dpi=100)

    def _plot_trials(self, ax: Axes) -> None:
        for column, trials in self.trials.reset_index().groupby("column", sort=False):
            ax.plot(trials["auc"], trials["variant"], "o", alpha=0.7, label=column)
        ax.invert_yaxis()
        ax.set_xlabel("AUC, a dot for each seed")

    def _plot_curves(self, ax: Axes) -> None:
        curves, unit, label = self.curves, self._unit, "AUC"
        if unit == "slice":
            # Slices differ from each other far more than variants do.
            first = curves.groupby(["seed", unit])["auc"].transform("first")
            curves = curves.assign(auc=curves["auc"] - first)
            label = f"AUC minus that of '{curves['variant'].iloc[0]}'"
        for cell, points in curves.groupby(["variant", "column"], sort=False):
            auc = points.groupby(unit)["auc"].agg(["mean", "min", "max"])
            ax.plot(auc["mean"], label=", ".join(filter(None, cell)))
            ax.fill_between(auc.index, auc["min"], auc["max"], alpha=0.2)
        ax.locator_params("x", integer=True)
        ax.set(xlabel=unit, ylabel=label)


def _spread(values: pd.Series, sign: str = "") -> str:
    return f"{values.mean():{sign}.4f}" + (f" ± {values.std():.4f}" if len(values) > 1 else "")
