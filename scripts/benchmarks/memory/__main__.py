"""What tables, replicas and snapshots cost. It needs Linux, 8 GB of memory and 15 GB of temporary disk."""

import argparse
import multiprocessing
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scripts.benchmarks.memory import quality, replicas, snapshots, tables

PARTS = ("growth", "churn", "admission", "reload", "snapshot", "quality")


def _print_table(header: str, measure: Callable[..., list[str]], cases: Iterable[Sequence[object]]) -> None:
    print(f"\n| {header} |\n|{' --- |' * len(header.split('|'))}")
    for arguments in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print("|", " | ".join(pool.submit(measure, *arguments).result()), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    parser.add_argument("--rows", type=int, default=1_000_000, help="the cap, and the smallest table")
    parser.add_argument("--movielens", type=Path, default="ml-1m", help="for `quality`")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part named {', '.join(sorted(unknown))}")
    rows = options.rows
    sizes = [rows, 3 * rows, 10 * rows]
    parts = {
        "growth": (
            "Table | Rows | Bytes a row | Beyond weights and state | The same by `stats()` | Peak over final",
            tables.growth,
            [(kind, size) for kind in tables.KINDS for size in sizes],
        ),
        "churn": (
            "Eviction | Second tenth | Last tenth | Speed, last over second",
            tables.churn,
            [("lru", rows), ("lfu", rows)],
        ),
        "admission": (
            "`min_count` | Ids that recur | With a row | Ids that come once | With a row | Memory",
            tables.admission,
            [
                *((n, 4 * rows, 5, 4 * rows) for n in (2, 3, 5)),
                (20, rows // 2, 20, rows // 2),
                (2, 0, 0, 70 * rows),
            ],
        ),
        "reload": (
            "Sent as | Bytes a row | Peak over size | Reload | Median and longest request before | Meanwhile",
            replicas.reload,
            [(precision, 10 * rows) for precision in ("int8", "float16", "float32")],
        ),
        "snapshot": (
            "Rows | Median step before | Pause | Median step meanwhile | Longest | For | More memory",
            snapshots.full_snapshot,
            [(20 * rows,)] * 3,
        ),
        "quality": (
            "Trained in | Served in | AUC | In float32 | Most lost by a seed",
            quality.auc_lost,
            [
                (options.movielens, *each)
                for each in [("float16",) * 2, ("bfloat16",) * 2, ("float32", "int8"), ("float16", "int8")]
            ],
        ),
    }
    for name in options.parts or PARTS:
        _print_table(*parts[name])


if __name__ == "__main__":
    main()
