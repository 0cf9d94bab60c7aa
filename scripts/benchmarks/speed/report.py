"""The tables and the chart of docs/performance.md, from the rounds that are kept beside them."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from scripts.benchmarks.speed.timing import Result

DOCS = Path(__file__).parents[3] / "docs"
_HEADER = (
    "| Work | Against | Ours | Theirs | Ratio (spread) | Target |\n| --- | --- | --- | --- | --- | --- |\n"
)


def table_rows(results: Sequence[Result]) -> str:
    return "".join(f"| {' | '.join(_cells(result))} |\n" for result in results)


def write(measured: Mapping[str, Sequence[Result]], tables: Sequence[Sequence[str]]) -> None:
    """Replace the comparisons that were measured, and keep the others. `tables` names those of each."""
    rounds, page = DOCS / "performance.json", DOCS / "performance.md"
    kept = json.loads(rounds.read_text()) if rounds.exists() else {}
    kept |= {name: list(map(dataclasses.asdict, results)) for name, results in measured.items()}
    kept = {name: kept[name] for names in tables for name in names if name in kept}
    rounds.write_text(
        "{\n" + ",\n".join(f'"{name}": {json.dumps(own)}' for name, own in kept.items()) + "\n}\n"
    )
    results = [[Result(**fields) for name in names for fields in kept.get(name, ())] for names in tables]
    texts = (_HEADER + table_rows(own) for own in results)
    page.write_text(re.sub(re.escape(_HEADER) + r"(\|.*\n)*", lambda _: next(texts), page.read_text()))
    _draw([result for own in results for result in own if result.target], DOCS / "performance.svg")


def _cells(result: Result) -> list[str]:
    def figure(seconds: Sequence[float]) -> str:
        median = np.median(seconds)
        if result.amount is None:
            return f"{median:.3g} s" if median >= 1 else f"{1000 * median:.3g} ms"
        rate = result.amount / median
        return f"{rate / 1e6:.3g}M {result.unit}/s" if rate >= 1e6 else f"{rate / 1e3:.3g}k {result.unit}/s"

    low, ratio, high = np.quantile(result.ratios, [0, 0.5, 1])
    spread = f"**{ratio:.2f}x** " + (f"({low:.2f} to {high:.2f})" if len(result.ours) > 1 else "(one run)")
    target = ""
    if result.target is not None:
        target = (result.goal or f"{result.target:g}x") + (", missed" if ratio < result.target else "")
    return [result.work, result.against, figure(result.ours), figure(result.theirs), spread, target]


def _draw(results: Sequence[Result], path: Path) -> None:
    low, ratios, high = np.array([np.quantile(result.ratios, [0, 0.5, 1]) for result in results]).T
    targets, places = np.array([result.target for result in results]), np.arange(len(results))
    figure = Figure(figsize=(12, 1 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = np.where(ratios >= targets, "tab:blue", "tab:orange")
    axes.barh(places, ratios - 1, left=1, color=colours, xerr=[ratios - low, high - ratios], ecolor="grey")
    axes.scatter(targets, places, marker="|", s=200, color="black", label="target", zorder=3)
    axes.set_yticks(places, [f"{result.work} / {result.against}".replace("`", "") for result in results])
    axes.set(
        xscale="log", xlabel="our speed over the peer's (orange: short of the target)", ylim=(len(places), -1)
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.legend()
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "performance"}):
        figure.savefig(path, metadata={"Date": None})
