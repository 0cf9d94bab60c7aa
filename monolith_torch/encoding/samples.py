"""Writing examples with one-hot indices in place of their ids."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from monolith_torch.data import Dataset
from monolith_torch.data.user_data import ENCODED_FEATURES
from monolith_torch.encoding.folder import OutputFolder
from monolith_torch.encoding.index import FeatureIndex, HotCache, feature_keys
from monolith_torch.errors import InputError
from monolith_torch.features import Bag, Features, Vector
from monolith_torch.features.columns.revisions import REVISIONS
from monolith_torch.features.columns.times import SECONDS
from monolith_torch.features.encoded import positions_name, stack_numbers
from monolith_torch.features.pipeline import GROUP, WEIGHT
from monolith_torch.features.ragged import Ragged, offsets_of

FORMATS = ("parquet", "libsvm")


def part_name(number: int, format: str) -> str:
    return f"part-{number:05}.{format}"


@dataclass(frozen=True)
class SampleWriter:
    """Writes the output files. `cached` maps each feature that gets a `HotCache` to its distinct count."""

    folder: OutputFolder
    format: str
    cached: Mapping[str, int]

    def write(self, number: int, part: Dataset, index: FeatureIndex) -> dict[str, int]:
        """Write one part as one file, and return the number of cache hits of each cached feature."""
        caches = {
            name: HotCache(index, part.features.tables[name], values) for name, values in self.cached.items()
        }
        tables = _one_hot(part, index, caches)
        with self.folder.create(part_name(number, self.format)) as file:
            if self.format == "parquet":
                _write_parquet(file, tables, part.features)
            else:
                for table in tables:
                    file.write(_libsvm(table, part.features, len(index)))
        return {name: cache.hits for name, cache in caches.items()}


def _one_hot(part: Dataset, index: FeatureIndex, caches: Mapping[str, HotCache]) -> Iterator[pa.Table]:
    for examples in map(part.encode, part.windows()):
        if REVISIONS in examples.column_names:
            raise InputError(
                f"{part.name} is from `join emit=early`, and an encoded folder has no place for what its "
                "examples replace: train on it as it is, or join with emit=window"
            )
        for place, (name, table) in enumerate(part.features.tables.items()):
            ids = Ragged.from_arrow(examples[name])
            cache = caches.get(name)
            positions = cache.positions(ids.ids) if cache else index.find(feature_keys(table, ids.ids))
            kept = positions >= 0
            numbers = (
                Ragged(positions, ids.offsets)
                if kept.all()
                else Ragged.where(kept, positions).merged(ids.offsets)
            )
            examples = examples.set_column(place, name, numbers.to_arrow())
        yield examples.drop_columns(list(map(positions_name, part.features.sequences)))


def _write_parquet(file: IO[bytes], tables: Iterable[pa.Table], features: Features) -> None:
    # Whatever made them, the columns are now plain bags, numbers and vectors.
    as_written = Features(
        [Bag(spec.name, table=spec.table) for spec in features.ids],
        [spec.name if spec.size == 1 else Vector(spec.name, size=spec.size) for spec in features.numbers],
        [label.decoded() for label in features.label_specs],
        features.timestamp,
        time_format=features.time_format and SECONDS,
        weight=features.weight and WEIGHT,
        group=features.group and GROUP,
    )
    tables = (_with_classes(table, features) for table in tables)
    first = next(tables)
    schema = first.schema.with_metadata({ENCODED_FEATURES: json.dumps(as_written.to_json())})
    # Statistics and dictionaries take longer to make than the positions do, and serve no one for hashes.
    with pq.ParquetWriter(file, schema, use_dictionary=False, write_statistics=False) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _with_classes(table: pa.Table, features: Features) -> pa.Table:
    for label in features.label_specs:
        if label.classes is not None:
            classes = label.decode(table[label.name].to_numpy())
            table = table.set_column(table.column_names.index(label.name), label.name, classes)
    return table


def _libsvm(table: pa.Table, features: Features, index_size: int) -> pa.Buffer:
    """Columns count from 1: first the index's positions, then the numbers. An id that repeats is counted."""
    width, rows = index_size + features.number_width + 1, np.arange(len(table))
    bags = [Ragged.from_arrow(table[name]) for name in features.id_names]
    ones = np.concatenate([rows[:0], *(np.repeat(rows, bag.lengths) * width + bag.ids + 1 for bag in bags)])
    one_hot, counts = np.unique(ones, return_counts=True)
    numbers = stack_numbers(table, features.number_places)
    number_rows, places = np.nonzero(numbers)
    cells = [one_hot, number_rows * width + index_size + places + 1]
    values = [_text(counts), _text(numbers[number_rows, places])]
    order = np.argsort(np.concatenate(cells), kind="stable")
    row_of, columns = np.divmod(np.concatenate(cells)[order], width)
    entries = _joined(" ", _text(columns), ":", pa.concat_arrays(values).take(order))
    lists = pa.LargeListArray.from_arrays(offsets_of(np.bincount(row_of, minlength=len(table))), entries)
    if np.isnan(targets := table[features.labels[0]].to_numpy()).any():
        raise InputError(
            f"some rows lack the label {features.labels[0]!r}, which LibSVM cannot represent: use Parquet"
        )
    lines = _joined(_text(targets), pc.binary_join(lists, _NOTHING), "\n")
    return pc.binary_join(pa.LargeListArray.from_arrays([0, len(lines)], lines), _NOTHING)[0].as_buffer()


_NOTHING = pa.scalar("", pa.large_string())


def _text(numbers: np.ndarray) -> pa.Array:
    return pa.array(numbers).cast(pa.large_string())


def _joined(*parts: pa.Array | str) -> pa.Array:
    texts = [pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*texts, _NOTHING)
