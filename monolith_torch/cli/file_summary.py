"""What `inspect` says of a file, and the command that it suggests."""

import dataclasses
import re
import shlex
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

import pandas as pd

from monolith_torch.cli.arguments import as_typed
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.inspection import columns as kinds
from monolith_torch.data.inspection.columns import ColumnSummary
from monolith_torch.data.inspection.roles import guess_retrieval, guess_roles
from monolith_torch.data.inspection.survey import Survey

_FORMATS = {"text": "delimited text", "json": "JSON", "parquet": "Parquet"}
_SHOWN = 40


def describe(path: str, found: Survey, given: Mapping[str, Any]) -> str:
    """`given` are the user's own options."""
    formats = " and ".join(dict.fromkeys(_FORMATS[file.format] for file in found.files))
    count, roles = len(found.files), guess_roles(found)
    lines = [f"{found.rows:,} row{'s' * (found.rows > 1)} in {count:,} file{'s' * (count > 1)} of {formats}"]
    if found.dialect.names and "names" not in given:
        lines.append("It seems to have no header. Give its columns names of your own in data.names.")
    lines += ["", pd.DataFrame(map(_row, found.columns)).to_string(index=False), ""]
    for time in (each for each in found.columns if each.name == roles.get("timestamp")):
        lines.append(f"Times run from {_time(time.low)} to {_time(time.high)} UTC.")
        if others := time.time_formats[1:]:
            lines.append(f"They could also be read with time_format={' or '.join(map(str, others))}.")
    for column in (each for each in found.columns if each.is_unread_number):
        lines.append(
            f"{column.name!r} seems to hold numbers with commas, and is left out: set data.decimal=, "
            "or data.thousands=, if they are."
        )
    model = []
    if "labels" not in roles and (of_positives := guess_retrieval(roles)):
        lines.append(
            "No column looks like a label, so every row is treated as a positive example for retrieval."
        )
        roles, model = of_positives, ["model=two_tower"]
    elif "labels" not in roles:
        lines.append("No column looks like a label: name one in data.labels.")
    options = {
        each.name: list(value) if isinstance(value, tuple) else value
        for each in dataclasses.fields(Dialect)
        if (value := getattr(found.dialect, each.name)) != each.default
    }
    keys = [f"data.{key}={as_typed(key, value)}" for key, value in ({"path": path} | options | roles).items()]
    command = shlex.join(["monolith-torch", "train", *keys, *model, "run_dir=runs/first"])
    lines += [
        "A command to start from. Leave out any column that is known only after the outcome:",
        "",
        command,
    ]
    return "\n".join(map(_printable, "\n".join(lines).split("\n")))


def _row(column: ColumnSummary) -> dict[str, str]:
    values = column.example if len(column.example) <= _SHOWN else column.example[: _SHOWN - 3] + "..."
    if column.kind in (kinds.FLAG, kinds.INTEGER, kinds.NUMBER):
        values = f"{column.low:.15g} to {column.high:.15g}"
    distinct = (
        ""
        if column.kind in (kinds.VECTOR, kinds.OTHER)
        else f"{'' if column.is_exact else '~'}{column.distinct:,}"
    )
    row = {"column": column.name, "type": column.kind, "distinct": distinct, "missing": f"{column.missing:,}"}
    return {key: _printable(text) for key, text in (row | {"values": values}).items()}


def _time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(0, UTC) + timedelta(seconds=max(seconds, -6e10)):%Y-%m-%d %H:%M:%S}"


def _printable(text: str) -> str:
    """A file's escape codes must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
