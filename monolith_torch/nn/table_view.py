"""Reading and editing one table outside of training."""

import warnings
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from monolith_torch.errors import InputError
from monolith_torch.kernels.layout import NO_CLOCK
from monolith_torch.nn.rows import Rows
from monolith_torch.table.config import TableConfig
from monolith_torch.table.ids import as_ids
from monolith_torch.table.store import TableIds

_TIME_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}


class TableAccess:
    """The methods that a one-table module shares with a table of a collection."""

    rows: Rows
    _name: str

    @property
    def config(self) -> TableConfig:
        return self.rows.configs[self._name]

    def __len__(self) -> int:
        return int(self.stats()["rows"])

    def __bool__(self) -> bool:
        return True

    def __contains__(self, id_: Any) -> bool:
        batch = TableIds((self._key,), np.array([0, 1]), as_ids(id_).reshape(1))
        return bool(self.rows.store.pull([batch], False)[0].found[0])

    def ids(self) -> torch.Tensor:
        """The ids that have a row, as sorted int64. `.view(torch.uint64)` reads them as unsigned."""
        return torch.from_numpy(np.sort(self.rows.store.ids(self._key)))

    def stats(self) -> dict[str, float]:
        """`rows`, `bytes`, the index's `load`, and ids `admitted`, `refused`, `expired` and `evicted`."""
        return self.rows.store.stats([self._key])[self._key]

    def assign(self, ids: Any, vectors: Any) -> None:
        """Set the rows of `ids` to `vectors`, of shape [..., dim]. No filter applies; a cap does."""
        ids, vectors = (
            as_ids(ids),
            torch.as_tensor(vectors, dtype=torch.float32, device="cpu").numpy(force=True),
        )
        if vectors.shape != (*ids.shape, self.config.dim):
            raise InputError(
                f"expected vectors of shape {[*ids.shape, self.config.dim]}, not {list(vectors.shape)}"
            )
        if not np.isfinite(vectors).all():
            raise InputError("the vectors to assign hold a NaN or an infinity")
        flat = vectors.reshape(-1, self.config.dim)
        self.rows.store.assign(self._key, ids.reshape(-1), flat, self.rows.binding.clock)

    def remove(self, ids: Any) -> int:
        """Remove rows, and return how many there were."""
        return self.rows.store.remove(self._key, as_ids(ids).reshape(-1))

    def expire(self) -> int:
        """Remove the rows unseen for longer than `expire_after`, and return how many there were."""
        return expire(self.rows, [self.config.name])

    @property
    def _key(self) -> str:
        return self.rows.keys[self._name]


class TableView(TableAccess):
    """One table of a collection."""

    def __init__(self, rows: Rows, name: str) -> None:
        self.rows, self._name = rows, rows.configs[name].name

    def __repr__(self) -> str:
        return f"Table({self.config.name!r}, {describe(self.config, self.stats())})"


def expire(rows: Rows, names: list[str]) -> int:
    keys = [rows.keys[name] for name in names if rows.configs[name].expire_after is not None]
    if keys and rows.binding.clock == NO_CLOCK:
        warnings.warn("nothing expires until mt.set_clock(model, unix_seconds) is called", stacklevel=3)
    return rows.store.expire(keys, rows.binding.clock) if keys else 0


def describe(config: TableConfig, stats: dict[str, float]) -> str:
    """The size of a table, and those of its policies that are on."""
    plain = TableConfig(config.name, config.dim)
    shown = (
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
