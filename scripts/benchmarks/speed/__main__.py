"""Run the project and its peers in turn, and write the tables and the chart of docs/performance.md."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from scripts.benchmarks.speed import report
from scripts.benchmarks.speed.timing import call_by_name

# Each comparison, and the module that has it, for each table of the page.
WHOLE_RUNS = {
    "whole_run": "vowpal_wabbit",
    "deepfm": "deepfm",
    "default_threads": "default_threads",
    "online": "online",
    "join_files": "joining",
    "requests": "serve",
    "command_start": "start",
}
TABLES = {
    "find_and_insert": "maps",
    "step": "steps",
    "by_feature": "steps",
    "half_precision": "steps",
    "managed_collisions": "steps",
    "wide_rows": "steps",
    "bags": "steps",
    "threads": "steps",
    "shared_table": "steps",
    "small_batch": "steps",
    "many_tables": "steps",
    "many_rows": "steps",
    "growth": "steps",
    "first_step": "start",
}
COMPARISONS = WHOLE_RUNS | TABLES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(COMPARISONS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="shrink the tables, and leave the docs alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(COMPARISONS):
        parser.error(f"there is no comparison named {', '.join(sorted(unknown))}")
    for name in arguments.names or COMPARISONS:
        # A process for each, so that none inherits the memory or the threads of another.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            comparison = f"{__package__}.{COMPARISONS[name]}:{name}"
            results = pool.submit(call_by_name, comparison, arguments.scale).result()
        print(report.table_rows(results), end="", flush=True)
        if arguments.scale == 1:
            report.write({name: results}, [list(WHOLE_RUNS), list(TABLES)])


if __name__ == "__main__":
    main()
