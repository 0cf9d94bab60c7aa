"""The paper's recovery: only the replacement of a dead server returns to the last snapshot."""

import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.io import StoragePath
from monolith_torch.ps.messages import pack, unpack
from monolith_torch.ps.transport.interface import PeerLostError
from monolith_torch.table import codec
from monolith_torch.table.archive import RowFile
from monolith_torch.table.change import Shard
from monolith_torch.table.config import TableConfig
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.store import Push

logger = logging.getLogger(__name__)

_RESTORED = ""  # the consumer under which rows are noted that came from files


@codec.record("Staging")
@dataclass(frozen=True)
class Staging:
    """A call of `stage`, and how many pushes and row updates had come by then."""

    name: str
    full: bool
    precision: str | None
    updates: Sequence[int]


@codec.record("Chain")
@dataclass(frozen=True)
class Chain:
    """Files, each with its folder, that give the rows as they were after so many pushes and row updates."""

    files: Sequence[tuple[str, RowFile]]
    updates: Sequence[int]


class RecoverableStore(LocalStore):
    """Records its tables, uploads and count of updates in `folder`, so that a replacement can recover."""

    def __init__(self, shard: Shard, folder: Path) -> None:
        self._folder = folder
        self._stagings: dict[str, Staging] = {}
        self._chains: dict[str, Chain] = {}  # by consumer, the latest last
        self._known: set[str] = set()  # consumers that have staged in this very process
        self._noting, self._counting = threading.RLock(), threading.Lock()
        counts = folder / "updates"
        self._updates = np.memmap(counts, np.int64, "r+" if counts.exists() else "w+", shape=(2,))
        super().__init__(shard=shard)

    @classmethod
    def recover(cls, folder: Path) -> "RecoverableStore | None":
        """The successor of the store that left notes in `folder`, if any did."""
        if not (folder / "notes").exists():
            return None
        shard, configs, stagings, chains = unpack(np.fromfile(folder / "notes", np.uint8))
        chain = [Chain([], [0, 0]), *chains.values()][-1]
        store = cls(shard, folder)
        store._stagings, store._chains = stagings, {_RESTORED: chain}
        store.create(configs)
        try:
            store.load(item for home, file in chain.files for item in file.read(home))
        except (InputError, OSError) as error:
            raise PeerLostError(f"server {shard.index} cannot return to its snapshot: {error}") from error
        pushes, rows = store._updates - chain.updates
        store._updates[:] = chain.updates
        place = (
            f"returned to {chain.files[-1][1].name}" if chain.files else "had no snapshot, and starts empty"
        )
        logger.warning("Server %d %s: %d updates from %d pushes were lost.", shard.index, place, rows, pushes)
        return store

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        super().create(configs)
        if configs:
            self._note()

    def push(self, pushes: Sequence[Push]) -> None:
        with self._counting:
            super().push(pushes)
            self._updates += (1, sum(len(push.batch.ids) for push in pushes))

    def stage(self, consumer: str, name: str, full: bool, precision: str | None) -> None:
        full = full or consumer not in self._known
        with self._counting, self._noting:
            super().stage(consumer, name, full, precision)
            self._known.add(consumer)
            self._stagings[consumer] = Staging(name, full, precision, self._updates.tolist())
            self._note()

    def upload(self, consumer: str, folder: str) -> Sequence[RowFile]:
        if consumer not in self._known:  # what was staged died with the predecessor
            lost = self._stagings[consumer]
            self.stage(consumer, lost.name, True, lost.precision)
        staging = self._stagings[consumer]
        files = super().upload(consumer, folder)
        if staging.precision is None:
            with self._noting:
                earlier = self._chains.pop(consumer, Chain([], [])).files
                kept = [*([] if staging.full else earlier), *((folder, file) for file in files)]
                self._chains[consumer] = Chain(kept, staging.updates)
                self._note()
        return files

    def forget(self, consumer: str) -> None:
        super().forget(consumer)
        self._known.discard(consumer)

    def restore(self, folder: str, files: Sequence[RowFile]) -> None:
        super().restore(folder, files)
        own = [(folder, file) for file in files if file.shard.overlaps(self.shard)]
        with self._noting:
            self._chains = {_RESTORED: Chain(own, self._updates.tolist())}
            self._note()

    def _note(self) -> None:
        with self._noting:
            notes = pack((self.shard, self.configs, self._stagings, self._chains))
            StoragePath(self._folder / "notes").write_bytes(notes.tobytes())
