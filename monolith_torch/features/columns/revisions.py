"""The examples of `join emit=early`, which emits a request at once and again whenever its labels change.

Each revision carries the values that it replaces. Any sum over examples subtracts those, and so ends up as
if there were one example for each request. docs/formats.md lists the fields.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.columns.kept import from_bytes, to_bytes
from monolith_torch.features.columns.raw import RawColumns
from monolith_torch.features.columns.values import parse_numbers, plain, read_numbers
from monolith_torch.features.labels import Label, encode_labels
from monolith_torch.features.ragged import offsets_of, one_array

REQUEST_HASH, LABEL_REVISION, LABEL_WINDOW = "request_hash", "label_revision", "label_window"
REVISIONS = "example:revisions"  # the encoded column of these fields, present only after an early join
HASHES = 2**53  # so that a hash is exact as a float
_FIELDS = (REQUEST_HASH, LABEL_REVISION, LABEL_WINDOW)


def replaced_name(column: str) -> str:
    return f"replaced_{column}"


def revision_columns(label_columns: Iterable[str]) -> list[str]:
    return [*_FIELDS, *map(replaced_name, label_columns)]


def of_revisions(columns: Collection[str]) -> list[str]:
    """Those of a file's columns that an early join has written."""
    return revision_columns(columns) if all(name in columns for name in _FIELDS) else []


def check_emit(emit: str) -> None:
    if emit not in ("window", "early"):
        raise InputError(f"emit={emit} must be window or early")


def are_sampled(requests: np.ndarray, rates: np.ndarray | float) -> np.ndarray:
    """Whether negative sampling keeps each request. Only the hash decides, so training can repeat it."""
    return requests < np.float32(rates).astype(np.float64) * HASHES


@dataclass(frozen=True)
class Revisions:
    """The revision fields of each example, as float64. A normal example has the request -1 and the number 0.

    Args:
        requests: The hash of its request.
        numbers: 0 for a request's first example, and counting up for each revision.
        windows: The seconds for which its labels could still change.
        labels: The labels that it replaces, or else its own.
        amounts: The summed columns that it replaces, or else its own. The last one is the weight.
        are_replaced: Whether these belong to the batch of replaced examples, which is to be subtracted.
    """

    requests: np.ndarray
    numbers: np.ndarray
    windows: np.ndarray
    labels: np.ndarray
    amounts: np.ndarray
    are_replaced: bool = False

    @classmethod
    def of(cls, examples: pa.Table, labels: np.ndarray, amounts: np.ndarray) -> "Revisions | None":
        """`labels` and `amounts` are the examples' own, with a column for each."""
        if (found := _stored(examples)) is None:
            return None
        is_early, stored = found
        rows = np.column_stack([np.tile([-1.0, 0, 0], (len(examples), 1)), labels, amounts])
        rows[is_early, : len(_FIELDS)] = stored[:, : len(_FIELDS)]
        rows[rows[:, 1] > 0] = stored[stored[:, 1] > 0]
        heads, *others = np.split(rows, [len(_FIELDS), len(_FIELDS) + labels.shape[1]], axis=1)
        return cls(*heads.T, *others)

    def to_arrow(self) -> pa.Array:
        rows = np.column_stack([self.requests, self.numbers, self.windows, self.labels, self.amounts])
        is_early = self.requests >= 0
        return from_bytes(rows[is_early].view(np.uint8).ravel(), offsets_of(is_early) * 8 * rows.shape[1])


def requests_of(examples: pa.Table) -> np.ndarray:
    """Return the request hash of each encoded example, or -1 if it was not emitted early."""
    return _field(examples, 0)


def are_revised(examples: pa.Table) -> np.ndarray:
    return _field(examples, 1) > 0


def read_revisions(
    columns: RawColumns, labels: Sequence[Label], amounts: Sequence[str], weight: str | None
) -> pa.Array | None:
    """Encode the revision fields, or return None if no row comes from an early join."""
    if not all(name in columns for name in _FIELDS):
        return None
    requests, numbers, windows = (_read(columns, name) for name in _FIELDS)
    requests[np.isnan(requests + numbers + windows)] = -1
    if not (requests >= 0).any():
        return None
    before = [
        dataclasses.replace(label, column=replaced_name(label.column), optional=True) for label in labels
    ]
    for label in before:
        if label.column not in columns:
            columns.raw = columns.raw.append_column(label.column, pa.nulls(len(columns)))
    targets = encode_labels(before, columns)
    for label in labels:
        bad = (requests >= 0) & (numbers > 0) & np.isnan(targets[label.name])
        if not (label.optional or label.given):
            reason = f"it revises a label, and lacks {replaced_name(label.column)}: {{}}"
            columns.reject(label.column, bad, reason, columns.column(LABEL_REVISION))

    def amount(name: str) -> np.ndarray:
        """Actions may have filled its column too."""
        return np.nan_to_num(
            read_numbers(columns, replaced_name(name) if replaced_name(name) in columns else name)
        )

    sums = [*map(amount, amounts), amount(weight) if weight else np.ones(len(columns))]
    replaced, summed = (
        np.reshape(each, (len(each), len(columns))).T for each in (list(targets.values()), sums)
    )
    return Revisions(requests, numbers, windows, replaced, summed).to_arrow()


def _read(columns: RawColumns, name: str) -> np.ndarray:
    values = plain(columns.column(name))
    numbers, unreadable = parse_numbers(values)
    bad = unreadable | (numbers < 0) | (numbers >= HASHES)
    columns.reject(name, bad, "it is a number from 0 to 2^53, not {}", values)
    return np.where(bad, np.nan, numbers).astype(np.float64)


def _field(examples: pa.Table, place: int) -> np.ndarray:
    values = np.full(len(examples), -1.0)
    if found := _stored(examples):
        values[found[0]] = found[1][:, place]
    return values


def _stored(examples: pa.Table) -> tuple[np.ndarray, np.ndarray] | None:
    """Which examples left early, and a row for each of those."""
    if not examples.schema.get_all_field_indices(REVISIONS):
        return None
    data, offsets = to_bytes(one_array(examples[REVISIONS]).fill_null(b""))
    is_early = np.diff(offsets) > 0
    return (is_early, data.view(np.float64).reshape(is_early.sum(), -1)) if len(data) else None
