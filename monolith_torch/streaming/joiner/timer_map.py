"""A map of entries ordered by time: the recent ones in memory, the rest in RocksDB."""

import heapq
import itertools
import marshal
import os
import shutil
import struct
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from monolith_torch.errors import InputError
from monolith_torch.extras import needs_extra
from monolith_torch.io import Location

with needs_extra("kafka"):
    import rocksdict

# A list of plain values, of which the first is a time that is not negative.
Entry = list[Any]

_FOLDER_PREFIX = "monolith-join-"
_PYTHON_BYTES_AN_ENTRY = 400
_LOAD_AT_ONCE = 2000
# Big-endian, so that bytes sort as the times do.
_TIME = struct.Struct(">d")


def state_folder(state_dir: Location | None) -> Path:
    """Where a joiner keeps what does not fit its memory."""
    folder = Path(state_dir or tempfile.gettempdir()).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"state_dir={folder} cannot be written: {error.strerror}") from error
    return folder


class SpillStore:
    """One RocksDB for all of a joiner's partitions. It is a cache, which no later process reads."""

    def __init__(self, parent: Location | None) -> None:
        _remove_abandoned(parent := state_folder(parent))
        self._folder = tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=parent)
        table = rocksdict.BlockBasedOptions()
        table.set_bloom_filter(10, False)
        table.set_block_cache(rocksdict.Cache(32 << 20))
        options = rocksdict.Options(raw_mode=True)
        options.set_block_based_table_factory(table)
        options.set_write_buffer_size(32 << 20)
        options.set_compression_type(rocksdict.DBCompressionType.lz4())
        self.db: Any = rocksdict.Rdict(self._folder, options)
        self._unlogged = rocksdict.WriteOptions()
        self._unlogged.disable_wal = True  # type: ignore[assignment, method-assign]
        self.db.set_write_options(self._unlogged)
        self._numbers = itertools.count()

    def new_prefix(self) -> bytes:
        return next(self._numbers).to_bytes(4)

    def write(self, batch: rocksdict.WriteBatch) -> None:
        self.db.write(batch, self._unlogged)

    def close(self) -> None:
        self.db.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """Remove what killed joiners left. RocksDB refuses where a live one holds the lock."""
    for folder in parent.glob(f"{_FOLDER_PREFIX}*"):
        # rocksdict has no narrower class of error.
        with suppress(Exception):
            if folder.lstat().st_uid == os.getuid() and (folder / "CURRENT").exists():
                rocksdict.Rdict.destroy(str(folder))


class TimerMap:
    """A map whose entries leave in the order of (time, key).

    An entry is in memory or on disk, never both. One that `get` returns is in memory, and may be changed in
    place until the next `spill`; after a change of its time, `put` it again.
    """

    def __init__(self, store: SpillStore) -> None:
        self._entries: dict[str, Entry] = {}
        # A timer whose entry has gone, or has another time by now, is passed over.
        self._timers: list[tuple[float, str]] = []
        self._store = store
        self._prefix = store.new_prefix()
        # On disk, key -> time and (time, key) -> entry.
        self._by_key, self._by_time = self._prefix + b"k", self._prefix + b"t"
        self.on_disk = 0
        # No entry on disk comes before this.
        self._disk_floor = (float("inf"), "")

    def __len__(self) -> int:
        return len(self._entries) + self.on_disk

    def get(self, key: str) -> Entry | None:
        entry = self._entries.get(key)
        if entry is None and self.on_disk:
            db, name = self._store.db, key.encode()
            if (time := db.get(self._by_key + name)) is not None:
                entry = marshal.loads(db[self._by_time + time + name])
                del db[self._by_key + name], db[self._by_time + time + name]
                self.on_disk -= 1
                self.put(key, entry)
        return entry

    def put(self, key: str, entry: Entry) -> None:
        """Store an entry. The key must not be on disk: it was just passed to `get`, or just removed."""
        self._entries[key] = entry
        heapq.heappush(self._timers, (entry[0], key))

    def pop(self, key: str) -> Entry | None:
        return self.get(key) and self._entries.pop(key)

    def pop_first(self, before: float) -> tuple[str, Entry] | None:
        timers = self._timers
        while True:
            if (
                self.on_disk
                and self._disk_floor[0] < before
                and (not timers or self._disk_floor <= timers[0])
            ):
                self._load()
            elif not timers or timers[0][0] >= before:
                return None
            else:
                time, key = heapq.heappop(timers)
                if (entry := self._entries.get(key)) is not None and entry[0] == time:
                    return key, self._entries.pop(key)

    def spill(self, most_bytes: float) -> None:
        """Where memory holds more than about `most_bytes`, move the older half of that to disk."""
        sample = [
            len(marshal.dumps(entry)) for entry in itertools.islice(reversed(self._entries.values()), 8)
        ]
        room = most_bytes / (_PYTHON_BYTES_AN_ENTRY + sum(sample) / max(1, len(sample)))
        if len(self._timers) <= room:
            return
        entries, batch = iter(self._entries.items()), rocksdict.WriteBatch(raw_mode=True)
        for key, entry in itertools.islice(entries, max(0, len(self._entries) - int(room / 2))):
            time, name = _TIME.pack(entry[0]), key.encode()
            batch.put(self._by_key + name, time)
            batch.put(self._by_time + time + name, marshal.dumps(entry))
            self._disk_floor = min(self._disk_floor, (entry[0], key))
            self.on_disk += 1
        self._store.write(batch)
        self._entries = dict(entries)
        self._timers = sorted((entry[0], key) for key, entry in self._entries.items())

    def clear(self) -> None:
        self._entries, self._timers = {}, []
        if self.on_disk:
            self._store.db.delete_range(self._prefix, self._prefix + b"z")
            self.on_disk = 0

    def _load(self) -> None:
        """Bring the first entries on disk into memory."""
        time, key = self._disk_floor
        start, batch = len(self._by_time), rocksdict.WriteBatch(raw_mode=True)
        stored = self._store.db.items(from_key=self._by_time + _TIME.pack(time) + key.encode())
        for place, value in itertools.islice(stored, min(self.on_disk, _LOAD_AT_ONCE)):
            name, entry = place[start + _TIME.size :], marshal.loads(value)
            batch.delete(place)
            batch.delete(self._by_key + name)
            self.put(key := name.decode(), entry)
            self.on_disk -= 1
        self._store.write(batch)
        # The very next key, so that what was just loaded does not look as if it were still to come.
        self._disk_floor = (entry[0], key + "\0")
