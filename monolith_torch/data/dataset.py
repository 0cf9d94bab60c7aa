"""A finite sequence of examples, and the ways to split and reorder it."""

import dataclasses
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from monolith_torch.cores import map_heavy_ahead
from monolith_torch.data.batches import Batches
from monolith_torch.data.blocks import Blocks, Window, digest
from monolith_torch.data.chunking import check_batch_size, full_chunks, unread_splits
from monolith_torch.data.lineage import (
    ORIGINS,
    SOURCE_ROW,
    lineage_of,
    read_origins,
    selected,
    spooled,
    thinned,
)
from monolith_torch.data.preparation.quantiles import checkable, is_unfitted
from monolith_torch.data.preparation.side_tables import report_keys, with_side_tables
from monolith_torch.data.sampling import check_rate, sample_mask, scramble
from monolith_torch.data.sorting import sort
from monolith_torch.data.source import BatchSize, Chunk, Position, Share
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Ragged
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.revisions import are_revised, are_sampled, requests_of
from monolith_torch.features.columns.times import read_times
from monolith_torch.features.columns.values import NEGATIVE_RATE, read_numbers
from monolith_torch.features.pipeline import NO_GROUP

if TYPE_CHECKING:
    import pandas as pd

_QUANTILE_SAMPLE = 1_000_000
_EVERYTHING = Share()
_TIME = "\0time"


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A finite sequence of rows, and the features to read from them. `len(data)` is the number of rows.

    Get one from a reader such as `mt.data.files`, and not from the constructor. It is immutable: its methods
    return new data sets. Files are read a few blocks at a time, so they need not fit in memory. Slicing
    copies nothing, while reordering or sampling writes the rows to a temporary file. Any method that reads
    rows raises `InputError` for a bad value, with its file, row and column.

    Args:
        name: The name of the data in messages and plots.
        kind: The reader that loaded it: `files`, `movielens`, `criteo` or `synthetic`.
        features: The features and labels to read from each row.
        blocks: The underlying rows, in an internal form.
        span: The rows of `blocks` that belong to this data set.
        is_shuffled: Whether the rows have been shuffled.
        gives_source_rows: Whether `read` adds each example's index among the rows that were first loaded.
    """

    name: str
    kind: str
    features: Features
    blocks: Blocks
    span: range
    is_shuffled: bool = False
    gives_source_rows: bool = False
    is_encoded: ClassVar[bool] = False  # whether its blocks hold encoded examples instead of raw values

    @classmethod
    def of(cls, name: str, kind: str, features: Features, blocks: Blocks) -> "Dataset":
        return cls(name, kind, features, blocks, range(len(blocks)))

    def __len__(self) -> int:
        return len(self.span)

    def __repr__(self) -> str:
        names = ", ".join(self.features.id_names + self.features.number_names)
        return f"<Dataset {self.name}: {len(self):,} rows of {names} -> {', '.join(self.features.labels)}>"

    @property
    def title(self) -> str:
        """The name without its folders, for a plot."""
        return posixpath.basename(self.name.rstrip("/"))

    @property
    def rows(self) -> int:
        """The number of rows, which equals `len(data)`."""
        return len(self)

    @property
    def fingerprint(self) -> str:
        return digest(self.blocks.fingerprint, self.span.start, self.span.stop)

    def read(
        self, batch_size: BatchSize, position: Position | None = None, share: Share = _EVERYTHING
    ) -> Iterator[Chunk]:
        """Read the encoded examples in batches, as Arrow tables. This is what a trainer calls.

        Args:
            batch_size: The number of examples in a chunk, or a function that computes it from the number of
                examples read so far.
            position: Where to resume: the `position` dicts of the chunks already consumed, merged in order.
                By default, reading starts at the first row.
            share: The part that this worker reads, as its `index` among `count` workers. By default, all.

        Returns:
            An iterator of chunks. Each has `examples`, as `Features.encode` returns them, and the `position`
                that it reaches. Only the last chunk can be smaller than `batch_size`.

        Raises:
            InputError: If `batch_size` is below 1.
        """
        check_batch_size(batch_size)
        encode = self._with_source_rows if self.gives_source_rows else self.encode
        splits = unread_splits(self.windows(), len(self), dict(position or {}), share, encode)
        return full_chunks(splits, batch_size)

    def batches(self, batch_size: int = 1024) -> Batches:
        """Return the examples as tensors, for a training loop of your own.

        Args:
            batch_size: The number of examples in each batch. The last batch may be smaller.

        Returns:
            An iterable of `Batch` objects, in the order of the rows. Like a `DataLoader`, it has a length
                and can be iterated once for each epoch.

        Raises:
            InputError: If `batch_size` is below 1.
        """
        return Batches(self, batch_size)

    def to_frame(self) -> "pd.DataFrame":
        """Load all the rows into a pandas DataFrame.

        Returns:
            The columns in use. Feature columns are as they were read, and labels are as they are trained on.
                A column from which a label is derived stays as it was read, even if it has the label's name.
        """
        parts, labels = [], self.features.label_specs
        sources = {label.column for label in labels if label.column != label.name or label.is_derived}
        for _, raw, encoded in self._checked():
            for label in labels:
                if label.name not in sources:
                    raw = raw.select([name for name in raw.column_names if name != label.name])
                    raw = raw.append_column(label.name, label.decode(encoded[label.name].to_numpy()))
            parts.append(raw)
        if not parts:
            names = [*self.features.labelled_columns, *self.features.labels]
            parts.append(pa.table(dict.fromkeys(names, pa.nulls(0))))
        whole = pa.concat_tables(parts, promote_options="permissive")
        # A column of ids with gaps must not become floats.
        return whole.to_pandas(integer_object_nulls=True)

    def head(self, rows: int = 5) -> "Dataset":
        """Return the first rows.

        Args:
            rows: The maximum number of rows to keep.

        Returns:
            A data set of those rows. Call `to_frame` on it to see them.

        Raises:
            InputError: If `rows` is below 1.
        """
        if rows < 1:
            raise InputError(f"the head of a data set has at least 1 row, not {rows}")
        return self._cut(rows)[0]

    def acknowledge(self, position: Position) -> None:
        """Do nothing. Only a stream needs to know that a position has been checkpointed."""

    def raw(self) -> Iterator[pa.Table]:
        """Read the rows without encoding them.

        Returns:
            An iterator of Arrow tables of at most 65,536 rows, with the columns in use.
        """
        return map(self._raw, self.windows())

    def windows(self) -> Iterator[Window]:
        return self.blocks.windows(self.span)

    def encode(self, window: Window) -> pa.Table:
        return self._encode(window, self._raw(window))

    def source(self) -> "Dataset":
        """Return all the rows that were loaded together with these, in their original order."""
        source = lineage_of(self.blocks).source
        return dataclasses.replace(self, blocks=source, span=range(len(source)), is_shuffled=False)

    def with_source_rows(self) -> "Dataset":
        """Return a copy whose examples have their index in `source()` as the column `SOURCE_ROW`."""
        return dataclasses.replace(self, gives_source_rows=True)

    def narrowed(self) -> "Dataset":
        """Return a copy with only the features that histories and statistics record."""
        return dataclasses.replace(self, features=self.features.past.recorded)

    def split_by_time(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """Split the rows into an earlier and a later part.

        Rows with equal times, and data with no timestamp, keep their current order.

        Args:
            fraction: The fraction of the rows that goes to the earlier part.

        Returns:
            The earlier and the later part, both in time order.

        Raises:
            InputError: If `fraction` is not between 0 and 1, or either part would be empty.
        """
        size = self._first_size(fraction)
        return self.in_time_order()._cut(size)

    def split_randomly(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Split the rows into two random parts.

        Args:
            fraction: The fraction of the rows that goes to the first part.
            seed: The random seed.

        Returns:
            The two parts, both in random order.

        Raises:
            InputError: If `fraction` is not between 0 and 1, or either part would be empty.
        """
        size = self._first_size(fraction)
        return self.shuffled(seed)._cut(size)

    def split_last(self, key: str) -> tuple["Dataset", "Dataset"]:
        """Hold out the last row of each id, as in leave-one-out evaluation.

        Args:
            key: The name of an id feature, such as the user. Rows in which it is missing are not held out.

        Returns:
            The other rows and the held-out rows, both in time order.

        Raises:
            InputError: If `key` is not an id feature.
        """
        if not len(self):
            return self, self
        ordered = self.in_time_order()
        parts = [(ordered._keys(encoded, key), requests_of(encoded)) for *_, encoded in ordered._checked()]
        ids, requests = map(np.concatenate, zip(*parts, strict=True))
        is_last = np.zeros(len(ids), bool)
        is_last[len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]] = True
        is_last &= ids != NO_GROUP
        if len(revised := requests[is_last & (requests >= 0)]):
            is_last |= np.isin(requests, revised)
        return ordered._where(~is_last), ordered._where(is_last)

    def in_time_order(self) -> "Dataset":
        """Sort the rows by their timestamp. The sort is stable.

        Returns:
            The sorted data set, or this one if it is already sorted or has no timestamp.
        """
        if (timestamp := self.features.timestamp) is None:
            return self
        latest = -math.inf
        for window in self.windows():
            times = self._column(
                window, timestamp, partial(read_times, time_format=self.features.time_format)
            )
            if times[0] < latest or (times[1:] < times[:-1]).any():
                keyed = ((raw, encoded[timestamp].to_numpy()) for _, raw, encoded in self._traced())
                return dataclasses.replace(self._rewritten(sort(keyed), "in time order"), is_shuffled=False)
            latest = times[-1]
        return self

    def shuffled(self, seed: int = 0) -> "Dataset":
        """Shuffle the rows. The revisions of one request, from `join emit=early`, stay together.

        Args:
            seed: The random seed.

        Returns:
            The same rows in random order.
        """

        def keys(numbers: np.ndarray, encoded: pa.Table) -> np.ndarray:
            requests = requests_of(encoded).astype(np.int64)
            return scramble(np.where(requests < 0, numbers, ~requests), seed).astype(np.float64)

        keyed = ((raw, keys(numbers, encoded)) for numbers, raw, encoded in self._traced())
        return dataclasses.replace(
            self._rewritten(sort(keyed), f"shuffled with seed {seed}"), is_shuffled=True
        )

    def loosely_shuffled(self, seed: int = 0) -> "Dataset":
        """Shuffle the rows while keeping them roughly in time order.

        Each row moves later by a random distance of up to half the length of the data set. Without a
        timestamp, this is the same as `shuffled`.

        Args:
            seed: The random seed.

        Returns:
            The same rows in the new order.
        """
        if self.features.timestamp is None:
            return self.shuffled(seed)
        ordered, reach = self.in_time_order(), len(self) / 2 / 2**64
        keyed = ((raw, numbers + scramble(numbers, seed) * reach) for numbers, raw, _ in ordered._traced())
        mixed = ordered._rewritten(sort(keyed), f"loosely shuffled with seed {seed}")
        return dataclasses.replace(mixed, is_shuffled=True)

    def shuffled_by(self, key: str, seed: int = 0) -> "Dataset":
        """Shuffle the ids of the feature `key`, and keep each id's rows together and in time order."""
        timestamp = str(self.features.timestamp)
        keyed = (
            (
                raw.append_column(_TIME, encoded[timestamp]),
                scramble(self._keys(encoded, key), seed).astype(np.float64),
            )
            for _, raw, encoded in self._traced()
        )
        tables = (table.drop_columns(_TIME) for table in sort(keyed, ties=_TIME))
        return dataclasses.replace(
            self._rewritten(tables, f"shuffled by {key} with seed {seed}"), is_shuffled=True
        )

    def slices(self, count: int) -> list["Dataset"]:
        """Cut the rows into consecutive parts whose sizes differ by at most one.

        Args:
            count: The number of parts.

        Returns:
            The parts, in order.

        Raises:
            InputError: If `count` is not an integer from 1 to the number of rows.
        """
        if not isinstance(count, Integral):
            raise InputError(f"the number of slices must be an integer, not {count!r}")
        if not 1 <= count <= len(self):
            raise InputError(f"{self.name}: {len(self)} rows cannot be cut into {count} slices")
        cuts = [len(self) * part // count for part in range(count + 1)]
        return [dataclasses.replace(self, span=self.span[start:stop]) for start, stop in pairwise(cuts)]

    def sample_negatives(self, rate: float, seed: int = 0) -> "Dataset":
        """Downsample the negative examples, which are the rows in which no binary label is 1.

        Each row records the rate in its `negative_rate` column, and the loss corrects for it.

        Args:
            rate: The probability of keeping each negative example, above 0 and at most 1.
            seed: The random seed.

        Returns:
            All the positive examples and the sampled negative ones, in their current order.

        Raises:
            InputError: If `rate` is out of range, or is below 1 and the data has no binary label.
        """
        check_rate(rate)
        flags = [label.name for label in self.features.label_specs if label.is_binary]
        if rate < 1 and not flags:
            raise InputError(f"{self.name} has no binary label, and so no negatives to sample")

        def kept() -> Iterator[tuple[pa.Table, np.ndarray]]:
            for numbers, raw, encoded in self._traced():
                # `~` gives other hashes than the shuffle's, which would correlate under the same seed.
                keep = sample_mask(~numbers, rate, seed)
                rates, requests = encoded[NEGATIVE_RATE].to_numpy() * np.float32(rate), requests_of(encoded)
                keep = np.where(requests < 0, keep, are_sampled(requests, rates) | are_revised(encoded))
                for label in flags:
                    keep |= encoded[label].to_numpy() == 1
                columns = [name for name in raw.column_names if name != NEGATIVE_RATE]
                yield raw.select(columns).append_column(NEGATIVE_RATE, pa.array(rates)), keep

        return self if rate == 1 else self._rewritten(thinned(kept()), f"sampled at {rate} with seed {seed}")

    def with_features(self, features: Features) -> "Dataset":
        """Read the same rows with other features.

        Call it before reordering or sampling, because those keep only the columns in use.

        Args:
            features: The new features. Their side tables are loaded now.

        Returns:
            The same rows with these features.

        Raises:
            InputError: If a column is absent, a side table cannot be read, or the first rows are invalid.
        """
        changed = dataclasses.replace(self, features=with_side_tables(features))
        next(changed._first_window()._checked(), None)
        report_keys(
            changed.features, self.blocks, self.span, self.features.id_names + self.features.number_names
        )
        return changed

    def fitted(self) -> "Dataset":
        """Fit the boundaries of any `QuantileBuckets` features on a sample of up to about a million rows.

        Call it on the training rows only, and pass the result's features to `with_features` for the others.

        Returns:
            The same rows with fitted features, or this data set if there is nothing to fit.

        Raises:
            InputError: If a column to fit has no values.
        """
        unfitted = [spec for spec in self.features.ids if is_unfitted(spec)]
        if not unfitted:
            return self
        rate = min(1, _QUANTILE_SAMPLE / max(1, len(self)))
        samples: dict[str, list[np.ndarray]] = {spec.column: [np.empty(0)] for spec in unfitted}
        for window in self.windows():
            keep = sample_mask(self._indices(window), rate)
            for column, sample in samples.items():
                sample.append(self._column(window, column, read_numbers, list(samples))[keep])

        def fit(spec: Any) -> Any:
            return spec.fitted(np.concatenate(samples[spec.column])) if is_unfitted(spec) else spec

        return dataclasses.replace(self, features=self.features.replacing(fit))

    def _raw(self, window: Window) -> pa.Table:
        return self.blocks.read(window, self.features.readable_columns())

    def _encode(self, window: Window, raw: pa.Table) -> pa.Table:
        with window.naming():
            return self.features.encode(raw)

    def _with_source_rows(self, window: Window) -> pa.Table:
        origins = read_origins(lineage_of(self.blocks), [window.rows])
        return self.encode(window).append_column(SOURCE_ROW, pa.array(origins.ids[origins.offsets[:-1]]))

    def _keys(self, encoded: pa.Table, name: str) -> np.ndarray:
        if name not in self.features.id_names:
            raise InputError(f"{name!r} is not one of the id features, {', '.join(self.features.id_names)}")
        return Ragged.from_arrow(encoded[name]).firsts(NO_GROUP)

    def _indices(self, window: Window) -> np.ndarray:
        return np.arange(len(window)) + (window.row - self.span.start)

    def _column(
        self,
        window: Window,
        name: str,
        read: Callable[[RawColumns, str], np.ndarray],
        among: Sequence[str] = (),
    ) -> np.ndarray:
        columns = RawColumns(self.blocks.read(window, among or [name]))
        with window.naming():
            values = read(columns, name)
            columns.raise_first()
        return values

    def _checked(self) -> Iterator[tuple[np.ndarray, pa.Table, pa.Table]]:
        """Yield row indices, raw rows and their encoding. Checking before a reorder lets errors name rows."""
        trial = dataclasses.replace(self, features=checkable(self.features))

        def check(window: Window) -> tuple[np.ndarray, pa.Table, pa.Table]:
            raw = self._raw(window)
            return self._indices(window), raw, trial._encode(window, raw)

        return map_heavy_ahead(check, self.windows(), lambda window: window.is_light)

    def _traced(self) -> Iterator[tuple[np.ndarray, pa.Table, pa.Table]]:
        """As `_checked`, with the rows' origins (see `lineage`) as one more raw column."""
        lineage = lineage_of(self.blocks)
        for numbers, raw, encoded in self._checked():
            if len(numbers):
                origins = read_origins(lineage, [self.span[numbers[0] : numbers[-1] + 1]]).to_arrow()
                yield numbers, raw.append_column(ORIGINS, origins.take(numbers - numbers[0])), encoded

    def _rewritten(self, tables: Iterable[pa.Table], how: str) -> "Dataset":
        source = lineage_of(self.blocks).source
        blocks = spooled(tables, f"{self.name} {how}", digest(self.fingerprint, how), source)
        return dataclasses.replace(self, blocks=blocks, span=range(len(blocks)))

    def _where(self, keep: np.ndarray) -> "Dataset":
        """The rows that the mask keeps, which may be none."""
        first, count = int(keep.argmax()) if len(keep) else 0, np.count_nonzero(keep)
        if keep[first : first + count].all():
            return dataclasses.replace(self, span=self.span[first : first + count])
        fingerprint = digest(self.fingerprint, np.packbits(keep).tobytes())
        blocks = selected(self.blocks, self.span, keep, fingerprint)
        return dataclasses.replace(self, blocks=blocks, span=range(count))

    def _first_window(self) -> "Dataset":
        return self._cut(len(next(self.windows(), ())))[0]

    def _first_size(self, fraction: float) -> int:
        if not 0 < fraction < 1:
            raise InputError(f"the fraction of a split must be between 0 and 1, not {fraction}")
        size = fraction_of(len(self), fraction)
        if not 0 < size < len(self):
            raise InputError(f"{self.name}: {len(self)} rows are too few to split at {fraction:.3g}")
        return size

    def _cut(self, size: int) -> tuple["Dataset", "Dataset"]:
        return dataclasses.replace(self, span=self.span[:size]), dataclasses.replace(
            self, span=self.span[size:]
        )


def fraction_of(rows: int, fraction: float) -> int:
    # Rounded first so that 0.29 of 100 rows is 29.
    return math.floor(round(rows * fraction, 6))
