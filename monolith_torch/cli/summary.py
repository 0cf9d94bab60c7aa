"""A run's metrics, for a terminal."""

from collections.abc import Mapping
from typing import Any


def summarize(metrics: Mapping[str, Any]) -> str:
    from monolith_torch.metrics.figures import in_words

    tables = metrics["tables"].values()
    rows, size = (sum(table[key] for table in tables) for key in ("rows", "bytes"))
    groups = [group for group in ("validation", "test", "online") if group in metrics]
    lines = [
        f"{'examples':<12}{metrics['examples']:,}, at {metrics['examples_per_second']:,.0f} a second",
        f"{'rows':<12}{rows:,} in {len(tables)} tables, {size / 2**20:,.1f} MiB",
        *([f"{'epoch':<12}{metrics['epoch']}"] if "epoch" in metrics else []),
        *(f"{group:<12}{in_words(metrics[group])}" for group in groups),
    ]
    return "\n".join(lines)
