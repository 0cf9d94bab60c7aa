"""A prediction request in TensorFlow Serving's two REST shapes, and its answer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from monolith_torch.data.kafka.records import Record
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.columns.nested import field_of, roots_of
from monolith_torch.features.columns.raw import BadValueError, show
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.serving.http import tensor_json
from monolith_torch.serving.http.limits import RequestLimits, TooLargeError
from monolith_torch.serving.http.model_description import named_classes
from monolith_torch.serving.predictor import Predictor

_SPREAD = 4  # values that stand for every row may make a request this many times the largest body
_LOG_FIELDS = ("request_id", "timestamp")


class Query(ABC):
    """`rows` instances, which would take about `size` bytes if each were written out in full."""

    rows: int
    size: int
    _columns: dict[str, Any]
    _limits: RequestLimits
    _may_hold_bytes: bool

    @staticmethod
    def parse(body: bytes, limits: RequestLimits, columns: Sequence[str] = ()) -> "Query":
        query = Query.of(tensor_json.loads(body), len(body), limits, columns)
        query._may_hold_bytes = tensor_json.may_hold_bytes(body)
        return query

    @staticmethod
    def of(request: Any, size: int, limits: RequestLimits, columns: Sequence[str]) -> "Query":
        """If the model reads just one of `columns`, its values need no name."""
        if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
            raise InputError('the body must be an object with either "instances" or "inputs"')
        for name in request.keys() - {"instances", "inputs", "signature_name"}:
            raise InputError(f'the body has a field {show(name)}; features go inside "instances" or "inputs"')
        only = columns[0] if len(columns) == 1 else None
        if "instances" in request:
            query: Query = _Instances(request["instances"], only, size, limits)
        else:
            query = _Inputs(request["inputs"], only, size, limits)
        query._limits = limits
        return query

    def read(self, features: Features) -> None:
        """Find the columns that the model reads. Call it once, before the methods below."""
        features.past.check_request(self._fields(), features)
        for name in (readable := features.readable_columns(labelled=False)):
            if "." in name:
                self._unnest(name)
        self._squeeze_all(readable, features)
        self._columns = {name: self._column(name) for name in features.columns}
        for name in readable[len(features.columns) :]:
            if self.given(name):
                self._columns[name] = self._optional_column(name)
        for name, delimiter in features.delimiters.items():
            if name in features.id_columns and name in features.columns:
                self._check_bags(name, self._columns[name], delimiter)

    @property
    def columns(self) -> list[str]:
        """Those that `read` has found."""
        return list(self._columns)

    def values(self, name: str) -> list[Any]:
        """One for each row."""
        return self._columns[name]

    def can_be_merged(self, features: Features) -> bool:
        """Whether batching it with others leaves its values unchanged.

        Among text, a bag's -5 would be split at "-".
        """
        kinds = {
            type(value) for name in features.delimiters.keys() & self._columns for value in self.values(name)
        }
        return kinds <= {list, str, type(None)}

    def answer(self, predictor: Predictor, scores: np.ndarray | None) -> Record:
        """The response body. Without `scores`, the query is scored by itself."""
        scores = self._score(predictor) if scores is None else scores
        outputs = predictor.outputs
        return self._shape({output.name: output.of(scores) for output in outputs}) | named_classes(outputs)

    def _score(self, predictor: Predictor) -> np.ndarray:
        features = predictor.features
        try:
            examples = encode(features, self._columns)
        except BadValueError as error:
            raise InputError(f"{self.path(error.column, error.row)}: {error.reason}") from None
        with as_server_error():
            outputs = predictor.outputs
        self._limits.check_answer(self.rows, outputs[-1].columns.stop)
        with as_server_error():
            scores = predictor.predict_encoded(examples)
        # There is one row of scores if every column that the model reads is shared.
        return scores if len(scores) == self.rows else np.repeat(scores, self.rows, axis=0)

    def prepare_for_log(self, features: Features) -> None:
        """After `answer`, give the records the values that were scored, shaped as training reads them."""
        names = {*_LOG_FIELDS, *features.amounts, features.timestamp or "timestamp"}
        self._squeeze_all(names - set(features.readable_columns(labelled=False)), features)
        # The log is JSON, from which bytes would come back as another id.
        for row, record in enumerate(self.records() if self._may_hold_bytes else ()):
            if record.get("request_id") is not None:
                for name in filter(lambda name: _holds_bytes(record[name]), record):
                    raise InputError(
                        f"{self.path(name, row)} is not UTF-8, so the feature log cannot hold it"
                    )

    def _squeeze_all(self, names: Iterable[str], features: Features) -> None:
        for name in names:
            if name not in features.delimiters:
                self._squeeze(name)

    def _check_bags(self, name: str, bags: Any, delimiter: str) -> None:
        for row, bag in enumerate(bags if isinstance(bags, list) else ()):
            if type(bag) is list and len(bag) == 1 and type(bag[0]) is str and delimiter in bag[0]:
                raise InputError(
                    f"{self.path(name, row)}: {show(bag)} may be one id, or several between {delimiter!r}. "
                    "For several, list them or send the bare text; for one, add null to the list"
                )

    @abstractmethod
    def given(self, name: str) -> dict[int, Any]:
        """The values of a field by row, less those that are absent or null."""

    @abstractmethod
    def records(self) -> Iterator[Record]: ...

    @abstractmethod
    def path(self, name: str, row: int) -> str:
        """Where a value stands in the request."""

    @abstractmethod
    def _fields(self) -> list[Record] | Record:
        """The fields as they were sent."""

    @abstractmethod
    def _unnest(self, name: str) -> None:
        """Give a field of an object a place under its dotted name. It is null if the object lacks it."""

    @abstractmethod
    def _squeeze(self, name: str) -> None:
        """Make a field of shape [batch, 1] one of shape [batch]. Any list that is left is refused later."""

    @abstractmethod
    def _column(self, name: str) -> Any: ...

    def _optional_column(self, name: str) -> Any:
        return self._column(name)

    @abstractmethod
    def _shape(self, scores: Mapping[str, np.ndarray]) -> Record: ...


class _Instances(Query):
    """A record for each row."""

    def __init__(self, instances: Any, only: str | None, size: int, limits: RequestLimits) -> None:
        if not isinstance(instances, list):
            raise InputError(f"instances must be a list of objects, not {show(instances)}")
        limits.check_rows(len(instances), "instances")
        if only and not any(isinstance(instance, dict) for instance in instances):
            instances = [{only: value} for value in instances]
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

    def _fields(self) -> list[Record]:
        return self._instances

    def _unnest(self, name: str) -> None:
        roots = roots_of(name)
        for instance in self._instances:
            if name not in instance and any(root in instance for root in roots):
                instance[name] = field_of(instance, name)

    def _squeeze(self, name: str) -> None:
        if _starts_with_list(instance[name] for instance in self._instances if name in instance):
            for instance in self._instances:
                if name in instance:
                    instance[name] = _single(instance[name])

    def _column(self, name: str) -> Any:
        try:
            return list(map(itemgetter(name), self._instances))
        except KeyError:
            row = next(row for row, instance in enumerate(self._instances) if name not in instance)
            raise _absent(self.path(name, row)) from None

    def _optional_column(self, name: str) -> Any:
        return [instance.get(name) for instance in self._instances]

    def _shape(self, scores: Mapping[str, np.ndarray]) -> Record:
        if len(scores) == 1:
            return {"predictions": next(iter(scores.values()))}
        rows = zip(*scores.values(), strict=True)
        return {"predictions": [dict(zip(scores, row, strict=True)) for row in rows]}


class _Inputs(Query):
    """A list for each field. A single value, or a list of one list, stands for every row."""

    def __init__(self, inputs: Any, only: str | None, size: int, limits: RequestLimits) -> None:
        if only and not isinstance(inputs, dict):
            inputs = {only: inputs}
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
                    f"inputs.{name} has {len(values)} values, and inputs.{first} has {self.rows}. To use "
                    "one bag for every row, send a list of one list"
                )
        sizes = {name: len(name) + _json_size(value, name) for name, value in self._shared.items()}
        self.size = size + self.rows * (sum(sizes.values()) + sum(map(len, self._lists)))
        if self.size > _SPREAD * limits.body_bytes:
            raise TooLargeError(
                f"inputs come to {self.size:,} bytes when written out for each of {self.rows:,} rows, over "
                f"the limit of {_SPREAD * limits.body_bytes:,} ({_SPREAD} times max_body_mb)"
            )

    def values(self, name: str) -> list[Any]:
        return [self._shared[name]] * self.rows if name in self._shared else self._lists[name]

    def given(self, name: str) -> dict[int, Any]:
        if self._shared.get(name) is not None:
            return dict.fromkeys(range(self.rows), self._shared[name])
        return {row: value for row, value in enumerate(self._lists.get(name, ())) if value is not None}

    def records(self) -> Iterator[Record]:
        for row in range(self.rows):
            yield self._shared | {name: values[row] for name, values in self._lists.items()}

    def path(self, name: str, row: int) -> str:
        return f"inputs.{name}" if name in self._shared else f"inputs.{name}[{row}]"

    def _fields(self) -> Record:
        return self._inputs

    def _unnest(self, name: str) -> None:
        root = None if name in self._inputs else next((r for r in roots_of(name) if r in self._inputs), None)
        if root is not None and root in self._lists:
            self._inputs[name] = self._lists[name] = [
                field_of({root: each}, name) for each in self._lists[root]
            ]
        elif root is not None:
            self._shared[name] = value = field_of({root: self._shared[root]}, name)
            self._inputs[name] = [value] if isinstance(value, list) else value

    def _squeeze(self, name: str) -> None:
        if isinstance(shared := self._shared.get(name), list):
            if isinstance(value := _single(shared), list):
                raise InputError(f"inputs.{name} is a list of lists, and each row takes one value")
            self._inputs[name] = self._shared[name] = value
        elif _starts_with_list(self._lists.get(name, ())):
            self._inputs[name] = self._lists[name] = list(map(_single, self._lists[name]))

    def _column(self, name: str) -> Any:
        if name not in self._inputs:
            raise _absent(f"inputs.{name}")
        return self._inputs[name]

    def _shape(self, scores: Mapping[str, np.ndarray]) -> Record:
        return {"outputs": next(iter(scores.values())) if len(scores) == 1 else scores}


def encode(features: Features, columns: Mapping[str, Any]) -> pa.Table:
    """Encode the columns. It avoids `features.tabulate`, which would also search for the labels."""
    return features.encode(
        tabulate(columns, columns, features.id_columns, features.delimiters), labelled=False
    )


@contextmanager
def as_server_error() -> Iterator[None]:
    """Turn the model's `InputError`, such as for a wrong output shape, into a 500 instead of a 400."""
    try:
        yield
    except InputError as error:
        raise RuntimeError(str(error)) from error


def _starts_with_list(values: Iterable[Any]) -> bool:
    """Whether the first value is a list. A tensor has one shape, so the others need no check."""
    return isinstance(next((value for value in values if value is not None), None), list)


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _holds_bytes(value: Any) -> bool:
    try:
        orjson.dumps(value)
    except orjson.JSONEncodeError:
        return True
    return False


def _is_shared(value: Any) -> bool:
    return not isinstance(value, list) or (len(value) == 1 and isinstance(value[0], list))


def _json_size(value: Any, name: str) -> int:
    try:
        return len(orjson.dumps(value, default=bytes.hex))
    except orjson.JSONEncodeError:
        raise InputError(f"inputs.{name} is nested too deeply") from None


def _absent(path: str) -> InputError:
    return InputError(f"{path} is absent. The model reads it: send null if there is no value")
