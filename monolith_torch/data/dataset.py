"""A finite sequence of examples, and the ways to cut and reorder it."""

import dataclasses
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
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
from monolith_torch.data.sampling import check_rate, keep_negatives, scramble
from monolith_torch.data.sorting import sort
from monolith_torch.data.source import BatchSize, Chunk, Position, Share
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Ragged
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.revisions import are_lucky, are_revised, requests_of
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
    """Examples and the features to read from them. Every method leaves the data set as it is.

    Nothing is held in memory beyond a few blocks. A cut costs nothing; a new order is written to a
    temporary file.
    """

    name: str
    kind: str
    features: Features
    blocks: Blocks
    span: range
    is_shuffled: bool = False
    gives_source_rows: bool = False
    is_encoded: ClassVar[bool] = False  # whether its blocks hold examples, and no raw values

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
        """For a plot: the name without its folders."""
        return posixpath.basename(self.name.rstrip("/"))

    @property
    def rows(self) -> int:
        return len(self)

    @property
    def fingerprint(self) -> str:
        return digest(self.blocks.fingerprint, self.span.start, self.span.stop)

    def read(
        self, batch_size: BatchSize, position: Position | None = None, share: Share = _EVERYTHING
    ) -> Iterator[Chunk]:
        """The encoded examples of `share` that lie past `position`. Only the last chunk can be short."""
        check_batch_size(batch_size)
        encode = self._with_source_rows if self.gives_source_rows else self.encode
        splits = unread_splits(self.windows(), len(self), dict(position or {}), share, encode)
        return full_chunks(splits, batch_size)

    def batches(self, batch_size: int = 1024) -> Batches:
        """The examples as tensors, for a loop of your own. Each loop over them starts from the first."""
        return Batches(self, batch_size)

    def to_frame(self) -> "pd.DataFrame":
        """All rows in memory: the features' columns as they were read, and the labels as they are trained on.

        A column that a label is derived from stays as it was read, also if it has that label's name.
        """
        parts, labels = [], self.features.label_specs
        sources = {label.column for label in labels if label.column != label.name or label.is_derived}
        for _, raw, encoded in self._checked():
            for label in labels:
                if label.name not in sources:
                    raw = raw.select([name for name in raw.column_names if name != label.name])
                    raw = raw.append_column(label.name, label.decode(encoded[label.name].to_numpy()))
            parts.append(raw)
        whole = pa.concat_tables(parts, promote_options="permissive")
        # A column of ids with gaps must not become floats.
        return whole.to_pandas(integer_object_nulls=True)

    def head(self, rows: int = 5) -> "Dataset":
        if rows < 1:
            raise InputError(f"the head of a data set has at least 1 row, not {rows}")
        return self._cut(rows)[0]

    def acknowledge(self, position: Position) -> None:
        """Files need not hear of checkpoints."""

    def raw(self) -> Iterator[pa.Table]:
        """The columns that the features, labels and timestamp read, block by block."""
        return map(self._raw, self.windows())

    def windows(self) -> Iterator[Window]:
        return self.blocks.windows(self.span)

    def encode(self, window: Window) -> pa.Table:
        return self._encode(window, self._raw(window))

    def source(self) -> "Dataset":
        """All the rows that these were loaded with."""
        source = lineage_of(self.blocks).source
        return dataclasses.replace(self, blocks=source, span=range(len(source)), is_shuffled=False)

    def with_source_rows(self) -> "Dataset":
        """Its examples have their numbers in the `source`, in the column `SOURCE_ROW`."""
        return dataclasses.replace(self, gives_source_rows=True)

    def narrowed(self) -> "Dataset":
        """With no more features than histories and statistics record."""
        return dataclasses.replace(self, features=self.features.past.recorded)

    def split_by_time(self, fraction: float) -> tuple["Dataset", "Dataset"]:
        """The earliest `fraction` of the rows and the rest, in time order. Ties keep the file's order."""
        size = self._first_size(fraction)
        return self.in_time_order()._cut(size)

    def split_randomly(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """A random `fraction` of the rows and the rest, both in random order."""
        size = self._first_size(fraction)
        return self.shuffled(seed)._cut(size)

    def split_last(self, key: str) -> tuple["Dataset", "Dataset"]:
        """All but the last row of each id of the feature `key`, and those rows, both in time order."""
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
        """The rows sorted by their timestamp, or as they are if there is none."""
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
        """The revisions of a request stay together."""

        def keys(numbers: np.ndarray, encoded: pa.Table) -> np.ndarray:
            requests = requests_of(encoded).astype(np.int64)
            return scramble(np.where(requests < 0, numbers, ~requests), seed).astype(np.float64)

        keyed = ((raw, keys(numbers, encoded)) for numbers, raw, encoded in self._traced())
        return dataclasses.replace(
            self._rewritten(sort(keyed), f"shuffled with seed {seed}"), is_shuffled=True
        )

    def loosely_shuffled(self, seed: int = 0) -> "Dataset":
        """In time order, but with each row put off by up to half of all rows. With no time, shuffled."""
        if self.features.timestamp is None:
            return self.shuffled(seed)
        ordered, reach = self.in_time_order(), len(self) / 2 / 2**64
        keyed = ((raw, numbers + scramble(numbers, seed) * reach) for numbers, raw, _ in ordered._traced())
        mixed = ordered._rewritten(sort(keyed), f"loosely shuffled with seed {seed}")
        return dataclasses.replace(mixed, is_shuffled=True)

    def shuffled_by(self, key: str, seed: int = 0) -> "Dataset":
        """The ids of the feature `key` in a random order, each with its rows together and in time order."""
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
        """`count` consecutive parts, equal to within a row."""
        if not 1 <= count <= len(self):
            raise InputError(f"{self.name}: {len(self)} rows cannot be cut into {count} slices")
        cuts = [len(self) * part // count for part in range(count + 1)]
        return [dataclasses.replace(self, span=self.span[start:stop]) for start, stop in pairwise(cuts)]

    def sample_negatives(self, rate: float, seed: int = 0) -> "Dataset":
        """Keep `rate` of the rows in which no binary label is 1, and record it for the loss to correct."""
        check_rate(rate)
        flags = [label.name for label in self.features.label_specs if label.is_binary]
        if rate < 1 and not flags:
            raise InputError(f"{self.name} has no binary label, and so no negatives to sample")

        def kept() -> Iterator[tuple[pa.Table, np.ndarray]]:
            for numbers, raw, encoded in self._traced():
                # Not the shuffle's hashes, or one seed would make the two decide alike.
                keep = keep_negatives(~numbers, rate, seed)
                rates, requests = encoded[NEGATIVE_RATE].to_numpy() * np.float32(rate), requests_of(encoded)
                keep = np.where(requests < 0, keep, are_lucky(requests, rates) | are_revised(encoded))
                for label in flags:
                    keep |= encoded[label].to_numpy() == 1
                columns = [name for name in raw.column_names if name != NEGATIVE_RATE]
                yield raw.select(columns).append_column(NEGATIVE_RATE, pa.array(rates)), keep

        return self if rate == 1 else self._rewritten(thinned(kept()), f"sampled at {rate} with seed {seed}")

    def with_features(self, features: Features) -> "Dataset":
        """The same rows under other features. Call it before reordering, which drops the unread columns."""
        changed = dataclasses.replace(self, features=with_side_tables(features))
        next(changed._first_window()._checked(), None)
        report_keys(
            changed.features, self.blocks, self.span, self.features.id_names + self.features.number_names
        )
        return changed

    def fitted(self) -> "Dataset":
        """The same rows, with the boundaries of their quantile buckets. Call it on the training rows only.

        Give the result's features to the other rows with `with_features`.
        """
        unfitted = [spec for spec in self.features.ids if is_unfitted(spec)]
        if not unfitted:
            return self
        rate = min(1, _QUANTILE_SAMPLE / max(1, len(self)))
        samples: dict[str, list[np.ndarray]] = {spec.column: [np.empty(0)] for spec in unfitted}
        for window in self.windows():
            keep = keep_negatives(self._numbers(window), rate)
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

    def _numbers(self, window: Window) -> np.ndarray:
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
        """Row numbers, raw rows and their encoding: an error can name a row only before it has moved."""
        trial = dataclasses.replace(self, features=checkable(self.features))

        def check(window: Window) -> tuple[np.ndarray, pa.Table, pa.Table]:
            raw = self._raw(window)
            return self._numbers(window), raw, trial._encode(window, raw)

        return map_heavy_ahead(check, self.windows(), lambda window: window.is_light)

    def _traced(self) -> Iterator[tuple[np.ndarray, pa.Table, pa.Table]]:
        """As `_checked`, with the rows' origins as one more raw column."""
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
            raise InputError(f"the fraction of a split is between 0 and 1, not {fraction}")
        size = share_of(len(self), fraction)
        if not 0 < size < len(self):
            raise InputError(f"{self.name}: {len(self)} rows are too few to split at {fraction:.3g}")
        return size

    def _cut(self, size: int) -> tuple["Dataset", "Dataset"]:
        return dataclasses.replace(self, span=self.span[:size]), dataclasses.replace(
            self, span=self.span[size:]
        )


def share_of(rows: int, fraction: float) -> int:
    # Rounded first so that 0.29 of 100 rows is 29.
    return math.floor(round(rows * fraction, 6))
