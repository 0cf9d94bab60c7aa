"""The folder that a dump job writes to.

A commit writes its files under new names and then a manifest, which lists them with the offsets that they
reach. Only the manifest counts: a job that starts removes any file that none lists, and reads on from there.
"""

import posixpath
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.data.formats.file import File
from monolith_torch.data.formats.parquet import read_schema
from monolith_torch.data.kafka_dump import DATA_FILE, MANIFESTS, Manifests
from monolith_torch.data.source import Position
from monolith_torch.errors import InputError, TakenOverError
from monolith_torch.io import Location, is_draft

TIME_UNITS = {"hour": "h", "date": "D", "month": "M", "year": "Y"}


class DumpFolder:
    """Opening the folder fences any earlier job. `fields` are the columns of its newest file."""

    def __init__(self, url: Location, topic: str, partition_by: str) -> None:
        self.position: Position = {}
        self.fields: list[str] = []
        self._topic = topic
        self._partition_by = partition_by
        self._manifests = Manifests(url)
        self._root = root = self._manifests.root
        self._number = self._manifests.latest()
        if self._number:
            latest = self._manifests.read(self._number)
            if latest["topic"] != topic:
                raise InputError(f"{root} is a dump of the topic {latest['topic']}, not of {topic}")
            self.position = latest["position"]
        elif root.is_file() or (root.exists() and not all(map(_is_draft, self._stored()))):
            raise InputError(f"{root} holds files but is not a dump: name a new folder")
        self._take_over()

    def commit(self, table: pa.Table, times: np.ndarray, position: Position) -> int:
        """Add the records up to `position`, whose unix seconds are `times`. Returns the number of files."""
        names = self._write_files(table, times)
        self._add_manifest(position, names)
        return len(names)

    def _take_over(self) -> None:
        """Claim the next number, so that an earlier job can commit no more, and remove what it left."""
        self._add_manifest(self.position, [])
        listed = dict.fromkeys(self._manifests.files(self._number))
        if listed and (newest := self._root / next(reversed(listed))).exists():
            # So that a rare field has its column in later files too.
            self.fields = read_schema(File.at(newest)).names
        for name in self._stored():
            found = DATA_FILE.fullmatch(name)
            if _is_draft(name) or (found and int(found["number"]) <= self._number and name not in listed):
                (self._root / name).remove()

    def _stored(self) -> list[str]:
        """All files, by their names within the folder."""
        manifests = [f"{MANIFESTS}/{name}" for name in self._manifests.folder.entries()]
        return [name for name in self._root.walk() if name != f"{MANIFESTS}/"] + manifests

    def _add_manifest(self, position: Position, names: Sequence[str]) -> None:
        try:
            self._manifests.commit(self._number + 1, self._topic, position, names)
        except TakenOverError:
            for name in names:
                (self._root / name).remove()
            raise
        self._number, self.position = self._number + 1, position

    def _write_files(self, table: pa.Table, times: np.ndarray) -> list[str]:
        order = np.argsort(times, kind="stable")
        periods = times[order].astype("datetime64[s]").astype(f"datetime64[{TIME_UNITS[self._partition_by]}]")
        periods, starts = np.unique(periods, return_index=True)
        file = f"part-{self._number + 1:010}-{uuid.uuid4().hex[:8]}.parquet"
        names = [f"{self._partition_by}={period}/{file}" for period in periods]
        # Closing a file on HDFS is mostly waiting.
        with ThreadPoolExecutor(16) as pool:
            list(
                pool.map(self._write_file, names, (table.take(rows) for rows in np.split(order, starts[1:])))
            )
        return names

    def _write_file(self, name: str, table: pa.Table) -> None:
        with (self._root / name).create() as file:
            pq.write_table(table, file, compression="zstd")


def _is_draft(name: str) -> bool:
    return is_draft(posixpath.basename(name))
