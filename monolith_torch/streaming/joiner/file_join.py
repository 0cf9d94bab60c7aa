"""The join over files, for backfills. No window closes before both logs are read, so their order is free."""

import math
import os
import threading
from collections.abc import Iterator, Sequence
from itertools import chain

import pyarrow as pa

from monolith_torch.data.formats.file import FORMATS, File, split_suffix
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.outputs import whole_file, write_tables
from monolith_torch.data.kafka.client import Options
from monolith_torch.data.kafka.records import parse_records, report_skipped
from monolith_torch.data.kafka.sink import Sink, open_sink
from monolith_torch.data.kafka.topic import is_topic
from monolith_torch.errors import InputError
from monolith_torch.features.columns.values import NEGATIVE_RATE
from monolith_torch.io import Location
from monolith_torch.streaming.events import to_dead_letter
from monolith_torch.streaming.inferred_schema import InferredSchema
from monolith_torch.streaming.joiner.logs import BLOCK_ROWS, read_log
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec
from monolith_torch.streaming.joiner.timer_map import SpillStore, TimerMap
from monolith_torch.streaming.joiner.window import ACTIONS, FEATURES, JoinOutput, JoinProgress, WindowJoin


class FileJoiner:
    def __init__(
        self,
        spec: JoinSpec,
        store: SpillStore,
        memory: float,
        dead_letters: Sink | None,
        stop: threading.Event,
    ) -> None:
        self._spec = spec
        self._memory = memory
        self._dead_letters = dead_letters
        self._stop = stop
        self._counts = JoinCounts()
        self._join = WindowJoin(spec, TimerMap(store), self._counts, JoinProgress())

    def run(self, logs: Sequence[Location], output: Location, options: Options) -> JoinCounts:
        suffix, compression = split_suffix(os.fspath(output))
        if is_topic(output):
            with open_sink(output, options) as sink:
                for request_id, example in chain.from_iterable(self._examples(logs)):
                    sink.write(example, request_id)
        elif FORMATS.get(suffix) == "json":
            with whole_file(output, compression) as file:
                for examples in self._examples(logs):
                    file.write(b"".join(example + b"\n" for _, example in examples))
        else:
            schema = InferredSchema()
            tables = (self._tabulate(examples, schema) for examples in self._examples(logs, schema))
            write_tables(output if suffix else f"{os.fspath(output).rstrip('/')}/examples.parquet", tables)
        return self._counts

    def _examples(
        self, logs: Sequence[Location], schema: InferredSchema | None = None
    ) -> Iterator[list[tuple[str, bytes]]]:
        """Blocks of examples in time order. By the first, `schema` has learned the fields of them all."""
        files = [list_files(log) for log in logs]
        self._read(FEATURES, logs[FEATURES], files[FEATURES], schema)
        if schema:
            schema.observe([{"request_id": None, "timestamp": None}])
            schema.observe([*self._spec.labeller.samples(), {NEGATIVE_RATE: 1.0}])
        self._read(ACTIONS, logs[ACTIONS], files[ACTIONS], schema)
        is_over = False
        while not is_over:
            is_over = self._join.close(math.inf, BLOCK_ROWS)
            yield self._take().examples

    def _read(self, side: int, log: Location, files: Sequence[File], schema: InferredSchema | None) -> None:
        fields = ["request_id", "timestamp", *["action"] * (side == ACTIONS)]
        has_events, first_fault = False, None
        for file in files:
            self._join.sources[side] = file.name
            for messages in read_log(file, fields):
                events, faults = self._join.add(side, messages)
                if schema:
                    records = [record for _, record, _ in events]
                    schema.observe(records if side == FEATURES else self._spec.labeller.samples(records))
                has_events |= bool(events)
                first_fault = first_fault or next(iter(faults), None)
                self._take()
        if first_fault and not has_events:
            raise InputError(
                f"{log} has no record that can be joined, one to a line: of the first, {first_fault}"
            )

    def _take(self) -> JoinOutput:
        if self._stop.is_set():
            raise InputError("the join was stopped before the end of its files: run it again")
        self._join.pending.spill(self._memory)
        output = self._join.take()
        self._send_dead(output.dead_letters)
        return output

    def _send_dead(self, letters: Sequence[bytes]) -> None:
        if self._dead_letters:
            for letter in letters:
                self._dead_letters.write(letter)

    def _tabulate(self, examples: list[tuple[str, bytes]], schema: InferredSchema) -> pa.Table:
        records, _ = parse_records([example for _, example in examples])
        table, misfits = schema.tabulate(records)
        for row, reason in misfits.items():
            self._counts.examples -= 1
            self._counts.positives -= int(self._spec.labeller.are_positive([records[row]])[0])
            self._counts.malformed += 1
            report_skipped("malformed", self._counts.malformed, f"request {examples[row][0]!r}", reason)
            self._send_dead([to_dead_letter("malformed", reason, "features", None, examples[row][1])])
        return table
