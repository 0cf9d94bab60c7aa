"""The entries of some keys, as `kernels/timelines` takes them."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from monolith_torch.errors import InputError
from monolith_torch.kernels import distinct
from monolith_torch.kernels.timelines import order
from monolith_torch.nn.past.scratch import empty
from monolith_torch.table.memory.blobs import Blobs
from monolith_torch.table.threads import spread

_SALT = secrets.randbits(63)


class Timelines(NamedTuple):
    """Key `k` has `entries[offsets[k] : offsets[k + 1]]`, in the order in which they became known."""

    offsets: np.ndarray
    entries: np.ndarray

    @classmethod
    def made(cls, kernel: Callable[..., None], parts: list["Timelines"], *settings: Any) -> "Timelines":
        """What a kernel makes of the timelines of the same keys."""
        offsets, width = np.empty_like(parts[0].offsets), parts[0].entries.shape[1]
        entries = empty((sum(len(part.entries) for part in parts), width))
        kernel(*(array for part in parts for array in part), *settings, offsets, entries)
        return cls(offsets, entries[: offsets[-1]])

    @classmethod
    def from_blobs(cls, blobs: Blobs | None, keys: int, width: int) -> "Timelines":
        if blobs is None:
            return cls(np.zeros(keys + 1, np.int64), np.empty((0, width)))
        offsets, rest = np.divmod(blobs.offsets, 8 * width)
        if rest.any():
            raise InputError("the stored events have other fields than the model's history or statistic")
        return cls(
            offsets, np.require(blobs.data.view(np.float64), requirements=["A", "W"]).reshape(-1, width)
        )

    def to_blobs(self) -> Blobs:
        return Blobs(self.entries.reshape(-1).view(np.uint8), self.offsets * 8 * self.entries.shape[1])

    def plus(self, new: "Timelines") -> "Timelines":
        return self.made(order.interleave, [self, new]) if len(self.entries) else new


@dataclass(frozen=True)
class KeyedEvents:
    """An entry for each occurrence of a key. An entry that only reads the past has infinity as `KNOWN`."""

    keys: np.ndarray
    entries: np.ndarray

    @classmethod
    def joined(cls, parts: list["KeyedEvents"]) -> "KeyedEvents":
        return cls(
            np.concatenate([each.keys for each in parts]), np.concatenate([each.entries for each in parts])
        )

    @cached_property
    def numbered(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct keys, and the place among them of each."""
        size, found = len(self.keys), np.empty(1, np.int64)
        bounds, keys = np.array([0, size]), empty((size,), np.int64)
        counts, places, slots = (empty((count,), np.int32) for count in (size, size, 8 * size))
        spread(distinct.find_distinct, bounds, bounds, self.keys, _SALT, slots, keys, counts, found, places)
        return keys[: found[0]], places

    @property
    def times(self) -> np.ndarray:
        times = empty((len(self.keys),))
        times[:] = self.entries[:, order.TIME]
        return times

    def timelines(self, where: np.ndarray | None = None) -> Timelines:
        """Of all the distinct keys, from all the entries or from those of a mask."""
        (keys, places), entries = self.numbered, self.entries
        if where is not None and not where.all():
            places, entries = places[where], entries[where]
        offsets, grouped = np.empty(len(keys) + 2, np.int64), empty(entries.shape)
        order.group(places, entries, offsets, grouped, empty(entries.shape))
        return Timelines(offsets[:-1], grouped[: offsets[-2]])

    def where(self, keep: np.ndarray) -> "KeyedEvents":
        return self if keep.all() else KeyedEvents(self.keys[keep], self.entries[keep])
