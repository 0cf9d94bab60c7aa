"""The result of simulated online training."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.data.formats.outputs import write_text
from monolith_torch.training.metrics import Metrics, in_words, mean_of, nested_if_several

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_FIGURES = ("auc", "frozen_auc", "logloss", "frozen_logloss")


@dataclass(frozen=True, repr=False)
class Replay:
    """Each slice's scores by the model that went on learning, and by the model as it was at the start."""

    title: str
    labels: Sequence[str]
    slices: Sequence[Metrics]

    @property
    def metrics(self) -> dict[str, Any]:
        """Means over the slices. With several labels they nest by label."""
        return nested_if_several(
            {
                label: {name: mean_of(scores[label][name] for scores in self.slices) for name in _FIGURES}
                for label in self.labels
            }
        )

    def to_frame(self) -> "pd.DataFrame":
        """A row for each slice and label."""
        import pandas as pd

        rows = [
            {"slice": number, "label": label, **by_label[label]}
            for number, by_label in enumerate(self.slices, start=1)
            for label in self.labels
        ]
        return pd.DataFrame(rows, columns=["slice", "label", *_FIGURES]).astype(
            dict.fromkeys(_FIGURES, float)
        )

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Online against frozen AUC, slice by slice. `.figure.savefig(path)` keeps it."""
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(figsize=(8, 4), layout="constrained").add_subplot()
        for label, rows in self.to_frame().groupby("label", sort=False):
            prefix = f"{label}, " if len(self.labels) > 1 else ""
            for name, column, style in (("online", "auc", "-"), ("frozen", "frozen_auc", "--")):
                legend = f"{prefix}{name}: mean {rows[column].mean():.4f}"
                ax.plot(rows["slice"], rows[column], style, label=legend)
        ax.set(xlabel="slice, in time order", ylabel="AUC before training on the slice")
        for text in (ax.set_title(self.title), *ax.legend().get_texts()):
            text.set_parse_math(False)
        return ax

    def save(self, folder: RunFolder) -> None:
        from matplotlib.figure import Figure

        figure, image = Figure(figsize=(8, 4), layout="constrained"), io.BytesIO()
        self.plot(figure.add_subplot())
        figure.savefig(image, format="png", dpi=120)
        folder.write("replay.png", image.getvalue())
        text = io.BytesIO()
        write_text(text, [pa.Table.from_pandas(self.to_frame(), preserve_index=False)], ",", "replay.csv")
        folder.write("replay.csv", text.getvalue())

    def __repr__(self) -> str:
        return f"<Replay of {self.title} in {len(self.slices)} slices: {in_words(self.metrics)}>"


def beside(online: Metrics, frozen: Metrics) -> Metrics:
    return {
        label: online[label] | {f"frozen_{name}": value for name, value in frozen[label].items()}
        for label in online
    }
