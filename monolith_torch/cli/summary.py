"""Figures, for a terminal."""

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
    ]
    for group in groups:
        by_label = {name: each for name, each in metrics[group].items() if isinstance(each, Mapping)}
        rest = {name: each for name, each in metrics[group].items() if name not in by_label}
        parts = [*(f"{label}: {in_words(each)}" for label, each in by_label.items()), in_words(rest)]
        lines += [f"{group:<12}{part}" for part in parts if part]
    if held := metrics.get("held"):
        lines.append(f"{'held':<12}at version {held['version']}: {held['reason']}")
    return "\n".join(lines)


def comparison_table(report: Mapping[str, Any]) -> str:
    """A row for each segment, label and run, and a column for each metric."""
    import pandas as pd

    from monolith_torch.metrics.figures import as_text

    rows = []
    segments = {name or "(none)": part for name, part in report.get("segments", {}).items()}
    for segment, part in [("(all)", report), *segments.items()]:
        place = {"segment": segment, "examples": as_text(part["examples"])} if segments else {}
        is_nested = any(isinstance(each, Mapping) for each in part["constant"].values())
        for label in part["constant"] if is_nested else [None]:
            for run, figures in [*part["runs"].items(), ("(constant)", part["constant"])]:
                if own := figures.get(label) if is_nested else figures:
                    names = place | ({"label": label} if is_nested else {}) | {"run": run}
                    rows.append(names | {name: as_text(value) for name, value in own.items()})
    settings = "".join(f", {key}={report[key]}" for key in ("weight", "group", "by") if report.get(key))
    title = f"{report['examples']:,} examples of {report['input']}{settings}"
    return f"{title}\n\n{pd.DataFrame(rows).fillna('').to_string(index=False)}"


def importance_table(run: str, features: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each feature, and a column for each metric."""
    from monolith_torch.metrics.figures import as_text
    from monolith_torch.tasks.importance import FeatureImportance

    frame = FeatureImportance(features, {}).to_frame().astype(float).reset_index()
    table = frame.to_string(index=False, float_format=as_text, na_rep=as_text(None))
    return f"How much worse {run} does when a feature is shuffled:\n\n{table}"
