"""Writes the tables and the chart of docs/performance.md, from the rounds in docs/performance.json."""

import dataclasses
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from scripts.benchmarks.speed.timing import Result

DOCS = Path(__file__).parents[3] / "docs"
_TABLE = re.compile(r"^\| Benchmark \|.*\n(\|.*\n)*", re.MULTILINE)


def table(results: Sequence[Result]) -> str:
    """A Markdown table. Either all of the results have a peer, or none has."""
    header = ["Compared with", "Ours", "Theirs", "Our speed / theirs (range)"]
    header = ["Benchmark", *(header if results[0].against else ["Median", "Range"])]
    rows = [header, ["---"] * len(header), *map(_cells, results)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write(
    measured: Mapping[str, Sequence[Result]], tables: Sequence[Collection[str]], charted: Iterable[str]
) -> None:
    """Replace the benchmarks that were measured, and keep the others.

    `tables` names the benchmarks of each table, in the page's order, and `charted` those of the chart.
    """
    rounds, page = DOCS / "performance.json", DOCS / "performance.md"
    stored = json.loads(rounds.read_text())
    stored |= {name: list(map(dataclasses.asdict, results)) for name, results in measured.items()}
    stored = {name: stored[name] for names in tables for name in names if name in stored}
    rounds.write_text(
        "{\n" + ",\n".join(f'"{name}": {json.dumps(own)}' for name, own in stored.items()) + "\n}\n"
    )

    def results_of(names: Iterable[str]) -> list[Result]:
        return [Result(**fields) for name in names for fields in stored.get(name, ())]

    texts = (table(results_of(names)) for names in tables)
    page.write_text(_TABLE.sub(lambda _: next(texts), page.read_text()))
    _draw(results_of(charted), DOCS / "performance.svg")


def _cells(result: Result) -> list[str]:
    def shown(seconds: float) -> str:
        if result.amount is None:
            return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
        rate = result.amount / seconds
        size, prefix = (1e6, "M") if rate >= 1e6 else (1e3, "k") if rate >= 1e3 else (1, "")
        return f"{rate / size:.3g}{prefix} {result.unit}/s"

    ours = shown(float(np.median(result.ours)))
    if not result.against:
        ends = sorted([min(result.ours), max(result.ours)], reverse=result.amount is not None)
        return [result.work, ours, " to ".join(map(shown, ends))]
    low, ratio, high = np.quantile(result.ratios, [0, 0.5, 1])
    spread = f"({low:.2f} to {high:.2f})" if len(result.ours) > 1 else "(one run)"
    theirs = shown(float(np.median(result.theirs)))
    return [result.work, result.against, ours, theirs, f"**{ratio:.2f}x** {spread}"]


def _draw(results: Sequence[Result], path: Path) -> None:
    low, ratios, high = np.array([np.quantile(result.ratios, [0, 0.5, 1]) for result in results]).T
    places = np.arange(len(results))
    figure = Figure(figsize=(12, 1 + 0.27 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = np.where(ratios >= 1, "tab:blue", "tab:orange")
    axes.barh(places, ratios - 1, left=1, color=colours, xerr=[ratios - low, high - ratios], ecolor="grey")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(places, [f"{result.work} / {result.against}".replace("`", "") for result in results])
    axes.set(xscale="log", xlabel="our speed / theirs (orange: we are slower)", ylim=(len(places), -1))
    axes.xaxis.set_major_formatter("{x:g}x")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "performance"}):
        figure.savefig(path, metadata={"Date": None})
