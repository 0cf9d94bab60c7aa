"""What every plot of results has in common."""

import io
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes_or_new(ax: "Axes | None", size: tuple[float, float] = (8, 4)) -> "Axes":
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    return ax


def entitle(ax: "Axes", title: str) -> "Axes":
    """Adds the title and the legend. They hold users' names, so a dollar sign must not start math text."""
    for text in (ax.set_title(title), *ax.legend().get_texts()):
        text.set_parse_math(False)
    return ax


def as_png(panels: Sequence[Callable[["Axes"], object]]) -> bytes:
    """A picture in which each of `panels` draws below the last. It needs no display."""
    from matplotlib.figure import Figure

    figure, image = Figure(figsize=(8, 4 * max(1, len(panels))), layout="constrained"), io.BytesIO()
    for place, draw in enumerate(panels, start=1):
        draw(figure.add_subplot(len(panels), 1, place))
    figure.savefig(image, format="png", dpi=120)
    return image.getvalue()
