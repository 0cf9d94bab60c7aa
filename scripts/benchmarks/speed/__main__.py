"""Run the project and its peers in turn, and write the tables and the chart of docs/performance.md."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from scripts.benchmarks.speed import report
from scripts.benchmarks.speed.timing import call_by_name

# For each table of the page: its benchmarks, and the module that has each.
WHOLE_RUNS = {"whole_run": "vowpal_wabbit", "deepfm": "deepfm", "online": "online"}
COMMANDS = {"join_files": "joining", "requests": "serve", "command_start": "start"}
EMBEDDING_TABLES = {
    "step": "steps",
    "by_feature": "steps",
    "wide_rows": "steps",
    "bags": "steps",
    "small_batch": "steps",
    "managed_collisions": "steps",
    "find_and_insert": "maps",
    "first_step": "start",
}
SCALING = {
    "half_precision": "steps",
    "threads": "steps",
    "shared_table": "steps",
    "many_tables": "steps",
    "many_rows": "steps",
    "growth": "steps",
}
DEFAULT_THREADS = {"default_threads": "default_threads"}
TABLES = [WHOLE_RUNS, COMMANDS, EMBEDDING_TABLES, SCALING, DEFAULT_THREADS]
CHARTED = [*WHOLE_RUNS, *EMBEDDING_TABLES]
BENCHMARKS = {name: module for table in TABLES for name, module in table.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--scale", type=float, default=1, help="shrink the tables, and leave the docs alone")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark named {', '.join(sorted(unknown))}")
    for name in arguments.names or BENCHMARKS:
        # A process for each, so that none inherits the memory or the threads of another.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            benchmark = f"{__package__}.{BENCHMARKS[name]}:{name}"
            results = pool.submit(call_by_name, benchmark, arguments.scale).result()
        print(report.table(results), flush=True)
        if arguments.scale == 1:
            report.write({name: results}, TABLES, CHARTED)


if __name__ == "__main__":
    main()
