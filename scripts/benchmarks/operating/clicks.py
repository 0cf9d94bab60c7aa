"""From a click to a changed prediction, on Apache Kafka, with `emit=early` and a window of an hour."""

import tempfile
from pathlib import Path

from scripts.benchmarks.serving import freshness


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for work, ours, *_ in freshness(Path(folder), is_early=True):
            print(f"{work}: {ours}")
