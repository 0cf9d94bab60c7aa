"""A run's metrics, for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any


def summarize(metrics: Mapping[str, Any]) -> str:
    tables = metrics["tables"].values()
    rows, size = (sum(table[key] for table in tables) for key in ("rows", "bytes"))
    lines = [
        f"{'examples':<10}{metrics['examples']:,}, at {metrics['examples_per_second']:,.0f} a second",
        f"{'rows':<10}{rows:,} in {len(tables)} tables, {size / 2**20:,.1f} MiB",
        *(
            f"{group:<10}{', '.join(_figures(metrics[group]))}"
            for group in ("test", "online")
            if group in metrics
        ),
    ]
    return "\n".join(lines)


def _figures(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from _figures(value, f"{name} ")
        elif value is None:
            yield f"{prefix}{name} undefined"
        else:
            yield f"{prefix}{name} {value:{',' if isinstance(value, int) else '.4f'}}"
