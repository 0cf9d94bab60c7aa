"""Whether one model's test metrics are far worse than another's."""

from collections.abc import Callable

from monolith_torch.metrics.figures import Figures

# Not the AUC, which a rare label's few positives move by chance.
_FAR_WORSE: dict[str, Callable[[float, float], bool]] = {
    "ne": lambda new, old: new > old + max((1 - old) / 2, 0.05),
    "logloss": lambda new, old: new > 1.25 * old + 0.01,
    "rmse": lambda new, old: new > 1.25 * old,
    "recall@10": lambda new, old: new < old / 2 - 0.01,
}


def far_worse(new: Figures, old: Figures) -> str | None:
    """A description of the first metric that is far worse, or None."""
    for label, own in new.items():
        for name, is_far_worse in _FAR_WORSE.items():
            now, before = own.get(name), old.get(label, {}).get(name)
            if now is not None and before is not None and is_far_worse(now, before):
                return f"on the test rows, the {name} of {label!r} went from {before:.3g} to {now:.3g}"
    return None
