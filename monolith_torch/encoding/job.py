"""`encode`: count, build the index, write the samples, and commit."""

import dataclasses
import json
import tempfile
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from monolith_torch.data import Dataset
from monolith_torch.data.formats.catalogs import ENCODED_FORMAT, ENCODED_MANIFEST
from monolith_torch.encoding.folder import output_folder
from monolith_torch.encoding.index import INDEX_FILE, MOST_CACHED_VALUES, write_index
from monolith_torch.encoding.local import LocalEngine
from monolith_torch.encoding.report import EncodingReport, FeatureCounts
from monolith_torch.encoding.samples import FORMATS, SampleWriter, part_name
from monolith_torch.encoding.spark import SparkEngine, spark_engine
from monolith_torch.errors import InputError
from monolith_torch.io import Location

_ENGINES = ("local", "spark")
_PARTS, _FEWEST_PART_ROWS, _MOST_PART_ROWS = 32, 50_000, 1_000_000


def encode(
    dataset: Dataset,
    output: Location,
    *,
    min_count: int = 1,
    engine: str = "local",
    format: str = "parquet",
    master: str | None = None,
) -> EncodingReport:
    """Give each feature value a one-hot index, and write the rows with those indices in place of their ids.

    Args:
        dataset: The rows to encode, with their features. Histories and statistics are not supported.
        output: The folder to write, local or at a URL. It must be new, empty or left by an unfinished job.
        min_count: The number of times that a value must occur to be kept in the index and the rows.
        engine: Where the job runs: `local` or `spark`. Both write the same bytes.
        format: The format of the output: `parquet` or `libsvm`. `mt.data.files` reads the Parquet output.
            LibSVM needs exactly one label, present in every row, and no example weights.
        master: The Spark master URL, by default all local cores. An active Spark session takes precedence.

    Returns:
        The counts of each feature and the size of the index.

    Raises:
        InputError: If an argument is invalid, the data is empty or has a bad value, `output` holds other
            files, or a later job has started on the same folder.
        StorageError: If the input cannot be read or the output cannot be written.
    """
    _check(dataset, min_count, engine, format)
    with output_folder(output) as folder, tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        dataset = dataset.fitted()
        parts = output_parts(dataset)
        runner = (
            LocalEngine(parts)
            if engine == "local"
            else stack.enter_context(spark_engine(parts, folder.staging, master))
        )
        # A session of Spark refuses a second file of the same name.
        index_file = Path(scratch) / f"index-{uuid.uuid4().hex}.npy"
        totals = dict(
            zip(dataset.features.id_names, _build_index(runner, index_file, min_count), strict=True)
        )
        cached = {
            name: distinct for name, (_, distinct, _) in totals.items() if 0 < distinct <= MOST_CACHED_VALUES
        }
        hits: Counter[str] = Counter()
        for part_hits in runner.write(SampleWriter(folder, format, cached), index_file):
            hits.update(part_hits)
        with index_file.open("rb") as source:
            folder.check()
            (folder.path / INDEX_FILE).upload(source)
        report = _report(len(dataset), min_count, index_file, totals, hits)
        manifest = {
            "format": ENCODED_FORMAT,
            "files": [part_name(number, format) for number in range(len(parts))],
            "features": dataset.features.to_json(),
            "report": dataclasses.asdict(report),
        }
        with folder.create(ENCODED_MANIFEST) as file:
            file.write(json.dumps(manifest, indent=1).encode())
    return report


def _build_index(runner: LocalEngine | SparkEngine, index_file: Path, min_count: int) -> list[list[int]]:
    """Write the index. Returns the occurrences, distinct values and kept values of each feature."""
    totals = []

    def ranges() -> Iterator[np.ndarray]:
        for merged in runner.count(min_count):
            totals.append(merged.totals)
            yield merged.keys

    write_index(index_file, ranges())
    return np.sum(totals, axis=0).tolist()


def _check(dataset: Dataset, min_count: int, engine: str, format: str) -> None:
    for spec in dataset.features.past.specs:
        raise InputError(
            f"{spec.name!r} cannot be used with `encode`: a model keeps it, so add it when you train"
        )
    for setting, value, choices in (("engine", engine, _ENGINES), ("format", format, FORMATS)):
        if value not in choices:
            raise InputError(f"{setting} is {' or '.join(choices)}, not {value!r}")
    if min_count < 1:
        raise InputError(f"min_count is at least 1, not {min_count}")
    if format == "libsvm" and len(dataset.features.labels) != 1:
        raise InputError(f"a LibSVM file has one label, and the data has {list(dataset.features.labels)}")
    if format == "libsvm" and dataset.features.weight:
        raise InputError(
            f"a LibSVM file has no place for the weight {dataset.features.weight!r}: use Parquet"
        )
    if len(dataset) == 0:
        raise InputError(f"{dataset.name} has no rows to encode")


def output_parts(dataset: Dataset) -> list[Dataset]:
    """The rows of each output file. They end where blocks do, and do not depend on the engine."""
    size = min(max(len(dataset) // _PARTS, _FEWEST_PART_ROWS), _MOST_PART_ROWS)
    parts, start = [], dataset.span.start
    for window in dataset.windows():
        stop = window.row + len(window)
        if stop - start >= size or stop == dataset.span.stop:
            parts.append(dataclasses.replace(dataset, span=range(start, stop)))
            start = stop
    return parts


def _report(
    rows: int, min_count: int, index_file: Path, totals: dict[str, list[int]], hits: Counter[str]
) -> EncodingReport:
    features = {
        name: FeatureCounts(occurrences, distinct, kept, hits[name] / occurrences if name in hits else None)
        for name, (occurrences, distinct, kept) in totals.items()
    }
    values = sum(counts.distinct for counts in features.values())
    size = len(np.load(index_file, mmap_mode="r"))
    return EncodingReport(
        rows, min_count, size, index_file.stat().st_size, values * (values - 1) / 2**65, features
    )
