"""The join over files, for backfills: a sort of both logs by request, and a sort of the examples by time.

No window closes before both logs are read, so their order is free.
"""

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa

from monolith_torch.data.formats.file import FORMATS, split_suffix
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.outputs import whole_file, write_tables
from monolith_torch.data.kafka.client import Options
from monolith_torch.data.kafka.records import report_skipped
from monolith_torch.data.kafka.sink import Sink, open_sink
from monolith_torch.data.kafka.topic import is_topic
from monolith_torch.data.sorting import sort
from monolith_torch.errors import InputError
from monolith_torch.features.columns.revisions import HASHES, LABEL_REVISION, REQUEST_HASH, replaced_name
from monolith_torch.features.columns.values import LABEL_DELAY
from monolith_torch.features.ragged import one_array
from monolith_torch.io import Location
from monolith_torch.streaming.events import to_dead_letter
from monolith_torch.streaming.joiner.files.event_reader import EventReader
from monolith_torch.streaming.joiner.files.json_text import as_lines
from monolith_torch.streaming.joiner.files.logs import read_log
from monolith_torch.streaming.joiner.files.matching import Matcher, id_keys
from monolith_torch.streaming.joiner.files.refusals import Refusals
from monolith_torch.streaming.joiner.files.schema import JsonSchema
from monolith_torch.streaming.joiner.messages import FEATURES
from monolith_torch.streaming.joiner.spec import JoinCounts, JoinSpec

# Two sorts are at work at once. Each holds several tables, and the allocator keeps as many again.
_TABLES_IN_MEMORY = 16
_TABLES_AHEAD = 2


class FileJoiner:
    def __init__(
        self, spec: JoinSpec, folder: Path, memory: float, dead_letters: Sink | None, stop: threading.Event
    ) -> None:
        self._spec = spec
        self._folder = folder
        self._table_bytes = memory / _TABLES_IN_MEMORY
        self._stop = stop
        self._counts = JoinCounts()
        self._refusals = Refusals(self._counts, dead_letters)
        self._threads = ExitStack()

    def run(self, logs: Sequence[Location], output: Location, options: Options) -> JoinCounts:
        with self._threads:
            self._write(logs, output, options)
        return self._counts

    def _write(self, logs: Sequence[Location], output: Location, options: Options) -> None:
        suffix, compression = split_suffix(os.fspath(output))
        if is_topic(output):
            with open_sink(output, options) as sink:
                for examples in self._examples(logs):
                    values = examples["example"].cast(pa.large_binary()).to_pylist()
                    for value, request_id in zip(values, examples["id"].to_pylist(), strict=True):
                        sink.write(value, request_id)
        elif FORMATS.get(suffix) == "json":
            with whole_file(output, compression) as file:
                for examples in self._examples(logs):
                    file.write(as_lines(one_array(examples["example"])))
        else:
            url = output if suffix else f"{os.fspath(output).rstrip('/')}/examples.parquet"
            write_tables(url, self._ahead(self._tables(logs)))

    def _examples(self, logs: Sequence[Location], schema: JsonSchema | None = None) -> Iterator[pa.Table]:
        """In the order of (time, id). By the first, `schema` has learned the fields of them all."""
        events = ((table, id_keys(table)) for table in self._ahead(self._events(logs, schema)) if len(table))
        by_id = sort(events, self._table_bytes, self._folder)
        examples = self._ahead(Matcher(self._spec, self._refusals).examples(by_id))
        timed = ((table.drop_columns("time"), table["time"].to_numpy()) for table in examples if len(table))
        return filter(len, self._ahead(sort(timed, self._table_bytes, self._folder, ties="id")))

    def _events(self, logs: Sequence[Location], schema: JsonSchema | None) -> Iterator[pa.Table]:
        for side, files in enumerate([list_files(log) for log in logs]):
            reader = EventReader(side, self._spec, self._refusals, schema)
            for file in files:
                self._refusals.sources.append(file.name)
                for block in read_log(file, reader.required, reader.optional):
                    yield reader.read(len(self._refusals.sources) - 1, *block)
            if (fault := reader.first_fault) and not reader.has_events:
                raise InputError(
                    f"{logs[side]} has no record that can be joined, one to a line: of the first, {fault}"
                )
            if schema and side == FEATURES:
                schema.observe([{"request_id": None, "timestamp": None}])
                schema.observe([*self._spec.labeller.samples(), self._spec.constants])
                if self._spec.is_early:
                    replaced = {replaced_name(k): v for k, v in self._spec.labeller.no_action.items()}
                    schema.observe(
                        [{REQUEST_HASH: HASHES - 1, LABEL_DELAY: 0.0, LABEL_REVISION: 0} | replaced]
                    )

    def _ahead(self, tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
        """Make the next tables on a thread while one is used, for as long as the job is not stopped."""
        thread = ThreadPoolExecutor(1, "join")
        self._threads.callback(thread.shutdown, cancel_futures=True)
        # The first may take a whole sort, which Ctrl-C can interrupt only here.
        table = next(tables, None)
        coming = deque(thread.submit(next, tables, None) for _ in range(_TABLES_AHEAD))
        while not self._stop.is_set():
            if table is None:
                return
            yield table
            table = coming.popleft().result()
            coming.append(thread.submit(next, tables, None))
        raise InputError("the join was stopped before the end of its files: run it again")

    def _tables(self, logs: Sequence[Location]) -> Iterator[pa.Table]:
        schema, examples = JsonSchema(), None
        for examples in self._examples(logs, schema):
            for part in schema.parts(examples):
                table, misfits = schema.tabulate_json(one_array(part["example"]))
                for row, reason in misfits.items():
                    self._withdraw(reason, **part.slice(row, 1).to_pylist()[0])
                yield table
        if examples is None:
            yield schema.tabulate([])[0]

    def _withdraw(self, reason: str, id: str, example: str, is_positive: bool) -> None:
        self._counts.examples -= 1
        self._counts.positives -= is_positive
        self._counts.malformed += 1
        report_skipped("malformed", self._counts.malformed, f"request {id!r}", reason)
        if sink := self._refusals.dead_letters:
            sink.write(to_dead_letter("malformed", reason, "features", None, example.encode()))
