"""JSON records, of which any one may be bad."""

import logging
from collections.abc import Sequence
from typing import Any, Self

from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    import orjson

logger = logging.getLogger(__name__)

Record = dict[str, Any]

# The joiner's watermark holds a request id, and is committed as offset metadata, which brokers limit to 4 kB.
MOST_ID_CHARACTERS = 256
# How far in the future a record's timestamp may be.
MOST_SECONDS_AHEAD = 86_400


class Unreadable(bytes):
    """A value that is already known to be bad, with the reason."""

    reason: str

    @classmethod
    def of(cls, value: bytes, reason: str) -> Self:
        marked = cls(value)
        marked.reason = reason
        return marked


def parse_records(values: Sequence[bytes | None]) -> tuple[list[Record], dict[int, str]]:
    """A record for each value, empty where it is not a JSON object, and the reason for each of those.

    Values are parsed apart: joined into one document, two broken halves could pass as a record.
    """
    records: list[Record] = []
    reasons = {}
    for value in values:
        try:
            record = orjson.loads(value or b"")
        except orjson.JSONDecodeError as error:
            reason = value.reason if isinstance(value, Unreadable) else f"it is not JSON ({error.msg})"
            reasons[len(records)], record = reason, {}
        if type(record) is not dict:
            reasons[len(records)], record = "it is not a JSON object", {}
        records.append(record)
    return records, reasons


def to_json(record: Record) -> bytes:
    """One line. A value that JSON has no type for becomes text."""
    return orjson.dumps(record, default=_to_text)


def _to_text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def report_skipped(kind: str, count: int, where: str, reason: str) -> None:
    """Log the 1st, 2nd, 4th, 8th... such record, so that a flood of them does not fill the log."""
    if count.bit_count() == 1:
        logger.warning("%s is %s: %s (%d so far)", where, kind, reason, count)
