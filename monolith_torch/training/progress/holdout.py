"""The rows that a run has held out. They are stored in its folder, so a later run can train on them."""

import hashlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.cores import map_ahead
from monolith_torch.data.blocks import Blocks, Window, digest
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import row_groups
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.features.columns.revisions import REVISIONS
from monolith_torch.io import StoragePath, final_name
from monolith_torch.io.failures import retrying_until
from monolith_torch.training.run_state import RunState

logger = logging.getLogger(__name__)

FOLDER = "held_out"
_NUMBER = "row of the run"
_SUFFIX = ".rows.parquet"


class Holdout:
    """The stored holdout files, which a note in the run's progress lists.

    At most one is `held`: the current holdout, for certain split `settings`. The others are owed, meaning
    that they have yet to be trained on.
    """

    def __init__(self, state: RunState, run_dir: StoragePath | None) -> None:
        self._state, self._folder = state, None if run_dir is None else run_dir / FOLDER
        self._note = state.progress.notes.get("holdout", {"files": [], "held": None, "settings": None})
        self._writer, self._is_closed = ThreadPoolExecutor(1, "holdout"), threading.Event()

    def held(self, settings: list[Any]) -> Dataset | None:
        return self._open(self._note["held"]) if settings == self._note["settings"] else None

    def as_stored(self, last: Dataset) -> Dataset:
        """`last`, the final rows of the holdout, read from its file if that is faster than encoding them."""
        if not (storing := self._state.progress.storing) or not (self._folder and self._folder.is_local):
            return last
        if self._state.past:  # histories need the rows that these were loaded with
            return last
        storing.result()
        stored = self._open(self._note["held"])
        return stored._cut(len(stored) - len(last))[1] if stored else last

    def hold(self, rows: Dataset | None, settings: list[Any] | None = None) -> None:
        """Make these rows, or none, the holdout. They are stored before any snapshot refers to them."""
        note, coverage = self._note, self._state.progress.coverage
        if self._folder is None or not (rows or note["held"]):
            return
        owed = [name for name in note["files"] if self._lacks_training(self._open(name), 1)]
        name = None
        if rows:
            numbers = hashlib.sha256()
            for each in coverage.numbers(rows):
                numbers.update(each.ids.data)
            name = digest(rows.fingerprint, rows.features.to_json(), numbers.digest()) + _SUFFIX
            path = self._folder / name
            if (workers := self._state.workers).size > 1:  # all must learn of a failure at the same step
                workers.on_leader(lambda: self._write(rows, path))
            else:
                self._state.progress.storing = self._writer.submit(self._write, rows, path)
        files = list(dict.fromkeys(filter(None, [*owed, name])))
        self._note = self._state.progress.notes["holdout"] = {
            "files": files,
            "held": name,
            "settings": settings,
        }

    def train_on_owed(self, fit: Callable[[Dataset], bool], epochs: int, but: Dataset | None = None) -> bool:
        """Call `fit` on earlier holdouts, except for the rows in `but`. False if `fit` was stopped."""
        coverage = self._state.progress.coverage
        bounds = np.ravel([] if but is None else coverage.spans_of(but))
        for name in [name for name in self._note["files"] if name != self._note["held"]]:
            if (rows := self._open(name)) is None:
                continue
            rows = rows._where(
                coverage.mask(rows, lambda each: np.searchsorted(bounds, each, "right") % 2 == 0)
            )
            if self._lacks_training(rows, epochs):
                if not fit(rows):
                    return False
                # The program did not ask for these passes, so any that it does ask for count them.
                coverage.ask(rows, -epochs)
        return True

    def tidy(self) -> None:
        """Remove the files that the note no longer lists. Call it once the run is saved."""
        if (folder := self._folder) and self._state.workers.is_leader:
            with suppress(OSError):  # the next run tries again
                for name in folder.entries():
                    if final_name(name).endswith(_SUFFIX) and name not in self._note["files"]:
                        (folder / name).remove()

    def close(self) -> None:
        """Cancel any unfinished write. No snapshot refers to its file."""
        self._is_closed.set()
        self._writer.shutdown()

    def _lacks_training(self, rows: Dataset | None, epochs: int) -> bool:
        coverage = self._state.progress.coverage
        return rows is not None and bool(
            coverage.mask(rows, lambda each: coverage.times(each) < epochs).any()
        )

    def _write(self, rows: Dataset, path: StoragePath) -> None:
        def numbered(window: Window) -> pa.Table:
            [numbers] = self._state.progress.coverage.numbers(rows, [window.rows])
            # One file has one schema, though only some rows may have revisions.
            encoded = rows.encode(window)
            revisions = (
                encoded[REVISIONS]
                if REVISIONS in encoded.column_names
                else pa.nulls(len(encoded), pa.large_binary())
            )
            encoded = encoded.select([name for name in encoded.column_names if name != REVISIONS])
            return encoded.append_column(REVISIONS, revisions).append_column(_NUMBER, pa.array(numbers.ids))

        parts = map_ahead(numbered, rows.windows())
        first = next(parts)
        # Dictionaries leave little to compress.
        options = {"compression": "none", "write_statistics": False}
        with (
            retrying_until(self._is_closed),
            path.create() as file,
            pq.ParquetWriter(file, first.schema, **options) as writer,
        ):
            writer.write_table(first)
            for part in parts:
                if self._is_closed.is_set():
                    raise CancelledError
                writer.write_table(part)

    def _open(self, name: str | None) -> Dataset | None:
        if self._folder is None or name is None:
            return None
        if not (path := self._folder / name).exists():
            logger.warning("%s is gone. Its rows are trained on only if their files are named again.", path)
            return None
        groups, schema, _ = row_groups(File.at(path), ColumnSelection([_NUMBER]))
        blocks, state = Blocks(groups, name), self._state
        numbers = np.concatenate([group.read([_NUMBER])[_NUMBER].to_numpy() for group in groups])
        state.progress.coverage.number(blocks, numbers)
        span, columns = range(len(blocks)), tuple(schema.names[:-1])
        return _Encoded("the held-out rows", state.data_kind, state.features, blocks, span, columns=columns)


@dataclass(frozen=True, eq=False, repr=False)
class _Encoded(Dataset):
    """Rows that are already encoded, so that the run's folder holds none of the raw data."""

    columns: tuple[str, ...] = ()
    is_encoded = True

    def _encode(self, window: Window, raw: pa.Table) -> pa.Table:
        return raw

    def _raw(self, window: Window) -> pa.Table:
        return self.blocks.read(window, self.columns)
