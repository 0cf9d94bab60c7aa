"""Memory, open files and disk use over time."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil

_PERIODS = 5


class Usage:
    def __init__(self) -> None:
        self._samples: list[tuple[float, str, str, int | None, float]] = []

    def sample(
        self, seconds: float, processes: Mapping[str, psutil.Process], folders: Mapping[str, Path]
    ) -> None:
        for name, process in processes.items():
            with suppress(psutil.Error):
                self._samples.append(
                    (seconds, "memory, MB", name, process.pid, process.memory_info().rss / 1e6)
                )
                self._samples.append((seconds, "open files", name, process.pid, process.num_fds()))
        for name, folder in folders.items():
            self._samples.append((seconds, "disk, MB", name, None, _bytes_in(folder) / 1e6))

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self._samples, columns=["seconds", "measure", "of", "pid", "value"])
        return frame.astype({"pid": "Int64"})

    def summary(self) -> str:
        """The median of each fifth of the run, which passes over a process that is just starting."""
        frame = self.to_frame()
        period = max(frame.seconds.max() / _PERIODS, 1)
        ends = (
            (frame.seconds // period).clip(upper=_PERIODS - 1).map(lambda n: f"to {clock((n + 1) * period)}")
        )
        table = frame.pivot_table("value", ["measure", "of"], ends.rename(None), "median", sort=False)
        table["most"] = frame.groupby(["measure", "of"]).value.max()
        return table.sort_index().to_string(float_format="{:.1f}".format, na_rep="-", index_names=False)


def clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


def _bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
