"""A prediction request in TensorFlow Serving's two REST shapes, and its answer."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from monolith_torch.errors import InputError
from monolith_torch.features.cells import BadValueError, show
from monolith_torch.serving.predictor import Predictor

Record = dict[str, Any]

_SPREAD = 4  # values that stand for every row may make a request this many times the largest body


class TooLargeError(InputError):
    """A request is past a limit."""


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    batch: int

    def __post_init__(self) -> None:
        if self.body_bytes < 1 or self.batch < 1:
            raise InputError("max_body_mb and max_batch must be above 0")

    def check_body(self, size: int) -> None:
        if size > self.body_bytes:
            raise TooLargeError(f"the body is over the limit of {self.body_bytes:,} bytes (max_body_mb)")

    def check_rows(self, rows: int, where: str) -> None:
        if rows > self.batch:
            raise TooLargeError(f"{where} has {rows:,} rows, over the limit of {self.batch:,} (max_batch)")


class Query(ABC):
    """`rows` instances, which would take about `size` bytes if each were written out in full."""

    rows: int
    size: int

    @staticmethod
    def parse(body: bytes, limits: Limits) -> "Query":
        try:
            request = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise InputError(f"the body is not JSON: {error}") from None
        if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
            raise InputError('the body must be an object with either "instances" or "inputs"')
        for name in request.keys() - {"instances", "inputs", "signature_name"}:
            raise InputError(f'the body has a field {show(name)}; features go inside "instances" or "inputs"')
        if "instances" in request:
            return _Instances(request["instances"], len(body), limits)
        return _Inputs(request["inputs"], len(body), limits)

    def answer(self, predictor: Predictor) -> Record:
        features = predictor.features
        columns = {name: self._column(name, features.delimiters) for name in features.columns}
        try:
            scores = predictor.predict(columns)
        except BadValueError as error:
            raise InputError(f"{self.path(error.column, error.row)}: {error.reason}") from None
        if len(scores) != self.rows:  # every column that the model reads is shared
            scores = np.repeat(scores, self.rows, axis=0)
        return self._shape(scores, [f"prediction_{label}" for label in features.labels])

    @abstractmethod
    def given(self, name: str) -> dict[int, Any]:
        """The values of a field by row, less those that are absent or null."""

    @abstractmethod
    def records(self) -> Iterator[Record]: ...

    @abstractmethod
    def path(self, name: str, row: int) -> str:
        """Where a value stands in the request."""

    @abstractmethod
    def _column(self, name: str, bags: Collection[str]) -> Any: ...

    @abstractmethod
    def _shape(self, scores: np.ndarray, names: list[str]) -> Record: ...


class _Instances(Query):
    """A record for each row."""

    def __init__(self, instances: Any, size: int, limits: Limits) -> None:
        if not isinstance(instances, list):
            raise InputError(f"instances must be a list of objects, not {show(instances)}")
        limits.check_rows(len(instances), "instances")
        if set(map(type, instances)) - {dict}:
            row = next(row for row, instance in enumerate(instances) if not isinstance(instance, dict))
            raise InputError(f"instances[{row}] must be an object of features, not {show(instances[row])}")
        self._instances, self.rows, self.size = instances, len(instances), size

    def given(self, name: str) -> dict[int, Any]:
        return {row: each[name] for row, each in enumerate(self._instances) if each.get(name) is not None}

    def records(self) -> Iterator[Record]:
        return iter(self._instances)

    def path(self, name: str, row: int) -> str:
        return f"instances[{row}].{name}"

    def _column(self, name: str, bags: Collection[str]) -> Any:
        try:
            return [instance[name] for instance in self._instances]
        except KeyError:
            row = next(row for row, instance in enumerate(self._instances) if name not in instance)
            raise _absent(self.path(name, row)) from None

    def _shape(self, scores: np.ndarray, names: list[str]) -> Record:
        if len(names) == 1:
            return {"predictions": scores}
        return {"predictions": [dict(zip(names, row, strict=True)) for row in scores]}


class _Inputs(Query):
    """A list for each field. A single value, or a list of one list, stands for every row."""

    def __init__(self, inputs: Any, size: int, limits: Limits) -> None:
        if not isinstance(inputs, dict):
            raise InputError(f"inputs must be an object of features, not {show(inputs)}")
        self._inputs = inputs
        self._lists = {name: values for name, values in inputs.items() if not _is_shared(values)}
        self._shared = {
            name: value[0] if isinstance(value, list) else value
            for name, value in inputs.items()
            if name not in self._lists
        }
        first = next(iter(self._lists), None)
        self.rows = 1 if first is None else len(self._lists[first])
        for name, values in self._lists.items():
            limits.check_rows(len(values), f"inputs.{name}")
            if len(values) != self.rows:
                raise InputError(
                    f"inputs.{name} has {len(values)} values, and inputs.{first} has {self.rows}. A bag that "
                    "stands for every row is a list of one list"
                )
        sizes = {name: len(name) + _json_size(value, name) for name, value in self._shared.items()}
        self.size = size + self.rows * (sum(sizes.values()) + sum(map(len, self._lists)))
        if self.size > _SPREAD * limits.body_bytes:
            raise TooLargeError(
                f"inputs come to {self.size:,} bytes when written out for each of {self.rows:,} rows, over "
                f"the limit of {_SPREAD * limits.body_bytes:,} ({_SPREAD} times max_body_mb)"
            )

    def given(self, name: str) -> dict[int, Any]:
        if self._shared.get(name) is not None:
            return dict.fromkeys(range(self.rows), self._shared[name])
        return {row: value for row, value in enumerate(self._lists.get(name, ())) if value is not None}

    def records(self) -> Iterator[Record]:
        for row in range(self.rows):
            yield self._shared | {name: values[row] for name, values in self._lists.items()}

    def path(self, name: str, row: int) -> str:
        return f"inputs.{name}" if name in self._shared else f"inputs.{name}[{row}]"

    def _column(self, name: str, bags: Collection[str]) -> Any:
        if name not in self._inputs:
            raise _absent(f"inputs.{name}")
        if name not in bags and isinstance(self._shared.get(name), list):
            raise InputError(f"inputs.{name} is a list of lists, and the model reads one value for each row")
        return self._inputs[name]

    def _shape(self, scores: np.ndarray, names: list[str]) -> Record:
        return {"outputs": scores if len(names) == 1 else dict(zip(names, scores.T.copy(), strict=True))}


def _is_shared(value: Any) -> bool:
    return not isinstance(value, list) or (len(value) == 1 and isinstance(value[0], list))


def _json_size(value: Any, name: str) -> int:
    try:
        return len(orjson.dumps(value))
    except orjson.JSONEncodeError:
        raise InputError(f"inputs.{name} is nested too deeply") from None


def _absent(path: str) -> InputError:
    return InputError(f"{path} is absent. The model reads it: send null if there is no value")
