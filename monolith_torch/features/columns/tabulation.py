"""Python's containers as Arrow columns, without the type inference that could change an id."""

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.columns.ids import FLOAT_ID, LIST_ID, OBJECT_ID, exact_limit, read_ids
from monolith_torch.features.columns.lists import split_text
from monolith_torch.features.columns.nested import NotAnObject, arrow_field, field_of, fields_of, find_nested
from monolith_torch.features.columns.raw import FLAWED_FIELDS, RawColumns, match_columns, show
from monolith_torch.features.columns.vectors import ANY_DELIMITER, split_numbers
from monolith_torch.features.ragged import Ragged, offsets_of, one_array

_ARROW_TYPES = {int: pa.int64(), float: pa.float64(), str: pa.string(), bool: pa.bool_()}
_LISTS = (list, tuple, np.ndarray)


def tabulate(data: Any, names: Iterable[str], ids: Collection[str], bags: Mapping[str, str]) -> pa.Table:
    """Convert the columns `names` that `data` has. `ids` are the id columns, and `bags` has delimiters."""
    names = list(names)
    if isinstance(data, pa.Table | pa.RecordBatch):
        return select(pa.table(data), names)
    if isinstance(data, list | tuple):
        columns, rows = _from_records(data, names), len(data)
    elif isinstance(data, Mapping) or hasattr(data, "iloc"):
        columns = {name: data[key] for name, key in match_columns(data.keys(), names).items()}
        columns |= nested_columns(data, names)
        columns, rows = _broadcast(columns, bags)
    elif hasattr(data, "__arrow_c_stream__"):
        return tabulate(pa.table(data), names, ids, bags)
    else:
        raise InputError(f"expected a table, a mapping of columns or a list of records, not {show(data)}")
    arrays = {name: to_column(values, name in ids, bags.get(name)) for name, values in columns.items()}
    for name, array in arrays.items():
        if len(array) != rows:
            is_plain = array.type in _ARROW_TYPES.values()  # `take` is for any type, and slow to call
            arrays[name] = pa.repeat(array[0], rows) if is_plain else array.take(np.zeros(rows, np.int64))
    return pa.table(arrays) if arrays else pa.table([pa.nulls(rows)], [""]).select([])


def select(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """Those of the columns and nested fields `names` that the table has, however it spells them."""
    found = match_columns(table.column_names, names)
    selected = table.select(list(found.values())).rename_columns(list(found))
    for name, (root, path) in find_nested(table.column_names, names).items():
        if isinstance(values := arrow_field(one_array(table[root]), path), list):
            values = to_column(values, False, "|" if any(isinstance(v, list) for v in values) else None)
            # Only a field that no object has is of no type.
            values = values.cast(pa.string()) if pa.types.is_null(values.type) else values
        if values is not None:
            selected = selected.append_column(name, values)
    return selected


def nested_columns(data: Any, names: Iterable[str]) -> dict[str, Any]:
    """Those of `names` that are fields within the columns of a mapping or a DataFrame."""
    columns = {}
    for name, (root, path) in find_nested(data.keys(), names).items():
        if isinstance(values := data[root], Mapping):  # one object for every row
            found = field_of(values, path)
            columns[name] = [found] if isinstance(found, _LISTS) else found
        elif isinstance(values, pa.Array | pa.ChunkedArray):
            columns |= select(pa.table({root: values}), [name]).to_pydict()
        elif isinstance(values, Iterable) and (found := fields_of(values, path)) is not None:
            columns[name] = found
    return columns


def to_ids(values: Any) -> Ragged:
    """Convert values to ids, by the same rules as `Id`.

    Args:
        values: A list, an array or a series, with one value for each row.

    Returns:
        One int64 id for each value, or none where it is missing.

    Raises:
        BadValueError: If a value is not a single id, such as a list or a float with a fraction.

    Examples:
        >>> ids = to_ids(["7", None, 8.0])
        >>> ids.ids.tolist(), ids.lengths.tolist()
        ([7, 8], [1, 0, 1])
    """
    columns = RawColumns(pa.table({"ids": to_column(values, True, None)}))
    ids = read_ids(columns, "ids")
    columns.raise_first()
    return ids


def _from_records(records: Any, names: Iterable[str]) -> dict[str, list[Any]]:
    if not all(issubclass(kind, Mapping) for kind in set(map(type, records))):
        row = next(row for row, record in enumerate(records) if not isinstance(record, Mapping))
        raise InputError(f"row {row + 1} is {show(records[row])}, not a record of names and values")
    columns = {}
    for name in names:
        if "." in name and (found := fields_of(records, name)) is not None:
            columns[name] = found
        elif not records or any(name in record for record in records):
            columns[name] = [record.get(name) for record in records]
    return columns


def _broadcast(columns: dict[str, Any], bags: Collection[str]) -> tuple[dict[str, Any], int]:
    """A scalar, or a column of one bag, stands for every row. It is left as a column of one."""
    sized, lengths = {}, {}
    for name, values in columns.items():
        if hasattr(values, "detach"):
            values = values.detach().cpu().numpy()
        if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
            values = [values]
        elif getattr(values, "ndim", 1) == 0:
            values = values.reshape(1)
        elif not (name in bags and len(values) == 1 and isinstance(next(iter(values)), _LISTS)):
            lengths[name] = len(values)
        sized[name] = values
    if len(set(lengths.values())) > 1:
        raise InputError(f"columns differ in length: {lengths}")
    return sized, next(iter(lengths.values()), 1)


def to_column(values: Any, is_id: bool, delimiter: str | None) -> pa.Array | pa.ChunkedArray:
    """One column. It may hold lists only if there is a `delimiter`, which then splits any text among them."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if getattr(values, "ndim", 0) == 1 and values.dtype != object:
        with suppress(pa.ArrowException):
            return pa.array(values, from_pandas=True)
    if delimiter == ANY_DELIMITER and getattr(values, "ndim", 0) == 2 and values.shape[1]:
        with suppress(pa.ArrowException):
            return pa.FixedSizeListArray.from_arrays(pa.array(np.ravel(values)), values.shape[1])
    values = list(values)
    several = (*_LISTS, dict) if is_id else _LISTS
    if delimiter is not None and any(isinstance(value, several) for value in values):
        if not is_id and (numbers := _lists_of_floats(values)) is not None:
            return numbers
        array, flaws = _bags(values, delimiter)
    else:
        array, flaws = _scalars(values, is_id)
    if not flaws:
        return array
    reasons = pa.array([flaws.get(row) for row in range(len(values))], pa.string())
    return pa.StructArray.from_arrays([array, reasons], FLAWED_FIELDS)


def _lists_of_floats(values: list[Any]) -> pa.Array | None:
    with suppress(OverflowError, TypeError, ValueError, pa.ArrowException):
        lists = pa.array(values, from_pandas=True)
        if pa.types.is_list(lists.type) and pa.types.is_floating(lists.type.value_type):
            return lists
    return None


def _bags(values: list[Any], delimiter: str) -> tuple[pa.Array, dict[int, str]]:
    def as_list(value: Any) -> Any:
        if delimiter == ANY_DELIMITER and not isinstance(value, _LISTS):
            text, flaws = _scalars([value], is_id=False)
            return [value] if flaws else split_numbers(text.cast(pa.string()))[0].as_py() or []
        if isinstance(value, dict):
            return [_pair(name, each) for name, each in value.items()]
        if isinstance(value, str) and value.lstrip().startswith(("[", "(", "{")):
            with suppress(UnicodeError):
                lists, is_damaged = split_text(pa.array([value]), delimiter)
                return [[value]] if is_damaged[0] else lists[0].as_py() or []
        if isinstance(value, str):
            return [piece.strip(" \t\n\r\v\f") for piece in value.split(delimiter)]
        return value if isinstance(value, _LISTS) else [value]

    are_missing = np.array(
        [not each if isinstance(each, str) else _is_missing(each) for each in values], bool
    )
    lists: list[Any] = [
        [] if missing else as_list(value) for value, missing in zip(values, are_missing, strict=True)
    ]
    offsets = offsets_of(np.fromiter(map(len, lists), np.int64))
    items, flaws = _scalars([item for items in lists for item in items], is_id=delimiter != ANY_DELIMITER)
    rows = np.searchsorted(offsets, list(flaws), side="right") - 1
    bags = pa.LargeListArray.from_arrays(
        offsets, items, mask=pa.array(are_missing) if are_missing.any() else None
    )
    return bags, dict(zip(rows.tolist(), flaws.values(), strict=True))


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    pandas = sys.modules.get("pandas")
    return value is None or bool(pandas and (value is pandas.NA or value is pandas.NaT))


def _pair(name: Any, value: Any) -> Any:
    """Format a field as `lists.pairs` does. A nested value is returned as it is, and rejected later."""
    if isinstance(value, float):
        value = int(value) if value % 1 == 0 else value
    with suppress(ValueError):
        text = _text(value, is_id=False)
        return None if text is None else f"{name}={text.decode().strip()}"
    return value


def _scalars(values: list[Any], is_id: bool) -> tuple[pa.Array, dict[int, str]]:
    """Values of one type keep it. Mixed ones become text, which holds any of them exactly."""
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values)), {}
    if len(kinds) == 1 and (kind := _ARROW_TYPES.get(next(iter(kinds)))):
        with suppress(OverflowError, UnicodeError, pa.ArrowException):
            return pa.array(values, kind), {}
    texts, flaws = [], {}
    for row, value in enumerate(values):
        try:
            texts.append(_text(value, is_id))
        except ValueError as error:
            texts.append(None)
            flaws[row] = str(error)
    return pa.array(texts, pa.binary() if bytes in kinds else pa.string()), flaws


def _text(value: Any, is_id: bool) -> bytes | None:
    if _is_missing(value):
        return None
    if isinstance(value, NotAnObject):
        raise ValueError(
            f"{show(value.text)} is not a JSON object; if it means a missing value, list it in data.missing"
        )
    if isinstance(value, bytes):
        return value
    if isinstance(value, bool | np.bool_):
        return b"true" if value else b"false"
    if isinstance(value, float | np.floating):
        if is_id and not (math.fabs(value) < exact_limit(type(value)) and value % 1 == 0):
            raise ValueError(FLOAT_ID.format(value))
        return str(int(value) if is_id else float(value)).encode()
    if isinstance(value, Iterable) and not isinstance(value, str):
        as_id = OBJECT_ID if isinstance(value, Mapping) else LIST_ID
        raise ValueError((as_id if is_id else "{} is not a single value").format(show(value)))
    return str(value).encode()
