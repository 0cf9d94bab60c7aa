"""The feature index and `encode`, against NumPy, pandas and a join in Spark.

python -m scripts.benchmarks.encoding [--features 100000000] [--no-spark] [--criteo train.txt]
"""

import argparse
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from monolith_torch import data
from monolith_torch.data.sampling import scramble
from monolith_torch.encoding import FeatureIndex, encode
from monolith_torch.encoding.folder import output_folder
from monolith_torch.encoding.index import INDEX_FILE, MOST_CACHED_VALUES, HotCache, feature_keys
from monolith_torch.encoding.job import output_parts
from monolith_torch.encoding.samples import SampleWriter
from monolith_torch.encoding.spark import ON_LOOPBACK, spark_engine
from monolith_torch.io import StoragePath

COLUMNS = ["a", "b", "c", "d"]
LOOKUPS = 2_000_000

Row = tuple[str, str, str, str]


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def ids(rows: np.ndarray, column: str) -> np.ndarray:
    return scramble(rows, COLUMNS.index(column))


def write_samples(path: Path, features: int) -> Path:
    """Rows of four 64-bit ids that never repeat: the worst case for counting."""
    rows = features // len(COLUMNS)
    schema = pa.schema({name: pa.int64() for name in [*COLUMNS, "y"]})
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        for start in range(0, rows, 125_000):
            numbers = np.arange(start, min(start + 125_000, rows))
            writer.write_table(pa.table({name: ids(numbers, name) for name in COLUMNS} | {"y": numbers % 2}))
    return path


def dataset(samples: Path) -> data.Dataset:
    return data.files(samples, ids=COLUMNS, labels=["y"])


def _encode_and_measure(warm_up: Path, samples: Path, output: Path) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as scratch:
        encode(dataset(warm_up), scratch)
    seconds = best_seconds(lambda: encode(dataset(samples), output), repeats=1)
    return seconds, 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def encode_alone(warm_up: Path, samples: Path, output: Path) -> tuple[float, int]:
    """The seconds and the peak resident bytes of the whole job, in a process of its own."""
    shutil.rmtree(output, ignore_errors=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_encode_and_measure, warm_up, samples, output).result()


def building(folder: Path, features: int) -> Iterator[Row]:
    sizes = {"tiny": 100_000, "small": features // 10, "large": features}
    tiny, small, large = (write_samples(folder / f"{name}.parquet", size) for name, size in sizes.items())
    rounds = [[encode_alone(tiny, path, folder / path.stem) for path in (small, large)] for _ in range(2)]
    small_seconds, seconds = (min(runs[size][0] for runs in rounds) for size in (0, 1))
    peak = max(runs[1][1] for runs in rounds)
    index = FeatureIndex.open(folder / "large")
    yield f"Peak memory of `encode`, {len(index):,} features", f"{peak / 1e9:.2f} GB", "", ""
    yield "Bytes a feature, with the directory", f"{index.nbytes / len(index):.3f}", "", ""
    peer = f"a tenth of the rows: {small_seconds:.1f} s"
    yield (
        f"`encode` of {features // len(COLUMNS):,} rows",
        f"{seconds:.1f} s",
        peer,
        f"{seconds / small_seconds:.1f}",
    )


def compare(what: str, count: int, ours: Callable[[], Any], name: str, peer: Callable[[], Any]) -> Row:
    assert np.array_equal(ours(), peer())
    our_seconds, peer_seconds = best_seconds(ours), best_seconds(peer)
    our_rate, peer_rate = (f"{count / seconds / 1e6:.3g}M/s" for seconds in (our_seconds, peer_seconds))
    return what, our_rate, f"{name}: {peer_rate}", f"{peer_seconds / our_seconds:.1f}"


def lookups(index: FeatureIndex) -> Iterator[Row]:
    random = np.random.default_rng(0)
    keys = np.array(index.keys)
    asked, hashed = keys[random.integers(len(keys), size=LOOKUPS)], pd.Index(keys)
    peers = {"`numpy.searchsorted`": keys.searchsorted, "pandas `get_indexer`": hashed.get_indexer}
    for name, peer in peers.items():
        yield compare(
            f"Lookups in {len(keys):,}", LOOKUPS, lambda: index.find(asked), name, partial(peer, asked)
        )
    for values in (16, 1024, MOST_CACHED_VALUES, 8 * MOST_CACHED_VALUES):
        yield cached_lookups(index, values, ids(random.integers(values, size=250_000), "a"))


def cached_lookups(index: FeatureIndex, values: int, asked: np.ndarray) -> Row:
    """From an empty cache, as each output file starts."""
    cache = HotCache(index, "a", values)
    cache.positions(asked)
    what = f"Cached lookups, {values:,} values, {cache.hits / len(asked):.0%} hits"
    return compare(
        what,
        len(asked),
        lambda: HotCache(index, "a", values).positions(asked),
        "No cache",
        lambda: index.find(feature_keys("a", asked)),
    )


def write_index_table(samples: Path, index: FeatureIndex, path: Path) -> str:
    """The index as Spark would hold it. Its values are integers, which join faster than strings."""
    table = pq.read_table(samples)
    parts = [
        pa.table({"feature": np.full(len(table), number, np.int32), "id": table[name]}).append_column(
            "position", pa.array(index.positions(name, table[name].to_numpy()))
        )
        for number, name in enumerate(COLUMNS)
    ]
    pq.write_table(pa.concat_tables(parts), path, row_group_size=125_000)
    return str(path)


def join_each_column(samples: Any, index: Any) -> Any:
    for number, name in enumerate(COLUMNS):
        own = index.where(index.feature == number).selectExpr(f"id AS {name}", "position")
        samples = samples.join(own, name, "left").drop(name).withColumnRenamed("position", name)
    return samples


def join_exploded(samples: Any, index: Any) -> Any:
    from pyspark.sql.functions import expr

    numbered = samples.selectExpr("monotonically_increasing_id() AS row", "*")
    cells = numbered.selectExpr("row", "y", f"posexplode(array({', '.join(COLUMNS)})) AS (feature, id)")
    columns = [
        expr(f"max(if(feature = {number}, position, null))").alias(n) for number, n in enumerate(COLUMNS)
    ]
    return cells.join(index, ["feature", "id"], "left").groupBy("row", "y").agg(*columns).drop("row")


def on_spark(folder: Path) -> Iterator[Row]:
    """Both sides start from samples and a finished index on disk, and end with Parquet on disk."""
    from pyspark.sql import SparkSession

    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    samples, index = folder / "small.parquet", FeatureIndex.open(folder / "small")
    table = write_index_table(samples, index, folder / "index.parquet")
    cores = os.cpu_count() or 1
    settings = {"spark.driver.memory": "6g", "spark.sql.shuffle.partitions": str(4 * cores)}
    with (
        SparkSession.builder.master(f"local[{cores}]")
        .config(map=ON_LOOPBACK | settings)
        .getOrCreate() as spark
    ):

        def map_side() -> None:
            # Under a new name each time, so that every run pays for shipping it.
            fresh = folder / f"index-{time.monotonic_ns()}.npy"
            os.link(folder / "small" / INDEX_FILE, fresh)
            StoragePath(folder / "ours").remove_tree()
            with (
                output_folder(folder / "ours") as output,
                spark_engine(output_parts(dataset(samples)), output.staging, None) as engine,
            ):
                engine.write(SampleWriter(output, "parquet", {}), fresh)

        def joined(join: Callable[[Any, Any], Any]) -> None:
            result = join(spark.read.parquet(str(samples)), spark.read.parquet(table))
            result.write.mode("overwrite").parquet(str(folder / "joined"))

        ours = best_seconds(map_side)
        total = pc.sum(pc.list_flatten(pq.read_table(folder / "ours", columns=["d"])["d"]))
        for name, join in (
            ("a join for each column", join_each_column),
            ("explode, join, group", join_exploded),
        ):
            peer = best_seconds(partial(joined, join), repeats=2)
            assert pc.sum(pq.read_table(folder / "joined", columns=["d"])["d"]) == total
            yield (
                f"Spark, index of {len(index):,}",
                f"{ours:.1f} s",
                f"{name}: {peer:.1f} s",
                f"{peer / ours:.1f}",
            )


def reading(path: Path) -> Row:
    def ours() -> int:
        return sum(len(chunk.examples) for chunk in data.criteo(path).read(4096))

    def parse_only() -> int:
        return len(pd.read_csv(path, sep="\t", header=None, dtype=dict.fromkeys(range(14, 40), str)))

    return compare("Criteo rows read and encoded", ours(), ours, "pandas, parsing only", parse_only)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", type=int, default=100_000_000, help="lookups and Spark use a tenth")
    parser.add_argument("--no-spark", action="store_true")
    parser.add_argument("--criteo", type=Path, help="a file in the form of train.txt that fits in memory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        rows = [*building(folder, options.features), *lookups(FeatureIndex.open(folder / "small"))]
        rows += [reading(options.criteo)] if options.criteo else []
        rows += [] if options.no_spark else on_spark(folder)
    for row in [("Work", "Measured", "Peer", "Ratio"), ("---",) * 4, *rows]:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()
