"""The engine for Spark. Tasks read their own rows as Arrow and write their own files: only tallies move."""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from monolith_torch.data import Dataset
from monolith_torch.data.blocks import Block, Blocks
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.outputs import whole_file
from monolith_torch.data.formats.parquet import row_groups
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.encoding import counting
from monolith_torch.encoding.counting import Merged, Tally
from monolith_torch.encoding.index import FeatureIndex
from monolith_torch.encoding.samples import SampleWriter
from monolith_torch.errors import InputError, StorageError, TransientError
from monolith_torch.extras import needs_extra
from monolith_torch.io import StoragePath

ON_LOOPBACK = {
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.host": "127.0.0.1",
    "spark.ui.enabled": "false",
}


@contextmanager
def spark_session(master: str | None) -> Iterator[Any]:
    """The active session, or else one that ends with the block: spark-submit's, `master`'s or a local one."""
    with needs_extra("spark"):
        from pyspark.errors import PySparkRuntimeError
        from pyspark.sql import SparkSession

    if active := SparkSession.getActiveSession():
        yield active
        return
    builder = SparkSession.builder.appName("monolith-torch encode")
    if master or "PYSPARK_GATEWAY_PORT" not in os.environ:
        builder = builder.master(master := master or "local[*]")
        if master.startswith("local"):
            os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
            builder = builder.config(map=dict(ON_LOOPBACK))
        if re.fullmatch(r"local(\[.*\])?", master):
            # Loopback is open to the host's other users. Spark makes the secret itself.
            builder = builder.config("spark.authenticate", "true")
    try:
        session = builder.getOrCreate()
    except PySparkRuntimeError as error:
        raise InputError(f"Spark did not start, and it needs Java 17 or later: {error}") from error
    with session:
        yield session


@contextmanager
def spark_engine(
    parts: Sequence[Dataset], staging: StoragePath, master: str | None
) -> Iterator["SparkEngine"]:
    with spark_session(master) as session:
        try:
            portable = [_portable(part, f"{staging.url}/{number}") for number, part in enumerate(parts)]
            yield SparkEngine(session.sparkContext, portable)
        except Exception as error:
            # A task's error reaches the driver as the text of a Java exception.
            for kind in (InputError, StorageError, TransientError):
                if found := re.search(
                    rf"^{kind.__module__}\.{kind.__name__}: (.*)", str(error), re.MULTILINE
                ):
                    raise kind(found[1]) from None
            raise
        finally:
            staging.remove_tree()


def _portable(part: Dataset, staging: str) -> Dataset:
    """A part that knows only its own blocks. Any that only the driver can read are staged as Parquet."""
    windows = list(part.windows())
    if all(window.block.portable for window in windows):
        own = Blocks(dict.fromkeys(window.block for window in windows), part.fingerprint)
        return dataclasses.replace(
            part, blocks=own, span=range(windows[0].start, windows[0].start + len(part))
        )
    blocks: list[Block] = []
    for number, (window, raw) in enumerate(zip(windows, part.raw(), strict=True)):
        url = f"{staging}-{number}.parquet"
        with whole_file(url) as file:
            pq.write_table(raw, file, row_group_size=len(raw))
        (group,), _, _ = row_groups(list_files(url)[0], ColumnSelection(()))
        blocks.append(dataclasses.replace(group, origin=window.block.origin, row_numbers=window.row_numbers))
    return dataclasses.replace(part, blocks=Blocks(blocks, part.fingerprint), span=range(len(part)))


class SparkEngine:
    def __init__(self, context: Any, parts: Sequence[Dataset]) -> None:
        self._context, self._parts = context, parts
        # Each task has a fixed cost of a Python worker's start, so tasks take several parts.
        self._tasks = min(len(parts), 2 * context.defaultParallelism)

    def count(self, min_count: int) -> Iterator[Merged]:
        """Yield the merged ranges of keys, in increasing order. The driver holds one or two at a time."""
        features = len(self._parts[0].features.ids)
        ranges = 1 + sum(map(len, self._parts)) * features // (4 * counting.KEYS_A_MERGE)
        pieces = self._context.parallelize(self._parts, self._tasks).mapPartitions(
            functools.partial(_tallies_by_range, ranges)
        )
        merged = pieces.partitionBy(ranges, int).values()
        merged = merged.mapPartitions(lambda tallies: [counting.merge(tallies, features, min_count)])
        return merged.toLocalIterator(prefetchPartitions=True)

    def write(self, writer: SampleWriter, index_file: Path) -> list[dict[str, int]]:
        # Spark copies an added file once to each executor, whose workers all map the same pages.
        self._context.addFile(str(index_file))
        name = index_file.name
        parts = self._context.parallelize(list(enumerate(self._parts)), self._tasks)
        return parts.map(lambda task: writer.write(task[0], task[1], _shipped_index(name))).collect()


def _tallies_by_range(ranges: int, parts: Iterable[Dataset]) -> Iterator[tuple[int, Tally]]:
    for tally in counting.tallies(parts):
        for number, (start, stop) in enumerate(pairwise(tally.cuts(ranges))):
            if stop > start:
                yield number, Tally(tally.feature, tally.keys[start:stop], tally.counts[start:stop])


@functools.lru_cache(maxsize=1)
def _shipped_index(name: str) -> FeatureIndex:
    from pyspark import SparkFiles

    return FeatureIndex.open(SparkFiles.get(name))
