"""Times from columns of any type, and the numbers that are dates and only look like seconds."""

import re
import time
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns, escape_braces
from monolith_torch.features.columns.values import is_text, parse_numbers, plain

SECONDS, SPREADSHEET = "seconds", "spreadsheet"

_TICKS_A_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_DAY = 86_400
_SPREADSHEET_1970 = 25_569
_YEAR_1973, _YEAR_1980 = 1e8, 315_532_800
_EXAMPLE = datetime.fromisoformat("2024-11-30T09:45:50Z")
# Ten digits that are as often a unix time.
_LIKE_UNIX = "%y%m%d%H%M"
_DIGIT_FORMATS = (
    *("%Y%m%d", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S"),
    *("%y%m%d", "%y%m%d%H", _LIKE_UNIX, "%y%m%d%H%M%S"),
    *("%Y%m", "%d%m%Y", "%m%d%Y"),
)


def check_time_format(time_format: object) -> None:
    if time_format in (None, SECONDS, SPREADSHEET):
        return
    try:
        if not isinstance(time_format, str) or not re.search("%[YyG]", time_format):
            raise ValueError("it has no year")
        datetime.strptime(_EXAMPLE.strftime(time_format), time_format)
    except (ValueError, re.error) as error:
        raise InputError(
            f"time_format={time_format} must be {SECONDS}, {SPREADSHEET} or a pattern of strptime's, "
            f"such as %Y%m%d%H: {error}"
        ) from None


def read_times(
    columns: RawColumns, name: str, time_format: str | None = None, *, optional: bool = False
) -> np.ndarray:
    """Unix seconds. A time without a zone is in UTC. If it is `optional`, a missing one is NaN.

    Under any format, unix seconds and full ISO 8601 are read too, since servers and `simulate` write those.
    """
    values = plain(columns.column(name))
    if pa.types.is_date(values.type):
        values = values.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(values.type):
        seconds = parse_numbers(values.cast(pa.int64()))[0] / _TICKS_A_SECOND[values.type.unit]
        is_missing = np.isnan(seconds)
    else:
        numbers, unreadable = parse_numbers(values)
        seconds = _by_format(values, numbers, time_format) if time_format else _in_seconds(numbers)
        is_missing = np.isnan(numbers) & ~unreadable
        if is_text(values.type) and (left := unreadable & np.isnan(seconds)).any():
            shape = r"^\s*\d{4}-\d\d-\d\dT[ -~]*\s*$" if time_format else r"^\s*\d{4}[ -~]*\s*$"
            seconds[left] = _from_text(values.filter(left), shape, "ISO8601")
    reason = (
        f"a time is in time_format={escape_braces(time_format)}, not {{}}"
        if time_format
        else "a time is in unix seconds, milliseconds or ISO 8601 (2024-01-31T09:30:00Z), not {}; "
        "name any other form in time_format"
    )
    columns.reject(name, ~((np.abs(seconds) < 1e11) | (is_missing & optional)), reason, values)
    return seconds


def refuse_dates_as_seconds(seconds: np.ndarray, where: str, purpose: str) -> None:
    """Raise if times that were read with no format look like dates, such as 20240131.

    Call it before measuring durations. `seconds` are the first values of the column.
    """
    if likely := likely_formats(seconds):
        kind = "a spreadsheet's day numbers" if likely[0] == SPREADSHEET else "dates written as digits"
        raise InputError(
            f"{where} seem to be {kind}, and {purpose} would take them for seconds. Give their format with "
            f"time_format={' or '.join(likely)}; if they are seconds, time_format={SECONDS}"
        )


def likely_formats(seconds: np.ndarray) -> list[str]:
    """Return the time formats under which numbers that were read as unix times would be valid dates."""
    seconds = seconds[seconds > 0]
    if not len(sample := seconds[:: len(seconds) // 100 + 1]):
        return []
    # A few real unix times may all fit a pattern by chance, but not many that lie far apart.
    is_varied = len(np.unique(seconds)) >= 20 and np.ptp(np.quantile(sample, [0.2, 0.8])) > 5000
    if _YEAR_1980 < np.median(sample) < time.time() + _DAY and not is_varied:
        return []
    fits = {SPREADSHEET: (sample > 30_000) & (sample < 55_000)}
    # Twelve digits and more have been read as milliseconds.
    for pattern in _DIGIT_FORMATS:
        numbers = sample * 1000 if _width(pattern) > 11 else sample
        fits[pattern] = np.array([_is_date(number, pattern) for number in numbers.tolist()])
    return [name for name, fit in fits.items() if fit.mean() >= 0.9]


def _is_date(number: float, pattern: str) -> bool:
    digits = str(round(number))
    if abs(number - round(number)) > 0.01 or not max(6, _width(pattern) - 1) <= len(digits) <= _width(
        pattern
    ):
        return False
    try:
        return 1970 <= datetime.strptime(digits.zfill(_width(pattern)), pattern).year < 2100
    except ValueError:
        return False


def _width(pattern: str) -> int:
    """Return the number of digits that a pattern writes, or 0 if it writes any other character."""
    written = _EXAMPLE.strftime(pattern)
    return len(written) if written.isdigit() else 0


def _in_seconds(ticks: np.ndarray) -> np.ndarray:
    """10^11 seconds reach the year 5138 and 10^11 milliseconds only 1973, so size tells the unit."""
    return ticks / np.array(list(_TICKS_A_SECOND.values()))[np.digitize(np.abs(ticks), [1e11, 1e14, 1e17])]


def _by_format(values: pa.Array, numbers: np.ndarray, time_format: str) -> np.ndarray:
    if time_format == SECONDS:
        return numbers.copy()
    seconds = np.full(len(values), np.nan)
    if time_format == SPREADSHEET:
        seconds = np.where(numbers < 1e6, np.round((numbers - _SPREADSHEET_1970) * _DAY, 3), np.nan)
    elif width := _width(time_format):
        # A column of numbers has lost any leading zero.
        is_whole = (numbers >= 10 ** (width - 3)) & (numbers < 10.0**width) & (np.floor(numbers) == numbers)
        digits = pa.array(np.where(is_whole, numbers, 0).astype(np.int64), mask=~is_whole).cast(pa.string())
        digits = values if width > 15 and is_text(values.type) else pc.utf8_lpad(digits, width, "0")
        seconds = _from_text(digits, r"^\d+$", time_format)
        seconds[seconds < 0] = np.nan
    elif is_text(values.type):
        seconds = _from_text(values, r"(?s)^.*\d.*$", time_format)
    is_unix = np.isnan(seconds) & (numbers > _YEAR_1973) & (numbers < time.time() + _DAY)
    return np.where(is_unix & (time_format != _LIKE_UNIX), numbers, seconds)


def _from_text(text: pa.Array, shape: str, pattern: str) -> np.ndarray:
    """Parse with pandas, because Arrow's `strptime` accepts February 31 as a day in March."""
    import pandas as pd

    # Without this test pandas also reads "now" and "today".
    dated = pc.if_else(pc.match_substring_regex(text, shape), text, None)
    trimmed = pc.ascii_trim_whitespace(dated.cast(pa.large_string())).to_pandas()
    times = pa.array(pd.to_datetime(trimmed, format=pattern, utc=True, errors="coerce"))
    return parse_numbers(times.cast(pa.timestamp("us", "UTC"), safe=False).cast(pa.int64()))[0] / 1e6
