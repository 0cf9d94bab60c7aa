"""A request for recommendations, and its answer."""

import base64
from typing import Any

import numpy as np
import pyarrow as pa

from monolith_torch.data.kafka.records import Record
from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import BadValueError, show
from monolith_torch.features.columns.tabulation import tabulate
from monolith_torch.metrics.top_k import check_k
from monolith_torch.retrieval.item_index import LARGE_INTEGER
from monolith_torch.retrieval.recommender import Recommender
from monolith_torch.serving.http import tensor_json
from monolith_torch.serving.http.limits import RequestLimits
from monolith_torch.serving.http.query import Query

_QUERIES, _OPTIONS = ("instances", "inputs", "similar_to"), ("k", "exclude", "allowed")


def recommendations(body: bytes, recommender: Recommender, limits: RequestLimits) -> Record:
    """`items` and `scores` have a list for each query, the best first."""
    request = tensor_json.loads(body)
    if not isinstance(request, dict) or len(request.keys() & _QUERIES) != 1:
        raise InputError('the body must be an object with one of "instances", "inputs" and "similar_to"')
    for name in request.keys() - {*_QUERIES, *_OPTIONS}:
        raise InputError(
            f"the body has a field {show(name)}; beside the queries there are {', '.join(_OPTIONS)}"
        )
    for name in request.keys() & {"similar_to", "exclude", "allowed"}:
        if not isinstance(request[name], list) and (request[name] is not None or name in _QUERIES):
            raise InputError(f"{name} must be a list, not {show(request[name])}")
    options = {name: request.pop(name) for name in _OPTIONS if name in request}
    check_k(k := options.get("k", 10))
    if "similar_to" in request:
        limits.check_rows(rows := len(request["similar_to"]), "similar_to")
        limits.check_results(rows, k, k)
        return _answer(recommender.recommend(**request, **options), rows, recommender)
    features = recommender.features
    query = Query.of(request, len(body), limits, features.columns)
    limits.check_results(query.rows, k, recommender.depth(k))
    query.read(features)
    columns = {name: query.values(name) for name in query.columns}
    raw = tabulate(columns, columns, features.id_columns, features.delimiters)
    try:
        return _answer(recommender.recommend(raw, **options), query.rows, recommender)
    except BadValueError as error:
        raise InputError(f"{query.path(error.column, error.row)}: {error.reason}") from None


def _answer(found: pa.Table, queries: int, recommender: Recommender) -> Record:
    numbers, _, items, scores = found.columns
    if recommender.index.spelling == LARGE_INTEGER:  # which JavaScript would round
        items = items.cast(pa.large_string())
    listed = list(map(_as_json, items.to_pylist())) if items.type == pa.large_binary() else items.to_pylist()
    bounds, floats = np.searchsorted(numbers.to_numpy(), np.arange(queries + 1)), scores.to_numpy()
    spans = list(map(slice, bounds[:-1], bounds[1:]))
    return {"items": [listed[span] for span in spans], "scores": [floats[span] for span in spans]}


def _as_json(item: bytes) -> Any:
    try:
        return item.decode()
    except UnicodeDecodeError:
        return {"b64": base64.b64encode(item).decode()}
