"""Recognising rows by their values, whatever their file's path, name or format, so a run can resume by row.

A *stretch* is the rows of one file, or the rows that were later appended to one. Its *marks* are the hashes
of its first and last rows, so a file of any length is recognised from a few reads.
"""

import itertools
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.blocks import Block, Blocks, with_columns
from monolith_torch.data.formats.parquet import RowGroup
from monolith_torch.data.sampling import scramble
from monolith_torch.features import Buckets, Features, LogBuckets, Number, QuantileBuckets, Vector
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.times import read_times
from monolith_torch.features.columns.values import read_numbers
from monolith_torch.features.ragged import offsets_of
from monolith_torch.features.specs import IdSpec

_MARKED_ROWS = 32
# A match of fewer rows than this, or of fewer distinct rows, could be a coincidence.
_FEWEST_MATCHES, _FEWEST_DISTINCT = 16, 8
_NUMERIC = (Number, Buckets, LogBuckets, QuantileBuckets)
_READERS = 4

Marks = tuple[bytes, ...]


@dataclass(eq=False)
class Stretch:
    """A stretch that is a whole Parquet file has that file's `stamp`, and no `marks` until it is read."""

    name: str
    rows: int
    marks: Marks = ()
    stamp: str = ""


class FileRows:
    """The rows of one file. `hashed` caches the row hashes of some ranges."""

    def __init__(self, blocks: Sequence[Block], features: Features) -> None:
        self.blocks, self._features = blocks, features
        self.name, self.rows = posixpath.basename(blocks[0].origin), range(sum(map(len, blocks)))
        self.stamp = blocks[0].stamp if isinstance(blocks[0], RowGroup) else ""
        self.hashed: dict[range, bytes] = {}

    def marks(self, rows: range) -> Marks:
        reader, ends = Blocks(self.blocks, ""), (rows[:_MARKED_ROWS], rows[-_MARKED_ROWS:])
        for end in ends:
            if end not in self.hashed:
                tables = (
                    reader.read(window, self._features.labelled_columns) for window in reader.windows(end)
                )
                self.hashed[end] = b"".join(_hashes(table, self._features).tobytes() for table in tables)
        return tuple(self.hashed[end] for end in ends)

    def notice(self, block: Block, columns: Sequence[str], table: pa.Table) -> None:
        """Take marks from a block that was read for another purpose, so that it is not fetched twice."""
        count = min(_MARKED_ROWS, len(self.rows))
        if len(table) >= count and set(columns) >= set(self._features.labelled_columns):
            if block is self.blocks[0]:
                self.hashed[self.rows[:count]] = _hashes(table[:count], self._features).tobytes()
            if block is self.blocks[-1]:
                self.hashed[self.rows[-count:]] = _hashes(table[-count:], self._features).tobytes()


def files_of(source: Blocks, features: Features) -> list[FileRows]:
    """Group the blocks by file. A new file starts where the origin changes or the row numbers restart."""
    files: list[list[Block]] = []
    for block in source.blocks:
        last = files[-1][-1] if files else None
        if last is None or last.origin != block.origin or last.row_numbers[-1] >= block.row_numbers[0]:
            files.append([])
        files[-1].append(block)
    return [FileRows(blocks, features) for blocks in files]


def recognise(files: Iterable[FileRows], known: Sequence[Stretch]) -> list[tuple[int | None, Stretch]]:
    """Cut all the files into stretches, each with its index in `known`, or None if it is new.

    A file consists of any known stretches that it starts with, followed by at most one new stretch.
    """
    by_stamp = {each.stamp: each for each in known if each.stamp}
    by_first_row = defaultdict(list)
    for each in sorted((each for each in known if each.marks), key=lambda each: -each.rows):
        by_first_row[each.marks[0][:4]].append(each)

    def cut(file: FileRows) -> list[Stretch]:
        if file.stamp and (file.stamp in by_stamp or not known):
            return [by_stamp.get(file.stamp, Stretch(file.name, len(file.rows), stamp=file.stamp))]
        found, rest = [], file.rows
        while rest:
            alike = (each for each in by_first_row.get(file.marks(rest)[0][:4], ()) if each.rows <= len(rest))
            rows = next(
                (each.rows for each in alike if file.marks(rest[: each.rows]) == each.marks), len(rest)
            )
            found.append(
                Stretch(file.name, rows, file.marks(rest[:rows]), file.stamp * (rows == len(file.rows)))
            )
            rest = rest[rows:]
        return found

    # Opening a remote file is mostly waiting.
    with ThreadPoolExecutor(_READERS) as pool:
        stretches = list(itertools.chain(*pool.map(cut, files)))
    # Rows that the data has twice are two stretches.
    places = defaultdict(list)
    for place, each in enumerate(known):
        places[each.rows, each.marks or each.stamp].append(place)
    return [
        (left.pop(0) if (left := places[each.rows, each.marks or each.stamp]) else None, each)
        for each in stretches
    ]


def find_repeat(
    source: Blocks, spans: Iterable[range], features: Features, known: Iterable[Stretch]
) -> tuple[str, Stretch] | None:
    """Find the first or last rows of a known stretch within `spans`. Return their file and the stretch.

    Rows can be equal by chance if the columns have few values. So the marked rows must occur consecutively,
    or most of them must occur exactly once, which by chance has a probability of at most 37% for each. For
    rows with a timestamp, in a file of the same name, a quarter of them is enough.
    """
    ends = [(each, np.frombuffer(end, "<u4")) for each in known for end in each.marks]
    if not ends:
        return None
    wanted = np.concatenate([marks for _, marks in ends])
    varied = [(each, marks) for each, marks in ends if len(set(marks)) >= _FEWEST_DISTINCT]
    chains = {chain: each for each, marks in varied for chain in _chained(marks).tolist()}
    counts, files, before = Counter[int](), dict[int, str](), np.empty(0, "<u4")
    for window in itertools.chain(*map(source.windows, spans)):
        hashes = _hashes(source.read(window, features.labelled_columns), features)
        before = np.concatenate([before[-_MARKED_ROWS:], hashes])
        if len(met := _among(_chained(before), np.array(list(chains), np.int64))):
            return window.block.origin, chains[int(met[0])]
        counts.update(met := _among(hashes, wanted).tolist())
        files |= dict.fromkeys(met, window.block.origin)
    for each, marks in ends:
        single = [mark for mark in set(marks.tolist()) if counts[mark] == 1]
        is_rewritten = features.timestamp and single and posixpath.basename(files[single[0]]) == each.name
        if len(single) >= (len(marks) / 4 if is_rewritten else max(_FEWEST_MATCHES, 0.8 * len(marks))):
            return files[single[0]], each
    return None


def _among(values: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return values[pc.is_in(pa.array(values), pa.array(wanted)).to_numpy(zero_copy_only=False)]


def _chained(hashes: np.ndarray) -> np.ndarray:
    """A hash of every `_MARKED_ROWS` consecutive rows."""
    chained, width = hashes.astype(np.int64), 1
    while width < _MARKED_ROWS:
        chained, width = scramble(chained[:-width], width) + chained[width:], 2 * width
    return chained


def _hashes(raw: pa.Table, features: Features) -> np.ndarray:
    """Hash each row's values as read. Encoded ones would vary with side tables, quantiles and logarithms."""
    columns = RawColumns(with_columns(raw, features.labelled_columns), features.id_rules)
    hashes = np.zeros(len(raw), np.int64)
    numbers = [label.encode(columns) for label in features.label_specs]
    numbers += [read_times(columns, features.timestamp, features.time_format)] if features.timestamp else []
    for spec in features.column_specs:
        if isinstance(spec, IdSpec) and not isinstance(spec, _NUMERIC):
            ids = spec.encode(columns)
            hashes = scramble(hashes + np.diff(offsets_of(scramble(ids.ids, 0))[ids.offsets]), 1)
        elif isinstance(spec, Vector):
            numbers += list(spec.encode(columns).T)
        else:
            numbers.append(read_numbers(columns, spec.column).astype(np.float32))
    for values in numbers:
        hashes = scramble(hashes + np.nan_to_num(values.astype(np.float64)).view(np.int64), 1)
    return hashes.astype("<u4")
