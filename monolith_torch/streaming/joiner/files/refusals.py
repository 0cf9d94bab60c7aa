"""Counting, logging and keeping the records that give no example."""

from collections.abc import Callable

import pyarrow as pa

from monolith_torch.data.kafka.records import report_skipped
from monolith_torch.data.kafka.sink import Sink
from monolith_torch.streaming.events import to_dead_letter
from monolith_torch.streaming.joiner.spec import JoinCounts


class Refusals:
    """Takes tables with each record's `source` (an index into `sources`), `offset` and `record`."""

    def __init__(self, counts: JoinCounts, dead_letters: Sink | None) -> None:
        self.counts = counts
        self.dead_letters = dead_letters
        self.sources: list[str] = []

    def count(self, kind: str, rows: pa.Table, detail: Callable[[int], str]) -> None:
        before = getattr(self.counts, kind)
        setattr(self.counts, kind, before + len(rows))
        for power in range(before.bit_length(), (before + len(rows)).bit_length()):
            row = 2**power - before - 1
            where = f"record {rows['offset'][row]} of {self.sources[rows['source'][row].as_py()]}"
            report_skipped(kind, 2**power, where, detail(row))

    def refuse(self, kind: str, rows: pa.Table, detail: Callable[[int], str]) -> None:
        self.count(kind, rows, detail)
        if self.dead_letters:
            columns = (rows["source"], rows["offset"], rows["record"].cast(pa.large_binary()))
            for row, (source, *record) in enumerate(zip(*(c.to_pylist() for c in columns), strict=True)):
                self.dead_letters.write(to_dead_letter(kind, detail(row), self.sources[source], *record))
