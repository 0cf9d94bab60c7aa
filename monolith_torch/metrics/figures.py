"""The values of metrics: how they are stored, and how they are shown to users."""

from collections.abc import Iterable, Mapping
from typing import Any

Figures = dict[str, dict[str, float | None]]  # by label, then by the metric's name


def mean_of(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def nested_if_several(by_label: Mapping[str, Any]) -> dict[str, Any]:
    """The form that users see: with one label, its name is left out."""
    return dict(by_label if len(by_label) > 1 else next(iter(by_label.values())))


def flattened(figures: Figures, prefix: str = "") -> dict[str, float]:
    """Returns the defined values under names such as `auc` or, with several labels, `auc_click`."""
    return {
        prefix + (f"{name}_{label}" if len(figures) > 1 else name): value
        for label, by_name in figures.items()
        for name, value in by_name.items()
        if value is not None
    }


def as_text(figure: float | None) -> str:
    return "undefined" if figure is None else format(figure, "," if isinstance(figure, int) else "z.4f")


def in_words(figures: Mapping[str, Any], prefix: str = "") -> str:
    """Such as `click auc 0.7512, click logloss 0.4410`."""
    return ", ".join(
        in_words(value, f"{name} ") if isinstance(value, Mapping) else f"{prefix}{name} {as_text(value)}"
        for name, value in figures.items()
    )
