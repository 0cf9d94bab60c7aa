"""The OpenAPI description of the model's routes, which read their requests themselves."""

from typing import Any


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _by_label(value: Any) -> dict[str, Any]:
    nested = {"type": "object", "additionalProperties": value}
    return {"oneOf": [value, nested], "description": "With several labels, one for each prediction_<label>."}


def _json(description: str, schema: Any, **examples: Any) -> dict[str, Any]:
    shown = {name: {"value": example} for name, example in examples.items()}
    content = {"application/json": {"schema": schema, "examples": shown}}
    return {"description": description, "content": content}


_FEATURES = {"type": "object", "additionalProperties": True}
_SCORE = {
    "oneOf": [{"type": "number"}, _list({"type": "number"})],
    "description": "A probability, a number in the label's units, or a probability for each class.",
}
_CLASSES = {
    "type": "object",
    "additionalProperties": _list({"type": ["string", "number", "boolean"]}),
    "description": "For each prediction_<label> that is a list, the class of each of its entries.",
}
_VERSION = {"type": "integer"}
_ERRORS = {
    "400": "The request is malformed. The error names the field.",
    "401": "The bearer token is missing or wrong.",
    "404": "That version is not the one being served.",
    "408": "The request came too slowly.",
    "413": "The body, the batch or the answer is over its limit.",
    "500": "The model failed. The server's log says how.",
    "503": "There is no model yet, a serving shard does not answer, or the server is overloaded.",
}
_REFUSALS = {status: _json(meaning, _object(error={"type": "string"})) for status, meaning in _ERRORS.items()}

PREDICT = {
    "requestBody": {"required": True}
    | _json(
        "`instances` has a record for each row. `inputs` has a list for each field, or one value for all. "
        'A value may be `NaN`, `{"b64": ...}`, or a list of one.',
        {"oneOf": [_object(instances=_list(_FEATURES)), _object(inputs=_FEATURES)]},
        instances={"instances": [{"user_id": 7, "movie_id": 50, "request_id": "r1"}]},
        inputs={"inputs": {"user_id": 7, "movie_id": [50, 181]}},
    ),
    "responses": {
        "200": _json(
            "`predictions` answers `instances`, and `outputs` answers `inputs`.",
            {
                "oneOf": [
                    _object(predictions=_list(_by_label(_SCORE)), version=_VERSION),
                    _object(outputs=_by_label(_list(_SCORE)), version=_VERSION),
                ],
                "properties": {"classes": _CLASSES},
            },
            instances={"predictions": [0.83], "version": 12},
            inputs={"outputs": [0.83, 0.41], "version": 12},
            classes={"outputs": [[0.1, 0.9]], "classes": {"prediction_size": ["S", "L"]}, "version": 12},
        ),
        **_REFUSALS,
    },
}
_ITEMS = _list({"type": ["integer", "string"]})
RECOMMEND = {
    "requestBody": {"required": True}
    | _json(
        "Queries as for `:predict`, or the items to find others like. `exclude` has a list for each.",
        {
            "oneOf": [
                _object(instances=_list(_FEATURES)),
                _object(inputs=_FEATURES),
                _object(similar_to=_ITEMS),
            ],
            "properties": {
                "k": {"type": "integer", "default": 10},
                "exclude": _list(_ITEMS),
                "allowed": _ITEMS,
            },
        },
        instances={"instances": [{"user_id": 7}], "k": 2, "exclude": [[50]]},
        similar={"similar_to": [50], "k": 2},
    ),
    "responses": {
        "200": _json(
            "A list for each query, the best first.",
            _object(items=_list(_ITEMS), scores=_list(_list({"type": "number"})), version=_VERSION),
            found={"items": [[181, 100]], "scores": [[4.1, 3.9]], "version": 12},
        ),
        **_REFUSALS,
    },
}
VERSIONED = {"parameters": [{"name": "version", "in": "path", "required": True, "schema": _VERSION}]}
COMPONENTS = {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}}


def security(token: str | None) -> dict[str, Any]:
    return {"security": [{"token": []}]} if token else {}
