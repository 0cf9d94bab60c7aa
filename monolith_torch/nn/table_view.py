"""Reading and editing one table outside of training."""

import warnings
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from monolith_torch.errors import InputError
from monolith_torch.features.columns.tabulation import to_ids
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.nn.lookup.fused_tables import InitRows
from monolith_torch.nn.rows import Rows
from monolith_torch.table.config import TableConfig
from monolith_torch.table.ids import as_ids
from monolith_torch.table.store import Pulled, TableIds

_TIME_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


class TableAccess:
    """The methods that a one-table module shares with a table of a collection."""

    rows: Rows
    _name: str

    def init_rows(self, ids: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    @property
    def config(self) -> TableConfig:
        return self.rows.configs[self._name]

    def __len__(self) -> int:
        return int(self.stats()["rows"])

    def __bool__(self) -> bool:
        return True

    def __contains__(self, id_: Any) -> bool:
        return bool(self._pull(_as_ids(id_).reshape(1)).found[0])

    def ids(self) -> torch.Tensor:
        """Returns the ids that have a row.

        Returns:
            A sorted int64 tensor of shape `[rows]`. A string appears as its 64-bit hash. Use
                `.view(torch.uint64)` to read the ids as unsigned.
        """
        return torch.from_numpy(np.sort(self.rows.store.ids(self._key)))

    def stats(self) -> dict[str, float]:
        """Returns the table's size and counters.

        Returns:
            The number of `rows`, the `bytes` of memory in use, the hash index's `load` factor, and running
                totals of the ids `admitted`, `refused` (once for each id and step), `expired` and `evicted`.
        """
        return self.rows.store.stats([self._key])[self._key]

    def read(self, ids: Any, segment: str | None = None) -> torch.Tensor:
        """Returns a copy of some ids' embeddings, outside of autograd.

        Args:
            ids: Integers in a tensor, an array or a list, or strings as they appear in the data.
            segment: The segment to read. The default is whole embeddings.

        Returns:
            A float32 CPU tensor of shape `[..., dim]`, with zeros for an id that has no row.

        Raises:
            InputError: An id is invalid, or the table has no such segment.
        """
        ids = _as_ids(ids)
        rows = self._pull(ids.reshape(-1)).rows[:, self._columns(segment)]
        return torch.from_numpy(rows.copy()).view(*ids.shape, rows.shape[1])

    def assign(self, ids: Any, vectors: Any, segment: str | None = None) -> None:
        """Sets some ids' embeddings, and creates the rows that do not exist.

        `min_count` and `admit_probability` do not apply, but `max_rows` does.

        Args:
            ids: Integers in a tensor, an array or a list, or strings as they appear in the data.
            vectors: The values, of shape `[..., dim]`.
            segment: The segment to set. The others keep their values or, in a new row, get their initial
                ones. The default is whole embeddings.

        Raises:
            InputError: An id is invalid, the table has no such segment, or `vectors` has the wrong shape, is
                not finite or exceeds the range of the table's precision.
        """
        ids, columns = _as_ids(ids), self._columns(segment)
        vectors = torch.as_tensor(vectors, dtype=torch.float32, device="cpu").numpy(force=True)
        if vectors.shape != (*ids.shape, dim := columns.stop - columns.start):
            names = " and ".join(repr(each.name) for each in self.config.segments)
            advice = (
                f": a row is {names}, so name a `segment`" if self.config.segments[1:] and not segment else ""
            )
            raise InputError(
                f"expected vectors of shape {[*ids.shape, dim]}, not {list(vectors.shape)}{advice}"
            )
        if not np.isfinite(vectors).all():
            raise InputError("the vectors to assign hold a NaN or an infinity")
        ids, rows = ids.reshape(-1), vectors.reshape(-1, dim)
        if dim < self.config.dim:
            rows = self._whole_rows(ids)
            rows[:, columns] = vectors.reshape(-1, dim)
        self.rows.store.assign(self._key, ids, rows, self.rows.binding.clock)

    def remove(self, ids: Any) -> int:
        """Removes some ids' rows, with their optimizer state and counts.

        Args:
            ids: Integers in a tensor, an array or a list, or strings as they appear in the data.

        Returns:
            The number of rows that were removed.
        """
        return self.rows.store.remove(self._key, _as_ids(ids).reshape(-1))

    def expire(self) -> int:
        """Removes the rows that have not been trained for longer than `expire_after`.

        It warns, and removes nothing, if `mt.set_clock` has not been called.

        Returns:
            The number of rows that were removed.
        """
        return expire(self.rows, [self.config.name])

    @property
    def _key(self) -> str:
        return self.rows.keys[self._name]

    def _pull(self, ids: np.ndarray) -> Pulled:
        return self.rows.store.pull([TableIds.of(self._key, ids)], False)[0]

    def _whole_rows(self, ids: np.ndarray) -> np.ndarray:
        pulled = self._pull(ids)
        rows, new = pulled.rows.copy(), ~pulled.found
        if new.any():
            rows[new] = torch.as_tensor(self.init_rows(torch.from_numpy(ids[new]))).numpy(force=True)
        return rows

    def _columns(self, segment: str | None) -> slice:
        start = 0
        for each in self.config.segments:
            if each.name == segment:
                return slice(start, start + each.dim)
            start += each.dim
        if segment is not None:
            names = ", ".join(each.name for each in self.config.segments)
            raise InputError(f"table {self._name!r} has no segment {segment!r}; it has {names}")
        return slice(0, start)


class TableView(TableAccess):
    """One table of a `DynamicEmbeddingCollection`, as `collection[name]` returns it.

    `len(table)` is the number of rows, and `id in table` says whether an id has one. In a table with
    `hashing`, these and all methods work on bucket numbers, and not on the original ids.
    """

    def __init__(self, rows: Rows, name: str, init_rows: InitRows) -> None:
        self.rows, self._name, self._init_rows = rows, rows.configs[name].name, init_rows

    def init_rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._init_rows(self._name, ids)

    def __repr__(self) -> str:
        return f"Table({self.config.name!r}, {describe(self.config, self.stats())})"


def _as_ids(ids: Any) -> np.ndarray:
    if isinstance(ids, torch.Tensor) or (values := np.asarray(ids)).dtype.kind not in "OSTU":
        return as_ids(ids)
    found = to_ids(np.asarray(ids, object).reshape(-1))
    if len(found.ids) < values.size:
        raise InputError(f"id number {found.lengths.argmin() + 1} is missing or empty")
    return as_ids(found.ids).reshape(values.shape)


def expire(rows: Rows, names: list[str]) -> int:
    keys = [rows.keys[name] for name in names if rows.configs[name].expire_after is not None]
    if keys and rows.binding.clock == NO_CLOCK:
        warnings.warn("nothing expires until mt.set_clock(model, unix_seconds) is called", stacklevel=3)
    return rows.store.expire(keys, rows.binding.clock) if keys else 0


def describe(config: TableConfig, stats: dict[str, float]) -> str:
    """Describes a table's size, and the settings that differ from the defaults."""
    plain = TableConfig(config.name, config.dim)
    shown = (
        "precision",
        "mode",
        "padding_idx",
        "min_count",
        "admit_probability",
        "expire_after",
        "max_rows",
        "eviction",
        "hashing",
    )
    values = {
        name: repr(getattr(config, name)) for name in shown if getattr(config, name) != getattr(plain, name)
    }
    if isinstance(seconds := config.expire_after, float):
        unit = next((unit for unit, length in _TIME_UNITS.items() if seconds % length == 0), "s")
        values["expire_after"] = f"'{seconds / _TIME_UNITS[unit]:.15g}{unit}'"
    dims = "+".join(str(segment.dim) for segment in config.segments)
    size = tqdm.format_sizeof(stats["bytes"], "B")
    return ", ".join([f"dim={dims}", f"rows={stats['rows']:,}", size, *map("=".join, values.items())])


def without_rows_line(printed: str) -> str:
    """A module as PyTorch prints it, less the child that only holds its tables."""
    head, *lines, tail = printed.replace("\n  (rows): Rows()", "", 1).splitlines()
    return f"{head}{lines[0].strip()}{tail}" if len(lines) == 1 else "\n".join([head, *lines, tail])
