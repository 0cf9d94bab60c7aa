"""How a column becomes a target. The label's task, in `tasks`, defines the loss and the prediction."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import RawColumns, escape_braces, show
from monolith_torch.features.columns.values import read_choices, read_flags, read_numbers
from monolith_torch.features.specs import is_finite

BINARY, REGRESSION, MULTICLASS = "binary", "regression", "multiclass"
EXTRA_LOSS = "loss"  # among a model's named outputs
MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Label:
    """A target to predict, and how it is computed from a column.

    Args:
        name: The name of the label in predictions and metrics.
        column: The column to read, by default `name`.
        kind: `binary`, `regression`, `multiclass`, or the kind of a task of your own.
        at_least: Makes a binary label that is 1 where the column is at least this number.
        one_of: Makes a binary label that is 1 where the column has one of these values.
        classes: The values of a multi-class label, from 2 to 100,000, in the order of the model's outputs.
        given: A binary label listed earlier. This label is trained and scored only where that one is 1.
        weight: The factor by which its loss is multiplied.
        optional: Whether a row may lack this label. Such a row counts only for the other labels.

    Raises:
        InputError: If an argument is invalid, or more than one of `at_least`, `one_of` and `classes` is set.
    """

    name: str
    _: KW_ONLY
    column: str = ""
    kind: str = BINARY
    at_least: float | None = None
    one_of: Sequence[Any] | None = None
    classes: Sequence[Any] | None = None
    given: str | None = None
    weight: float = 1.0
    optional: bool = True

    def __post_init__(self) -> None:
        fields = vars(self)
        fields["column"] = self.column or self.name
        names = [self.name, self.column, self.kind, *([] if self.given is None else [self.given])]
        self._require(
            all(isinstance(name, str) and name for name in names), "its name, column, kind and given are text"
        )
        self._require(is_finite(self.weight) and self.weight >= 0, "weight is a number, at least 0")
        self._require(self.at_least is None or is_finite(self.at_least), "at_least is a number")
        self._require(isinstance(self.optional, bool), "optional is true or false")
        fields["weight"] = float(self.weight)
        fields["at_least"] = None if self.at_least is None else float(self.at_least)
        fields["one_of"], fields["classes"] = self._values("one_of"), self._values("classes")
        rules = [rule for rule in ("at_least", "one_of", "classes") if fields[rule] is not None]
        self._require(len(rules) < 2, f"give only one of {' and '.join(rules)}")
        if self.kind == MULTICLASS or self.classes is not None:
            self._require(self.kind not in (BINARY, REGRESSION), 'classes go with kind="multiclass"')
            self._require(
                2 <= len(self.classes or ()) <= MOST_CLASSES,
                f"list its values in `classes`, from 2 to {MOST_CLASSES:,} of them",
            )
        self._require(self.kind != REGRESSION or not rules, "at_least and one_of make a binary label")

    @classmethod
    def of(cls, entry: "str | Mapping[str, Any] | Label") -> "Label":
        """Convert a name or a dict to a `Label`. A plain name is a binary label that every row must have."""
        if isinstance(entry, Label):
            return entry
        if isinstance(entry, str) and entry:
            return cls(entry, optional=False)
        if not isinstance(entry, Mapping) or "name" not in entry:
            raise InputError(f"a label is named by text, or is a Label or a dict with a name, not {entry!r}")
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [key for key in entry if key not in known]:
            raise InputError(
                f"label {entry['name']!r}: no setting {unknown[0]!r}; there are {', '.join(known)}"
            )
        return cls(**entry)

    def to_plain(self) -> str | dict[str, Any]:
        """Return what `of` takes: the name alone, or a dict of the settings that are not the default."""
        if self == Label.of(self.name):
            return self.name
        default = vars(Label(self.name))
        changed = {key: value for key, value in vars(self).items() if value != default[key]}
        return {"name": self.name} | {k: list(v) if isinstance(v, tuple) else v for k, v in changed.items()}

    def __repr__(self) -> str:
        plain = self.to_plain()
        settings = {"optional": False} if isinstance(plain, str) else dict(list(plain.items())[1:])
        return f"Label({', '.join([repr(self.name), *(f'{k}={v!r}' for k, v in settings.items())])})"

    @property
    def is_derived(self) -> bool:
        """Whether `at_least` or `one_of` computes it from its column."""
        return self.at_least is not None or self.one_of is not None

    @property
    def is_binary(self) -> bool:
        return self.kind == BINARY or self.is_derived

    @property
    def reads_text(self) -> bool:
        """Whether its column holds words, in which a point or a comma is no decimal mark."""
        return any(isinstance(value, str) for value in self.classes or self.one_of or ())

    def encode(self, columns: RawColumns, applies: np.ndarray | None = None) -> np.ndarray:
        """Return float32 targets, with a class as its index. They are NaN if missing or outside `applies`."""
        if self.classes is not None:
            targets = read_choices(columns, self.column, self.classes)
            outside = targets < 0 if applies is None else (targets < 0) & applies
            listed = escape_braces(show(list(self.classes)))
            columns.reject(
                self.column, outside, f"{{}} is not among the classes {listed}", columns.column(self.column)
            )
        elif self.one_of is not None:
            targets = np.sign(read_choices(columns, self.column, self.one_of) + 1)
        elif self.at_least is not None:
            numbers = read_numbers(columns, self.column)
            targets = np.where(np.isnan(numbers), np.nan, _reaches(numbers, self.at_least))
        elif self.kind == BINARY:
            targets = read_flags(columns, self.column, optional=self.optional or applies is not None)
        else:
            targets = read_numbers(columns, self.column)
        if not self.optional and (missing := np.isnan(targets)).any():
            missing = missing if applies is None else missing & applies
            columns.reject(self.column, missing, "the label is missing: {}", columns.column(self.column))
        return (targets if applies is None else np.where(applies, targets, np.nan)).astype(np.float32)

    def decode(self, targets: np.ndarray) -> pa.Array:
        """Convert targets back to a column, with a class as its value and null for NaN."""
        values = pa.array(targets, from_pandas=True)
        if self.classes is None:
            return values.cast(pa.int8()) if self.is_binary else values
        is_mixed = len({isinstance(value, str) for value in self.classes}) > 1
        classes = pa.array(list(map(str, self.classes)) if is_mixed else self.classes)
        return classes.take(values.cast(pa.int32()))

    def decoded(self) -> "Label":
        """Return the label that reads the column that `decode` gives."""
        return dataclasses.replace(self, column=self.name, at_least=None, one_of=None)

    def _values(self, setting: str) -> tuple[Any, ...] | None:
        if (values := getattr(self, setting)) is None:
            return None
        is_list = isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping)
        listed = [each.item() if isinstance(each, np.generic) else each for each in values] if is_list else []
        holds = bool(listed) and all(is_finite(each) or (isinstance(each, str) and each) for each in listed)
        self._require(holds, f"{setting} is a list of numbers or text")
        self._require(
            len(set(listed)) == len(set(map(str, listed))) == len(listed), f"{setting} has a value twice"
        )
        # A set's order differs from one process to the next.
        return tuple(sorted(listed, key=str) if isinstance(values, set | frozenset) else listed)

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"label {self.name!r}: {rule}")


def _reaches(numbers: np.ndarray, threshold: float) -> np.ndarray:
    """Compare with the threshold. A float32 column stores 4.1 as slightly less, which must count too."""
    with np.errstate(over="ignore"):
        rounded = float(np.float32(threshold))
    return (numbers >= threshold) | ((numbers == rounded) & (threshold % 1 != 0))


def check_labels(labels: Sequence[Label]) -> None:
    earlier: dict[str, Label] = {}
    for label in labels:
        if label.given is not None and not (label.given in earlier and earlier[label.given].is_binary):
            raise InputError(
                f"label {label.name!r}: given={label.given!r} must name a binary label listed before it"
            )
        earlier[label.name] = label
    if labels and not any(label.weight for label in labels):
        raise InputError("every label has the weight 0, so there is nothing to learn")


def encode_labels(labels: Sequence[Label], columns: RawColumns) -> dict[str, np.ndarray]:
    targets: dict[str, np.ndarray] = {}
    for label in labels:
        targets[label.name] = label.encode(
            columns, None if label.given is None else targets[label.given] == 1
        )
    return targets
