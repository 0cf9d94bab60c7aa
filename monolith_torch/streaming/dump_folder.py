"""The folder that a dump job writes to.

A commit writes its files under new names and then a manifest, which lists them with the offsets that they
reach. Only the manifest counts: a job that starts removes any file that none lists, and reads on from there.
"""

import posixpath
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.data.kafka_dump import DATA_FILE, Manifests, TakenOverError
from monolith_torch.data.listing import first_line
from monolith_torch.data.source import Position
from monolith_torch.errors import InputError
from monolith_torch.files import Location

TIME_UNITS = {"hour": "h", "date": "D", "month": "M", "year": "Y"}


class DumpFolder:
    """Opening it takes it over from any earlier job. `fields` are the columns of its newest file."""

    def __init__(self, url: Location, topic: str, partition_by: str) -> None:
        self.position: Position = {}
        self.fields: list[str] = []
        self._url = url
        self._topic = topic
        self._partition_by = partition_by
        with _explained(url):
            self._manifests = Manifests(url)
            self._fs, self._root = self._manifests.fs, self._manifests.root
            self._number = self._manifests.latest()
            if self._number:
                latest = self._manifests.read(self._number)
                if latest["topic"] != topic:
                    raise InputError(f"{url} is a dump of the topic {latest['topic']}, not of {topic}")
                self.position = latest["position"]
            elif self._fs.exists(self._root) and not all(map(_is_draft, self._fs.find(self._root))):
                raise InputError(f"{url} holds files but is not a dump: name a new folder")
            self._take_over()

    def commit(self, table: pa.Table, times: np.ndarray, position: Position) -> int:
        """Add the records up to `position`, whose unix seconds are `times`. Returns the number of files."""
        with _explained(self._url):
            names = self._write_files(table, times)
            self._add_manifest(position, names)
        return len(names)

    def _take_over(self) -> None:
        """Claim the next number, so that an earlier job can commit no more, and remove what it left."""
        self._fs.makedirs(f"{self._root}/_manifests", exist_ok=True)
        self._add_manifest(self.position, [])
        listed = dict.fromkeys(self._manifests.files(self._number))
        if listed:
            # So that a rare field has its column in later files too.
            with suppress(FileNotFoundError), self._fs.open(f"{self._root}/{next(reversed(listed))}") as file:
                self.fields = pq.read_schema(file).names
        for path in self._fs.find(self._root):
            name = posixpath.relpath(path, self._root)
            found = DATA_FILE.fullmatch(name)
            if _is_draft(path) or (found and int(found["number"]) <= self._number and name not in listed):
                with suppress(FileNotFoundError):
                    self._fs.rm_file(path)

    def _add_manifest(self, position: Position, names: Sequence[str]) -> None:
        try:
            self._manifests.commit(self._number + 1, self._topic, position, names)
        except TakenOverError:
            for name in names:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._root}/{name}")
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
        content = pa.BufferOutputStream()
        pq.write_table(table, content, compression="zstd")
        draft, path = self._manifests.write_draft(content.getvalue().to_pybytes()), f"{self._root}/{name}"
        self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        self._fs.mv(draft, path)
        if not self._fs.exists(path):
            # WebHDFS does not say when a rename fails.
            raise OSError(f"{name} could not be put in place")


@contextmanager
def _explained(output: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        # WebHDFS raises RuntimeError for a NameNode's refusal, such as safe mode or a full quota.
        raise InputError(f"{output} cannot be written: {first_line(error)}") from error


def _is_draft(path: str) -> bool:
    return path.endswith(".draft") and posixpath.dirname(path).endswith("/_manifests")
