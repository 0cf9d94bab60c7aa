"""The records that the jobs read, and the dead letters of those that they cannot use."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from monolith_torch.data.kafka.records import MOST_SECONDS_AHEAD, Record, parse_records
from monolith_torch.extras import needs_extra
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.features.columns.times import read_times

with needs_extra("kafka"):
    import orjson

# An example must still fit the megabyte that a broker takes by default, and so must a dead letter.
MOST_RECORD_BYTES = 1_000_000
TOO_LONG = f"it is longer than {MOST_RECORD_BYTES:,} bytes"
_MOST_QUOTED_BYTES = 100_000


class Message(NamedTuple):
    """The fields of a Kafka record that the jobs use. In a file, the offset is a line number."""

    offset: int
    key: bytes | None
    value: bytes


def read_events(
    values: Sequence[bytes], field: str, time_format: str | None = None
) -> tuple[list[Record], list[float], dict[int, str]]:
    """Each value's record and its time in unix seconds, and the reason for each that lacks either."""
    records, reasons = parse_records(values)
    times: list = [record.get(field) for record in records]
    latest = time.time() + MOST_SECONDS_AHEAD
    unusual = [
        row for row, t in enumerate(times) if time_format or type(t) not in (int, float) or not 0 < t < latest
    ]
    if unusual:
        # Milliseconds and ISO 8601 mean here what they mean in training.
        cells = RawColumns(tabulate({field: [times[row] for row in unusual]}, [field], (), {}))
        seconds, faults = read_times(cells, field, time_format).tolist(), cells.reasons()
        for place, row in enumerate(unusual):
            if place in faults:
                reasons.setdefault(row, faults[place] if field in records[row] else f"it has no {field}")
            elif not 0 <= seconds[place] < latest:
                reasons.setdefault(row, f"its {field} is before 1970 or more than a day ahead")
            times[row] = abs(seconds[place])
    return records, times, reasons


def to_dead_letter(reason: str, detail: str, source: str, offset: int | None, value: bytes | None) -> bytes:
    text = (value or b"")[:_MOST_QUOTED_BYTES].decode(errors="backslashreplace")
    return orjson.dumps(
        {"reason": reason, "detail": detail, "source": source, "offset": offset, "record": text}
    )
