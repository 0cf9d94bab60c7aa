"""JSON records, of which any one may be bad."""

import logging
from collections.abc import Sequence
from typing import Any

from monolith_torch.extras import needs_extra

with needs_extra("kafka"):
    import orjson

logger = logging.getLogger(__name__)

Record = dict[str, Any]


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
            reasons[len(records)], record = f"it is not JSON ({error.msg})", {}
        if type(record) is not dict:
            reasons[len(records)], record = "it is not a JSON object", {}
        records.append(record)
    return records, reasons


def report_skipped(kind: str, count: int, where: str, reason: str) -> None:
    """Log the 1st, 2nd, 4th, 8th... such record, so that a flood of them does not fill the log."""
    if count.bit_count() == 1:
        logger.warning("%s is %s: %s (%d so far)", where, kind, reason, count)
