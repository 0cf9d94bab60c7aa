"""A first guess at what to learn from a file's columns, for its user to correct."""

import re
from collections.abc import Mapping
from typing import Any

from monolith_torch.data.inspection import columns as kinds
from monolith_torch.data.inspection.columns import ColumnSummary
from monolith_torch.data.inspection.survey import Survey
from monolith_torch.features.columns.revisions import of_revisions
from monolith_torch.features.columns.values import LABEL_DELAY, NEGATIVE_RATE
from monolith_torch.features.sides import ITEM_NAMES, USER_NAMES, only_one_named

_OUTCOMES = r"click|label|target|conver|purchas|b[ou]+(y|ght)|like|^y$"
_RATINGS = r"(rating|stars|^overall)$"
_EVENTS = r"event|behaviou?r|action"
_AMOUNTS = r"(price|(?<!ac)count|amount|quantity|votes|duration|^age)s?$"
_YES, _NO = ("yes", "y", "t"), ("no", "n", "f")
_MOST_EVENTS, _LONGEST_ID, _FEWEST_ROWS = 10, 80, 100


def guess_roles(found: Survey) -> dict[str, Any]:
    """Arguments of `mt.data.files`. There are no `labels` if no column looks like one."""
    roles: dict[str, Any] = {}
    joined = of_revisions([each.name for each in found.columns])
    columns = [each for each in found.columns if each.name not in joined]
    label = _label(columns)
    if label:
        roles["labels"] = [label[1]]
    others = [each for each in columns if not (label and each is label[0]) and _varies(each, found.rows)]
    # Another outcome of the same event would give the label away.
    others = [each for each in others if not (_as_flag(each) and _is_named(each, _OUTCOMES))]
    numbers = [
        each
        for each in others
        if each.kind in (kinds.NUMBER, kinds.VECTOR)
        or (each.kind == kinds.INTEGER and _is_named(each, _AMOUNTS))
    ]
    ids = [each for each in others if each not in numbers and _is_id(each, found.rows)]
    roles |= {"ids": [each.name for each in ids], "numbers": [each.name for each in numbers]}
    for time in [each for each in columns if each.kind == kinds.TIME and not each.missing][:1]:
        roles |= {"timestamp": time.name, "time_format": time.time_formats[0]}
    return {key: value for key, value in roles.items() if value}


def guess_retrieval(roles: Mapping[str, Any]) -> dict[str, Any] | None:
    """For data with no label, return roles for retrieval if a user and an item are found by name."""
    pair = [only_one_named(roles.get("ids", ()), names) for names in (USER_NAMES, ITEM_NAMES)]
    # Other columns are dropped, since it is unknown whether they describe the user or the item.
    return {key: own for key, own in roles.items() if key != "numbers"} | {"ids": pair} if all(pair) else None


def _label(columns: list[ColumnSummary]) -> tuple[ColumnSummary, Any] | None:
    flags = [(each, label) for each in columns if not each.missing and (label := _as_flag(each))]
    for each, label in flags:
        if _is_named(each, _OUTCOMES):
            return each, label
    for each in columns:
        if each.kind in (kinds.INTEGER, kinds.NUMBER) and _is_named(each, _RATINGS):
            return each, {"name": each.name, "kind": "regression"}
        if each.kind == kinds.TEXT and 1 < each.distinct <= _MOST_EVENTS and _is_named(each, _EVENTS):
            return each, {"name": each.name, "one_of": sorted(each.counts, key=each.counts.__getitem__)[:-1]}
    return next(((each, label) for each, label in flags if each.distinct == 2), None)


def _as_flag(column: ColumnSummary) -> Any:
    """The label that reads a column of 0 and 1, or of yes and no. None for any other column."""
    if column.kind == kinds.FLAG:
        return column.name
    yes, no = ([each for each in column.counts if each.lower() in words] for words in (_YES, _NO))
    is_flag = column.kind == kinds.TEXT and yes and no and len(yes) + len(no) == column.distinct
    return {"name": column.name, "one_of": sorted(yes)} if is_flag else None


def _is_named(column: ColumnSummary, pattern: str) -> bool:
    return bool(re.search(pattern, column.name.partition(":")[0], re.IGNORECASE))


def _varies(column: ColumnSummary, rows: int) -> bool:
    if column.kind == kinds.OTHER or column.is_unread_number or column.name in (NEGATIVE_RATE, LABEL_DELAY):
        return False
    if rows < _FEWEST_ROWS or column.kind == kinds.VECTOR:
        return column.kind != kinds.EMPTY
    # One that only some rows have, such as an order's number, is often known only after the outcome.
    return column.distinct > 1 and column.missing < 0.9 * rows


def _is_id(column: ColumnSummary, rows: int) -> bool:
    if column.kind == kinds.LIST:
        return True
    is_unique = rows >= _FEWEST_ROWS and column.distinct > 0.98 * (rows - column.missing)
    return column.kind != kinds.TIME and not is_unique and len(column.example) <= _LONGEST_ID
