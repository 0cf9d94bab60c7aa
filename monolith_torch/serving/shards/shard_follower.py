"""Keeping a model server at the newest version that all of its serving shards hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from monolith_torch.checkpoint.versions.rows import check_tables
from monolith_torch.errors import InputError
from monolith_torch.ps.calls import Caller
from monolith_torch.ps.client import ShardedStore
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.serving.replica.version import PARTS, Key, Version
from monolith_torch.table.change import Shard
from monolith_torch.table.config import TableConfig


class ShardFollower:
    """Loads the dense weights from the first shard, so the server needs no access to the run's folder."""

    def __init__(self, caller: Caller, replica: Replica) -> None:
        self._caller, self._replica = caller, replica

    def refresh(self) -> None:
        caller, held = self._caller, self._replica.version
        in_use = held.key if held else None
        asks = [(Shard(index, caller.servers), in_use) for index in range(caller.servers)]
        first, *others = offers = caller.call_each("versions", asks)
        common = set(first).intersection(*others)
        if not common:
            newest = ", ".join(f"version {keys[-1][1]}" if keys else "no model" for keys in offers)
            raise ConnectionError(f"the shards have no version in common: they have {newest}")
        if (key := max(common, key=first.index)) != in_use:
            reply = caller.call(0, "describe", key, in_use)
            parts = {
                part: reply["parts"][part].tobytes() if part in reply["parts"] else getattr(held, part)
                for part in PARTS
            }
            store = _ShardedRows(cast(Caller, _PinnedCaller(caller, key)), reply["dims"])
            self._replica.replace(Version(**reply["fields"], **parts), store)


class _ShardedRows(ShardedStore):
    def __init__(self, caller: Caller, dims: Mapping[str, int]) -> None:
        super().__init__(caller)
        self._dims = dims

    def create(self, configs: Mapping[str, TableConfig]) -> None:
        check_tables(self._dims, configs)


@dataclass(frozen=True)
class _PinnedCaller:
    """Requests rows at one version. Every failure becomes a `ConnectionError`, never a client's error."""

    caller: Caller
    key: Key

    @property
    def servers(self) -> int:
        return self.caller.servers

    def call(self, server: int, method: str, *arguments: Any) -> Any:
        """A store asks a single server only when there is no other."""
        return self.call_each(method, [arguments])[server]

    def call_each(self, method: str, arguments: Sequence[Sequence[Any]]) -> list[Any]:
        pinned = [(Shard(index, self.servers), self.key, *own) for index, own in enumerate(arguments)]
        try:
            return self.caller.call_each(method, pinned)
        except (InputError, OSError) as error:
            raise ConnectionError(f"a serving shard cannot answer: {error}") from None
