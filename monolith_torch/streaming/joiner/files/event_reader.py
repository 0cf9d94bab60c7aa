"""From blocks of records to tables of events. Arrow reads the usual records, and Python the few others."""

import time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.kafka.records import MOST_ID_CHARACTERS, MOST_SECONDS_AHEAD, Record, Unreadable
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.times import read_times, refuse_dates_as_seconds
from monolith_torch.features.columns.values import parse_numbers, to_mask
from monolith_torch.kernels.records.json_fields import FLOAT, INTEGER, TEXT
from monolith_torch.streaming.events import MOST_RECORD_BYTES, TOO_LONG, Message
from monolith_torch.streaming.joiner.files.fields import JsonField, JsonFields
from monolith_torch.streaming.joiner.files.json_text import (
    STRING,
    dumped,
    dumped_numbers,
    joined,
    packed,
    parsed,
)
from monolith_torch.streaming.joiner.files.refusals import Refusals
from monolith_torch.streaming.joiner.files.schema import JsonSchema
from monolith_torch.streaming.joiner.labeller import LARGEST_VALUE, Observation
from monolith_torch.streaming.joiner.messages import ACTIONS, FEATURES, read_messages
from monolith_torch.streaming.joiner.spec import JoinSpec

# What an action says, as in an `Observation`. `column` is a place among the labeller's, and `value` is JSON.
_SAID = {"column": pa.int16(), "listed": pa.bool_(), "moment": pa.float64(), "value": STRING, "twin": STRING}
EVENT = pa.schema(
    {"id": STRING, "time": pa.float64(), "record": STRING, "source": pa.int32(), "offset": pa.int64()} | _SAID
)
REQUEST, _IGNORED = -1, -2
_FIRST_TIMES = 10_000
_INT64_CHARACTERS = 18


class EventReader:
    """Reads one log, and lets `schema` observe the fields that its examples will have."""

    def __init__(self, side: int, spec: JoinSpec, refusals: Refusals, schema: JsonSchema | None) -> None:
        self.has_events = False
        self.first_fault: str | None = None
        self.required = ["request_id", "timestamp", *["action"] * (side == ACTIONS)]
        self.optional = ["missing", "value", "action_id"] * (side == ACTIONS)
        self._side = side
        self._spec = spec
        self._refusals = refusals
        self._schema = schema
        self._columns = list(spec.labeller.columns)
        self._source_in_seconds = -1

    def read(self, source: int, offsets: np.ndarray, records: pa.Array) -> pa.Table:
        """The requests, or the actions that fill a column, in their order."""
        added = self._spec.added_fields if self._side == FEATURES else ()
        fields = JsonFields(records, [*self.required, *self.optional, *added])
        ids, times = fields["request_id"].text(), _times(fields["timestamp"], self._spec.time_format)
        is_usual = fields["request_id"].is_plain() & (np.diff(packed(records)[1]) <= MOST_RECORD_BYTES)
        is_usual &= ((lengths := np.diff(packed(ids)[1])) > 0) & (lengths <= MOST_ID_CHARACTERS)
        is_usual &= (times >= 0) & (times < time.time() + MOST_SECONDS_AHEAD)
        columns = {"id": ids, "time": np.abs(times), "record": records, "offset": offsets}
        columns["source"] = np.full(len(records), source, np.int32)
        if self._side == ACTIONS:
            columns |= self._what_is_said(fields, columns["time"], is_usual)
        else:
            is_usual &= ~np.any([fields[name].kinds for name in added], axis=0)
            columns |= {name: pa.nulls(len(records), kind) for name, kind in _SAID.items()}
            columns["column"] = np.full(len(records), REQUEST, np.int16)
        events = pa.table(columns, EVENT)
        faults: dict[int, str] = {}
        if len(rows := np.flatnonzero(~is_usual)):
            others = events.take(rows)
            sound, times[rows], faults = self._read_others(others)
            events = pa.concat_tables([events.filter(is_usual), sound]).sort_by("offset")
        if not self._spec.time_format and self._source_in_seconds != source:
            # Even with no events: taken for seconds, dates may all lie in the future.
            where = f"the times in {self._refusals.sources[source]}"
            refuse_dates_as_seconds(times[:_FIRST_TIMES], where, "the window")
            self._source_in_seconds = source if len(events) else -1
        if faults:
            reasons = list(faults.values())
            self.first_fault = self.first_fault or reasons[0]
            self._refusals.refuse("malformed", others.take(list(faults)), reasons.__getitem__)
            records = records.take(np.delete(np.arange(len(records)), rows[list(faults)]))
        self.has_events |= bool(len(events))
        if self._side == ACTIONS:
            return self._without_ignored(events)
        self._refusals.counts.requests += len(events)
        if self._schema:
            self._schema.observe_json(records)
        return events

    def _what_is_said(self, fields: JsonFields, times: np.ndarray, is_usual: np.ndarray) -> dict[str, Any]:
        """The observation columns, asking the labeller once for each distinct action.

        Clears `is_usual` for the rows that need the slow path.
        """
        action, value, twin = fields["action"], fields["value"], fields["action_id"]
        is_usual &= action.opens_with('"') & (twin.is_plain() | ~twin.has_value)
        names, columns = action.text(), self._spec.labeller.columns.values()

        def among(wanted: list[str]) -> np.ndarray:
            return (action.kinds == TEXT) & to_mask(pc.is_in(names, pa.array(wanted, STRING)))

        # Numbers are mostly distinct, so 0 stands for each that is in order.
        is_number = among([c.name for c in columns if c.is_number]) & (
            value.kinds & (INTEGER | FLOAT | TEXT) > 0
        )
        numbers = parse_numbers(value.where(is_number).text())[0]
        is_number &= (np.abs(numbers) <= LARGEST_VALUE) & ((value.kinds != INTEGER) | value.is_integer())
        is_read = among([c.name for c in columns if not c.is_flag]) | (action.kinds != TEXT)
        values = pc.if_else(is_number, "0", value.where(is_read).json())
        parts = {'{"action":': action.json(), ',"missing":': fields["missing"].json(), ',"value":': values}
        texts = joined(*(part for key, own in parts.items() for part in (key, own.fill_null("null"))), "}")
        coded = pc.if_else(is_usual, texts, '{"action":null}').dictionary_encode()

        actions, codes = parsed(coded.dictionary), coded.indices.to_numpy()
        observations, faults = self._spec.labeller.observe(dict(enumerate(actions)), [1.0] * len(actions))
        is_usual &= ~np.isin(codes, list(faults))
        self._show([actions[row] for row in observations])
        distinct = [self._said(observations.get(row)) for row in range(len(actions))]
        said = pa.RecordBatch.from_pylist(distinct, pa.schema(_SAID)).take(codes)
        has_time = said["moment"].to_numpy() == 1
        is_number &= has_time
        return {
            "column": said["column"],
            "listed": said["listed"],
            "moment": np.where(has_time, times, 0),
            "value": pc.replace_with_mask(said["value"], is_number, dumped_numbers(numbers[is_number])),
            "twin": pc.coalesce(twin.where(has_time).text(), said["twin"]),
        }

    def _read_others(self, rows: pa.Table) -> tuple[pa.Table, list[float], dict[int, str]]:
        """The events among these rows, the times of them all, and what is wrong with the rest."""
        values = rows["record"].cast(pa.large_binary()).to_pylist()
        # Parsed, a record could take fifty times its size.
        values = [Unreadable.of(b"?", TOO_LONG) if len(v) > MOST_RECORD_BYTES else v for v in values]
        messages = [Message(0, None, value) for value in values]
        records, times, observations, faults = read_messages(self._spec, self._side, messages)
        self._show([records[row] for row in observations])
        events = rows.select(["source", "offset"]).to_pylist()
        for row, (event, record, value) in enumerate(zip(events, records, values, strict=True)):
            if row not in faults:
                event |= {"id": str(record["request_id"]), "time": times[row], "record": value}
                if self._side == FEATURES:
                    event |= {"record": self._spec.unlabelled(record, value), "column": REQUEST}
                else:
                    event |= self._said(observations.get(row))
        return pa.Table.from_pylist([event for event in events if "id" in event], EVENT), times, faults

    def _said(self, observation: Observation | None) -> Record:
        if observation is None:
            return {"column": _IGNORED, "moment": 0.0}
        name, listed, moment, _, twin, value = observation
        said = (self._columns.index(name), listed, moment, None if value is None else dumped(value), twin)
        return dict(zip(_SAID, said, strict=True))

    def _show(self, actions: list[Record]) -> None:
        if self._schema and actions:
            self._schema.observe(self._spec.labeller.samples(actions))

    def _without_ignored(self, actions: pa.Table) -> pa.Table:
        self._refusals.counts.actions += len(actions)
        ignored = actions.filter(is_ignored := actions["column"].to_numpy() == _IGNORED)
        why = self._spec.labeller.why_ignored
        self._refusals.count("ignored", ignored, lambda row: why(*parsed(ignored["record"][row : row + 1])))
        if not self._refusals.dead_letters:
            place = EVENT.get_field_index("record")
            actions = actions.set_column(place, "record", pa.nulls(len(actions), STRING))
        return actions.filter(~is_ignored)


def _times(field: JsonField, time_format: str | None) -> np.ndarray:
    """Unix seconds, or NaN."""
    times = np.full(len(field.kinds), np.nan)
    is_int64 = field.is_integer() & (field.lengths <= _INT64_CHARACTERS + 1)
    is_int64 &= (field.lengths <= _INT64_CHARACTERS) | ~field.opens_with("9")
    for kind, rows in (
        (pa.int64(), is_int64),
        (pa.float64(), field.kinds == FLOAT),
        (STRING, field.kinds == TEXT),
    ):
        if rows.any():
            values = field.where(rows).text().drop_null().cast(kind)
            times[rows] = read_times(RawColumns(pa.table({"time": values})), "time", time_format)
    return times
