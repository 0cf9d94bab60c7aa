"""JSON as TensorFlow Serving reads it: with `NaN` and `Infinity`, and with bytes as `{"b64": ...}`."""

import base64
import json
import math
from contextlib import suppress
from typing import Any

import orjson

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import show

# To every feature NaN is a missing value, and null is how the feature log can hold one.
_TOKENS = {"NaN": None, "Infinity": math.inf, "-Infinity": -math.inf}


def loads(body: bytes) -> Any:
    """Base64 gives text where its bytes are UTF-8, which is the same id, and otherwise `bytes`."""
    if not may_hold_bytes(body):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(body)
    try:
        # The slower parser has hooks. Numbers and text are held to the rules of the quick one.
        content = json.loads(
            body.decode(),
            object_hook=_decoded,
            parse_constant=_TOKENS.__getitem__,
            parse_float=orjson.loads,
            parse_int=orjson.loads,
        )
        orjson.dumps(content, default=bytes.hex)
    except InputError:
        raise
    except (ValueError, RecursionError, orjson.JSONEncodeError) as error:
        reason = "it is nested too deeply" if "recursion" in str(error).lower() else error
        raise InputError(f"the body is not JSON: {reason}") from None
    return content


def may_hold_bytes(body: bytes) -> bool:
    return b'"b64"' in body


def _decoded(fields: dict[str, Any]) -> Any:
    if len(fields) != 1 or not isinstance(text := fields.get("b64"), str):
        return fields
    # Some encoders break lines, and some leave out the padding.
    digits = "".join(text.split())
    try:
        data = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise InputError(f'"b64" holds {show(text)}, which is not base64 in the standard alphabet') from None
    with suppress(UnicodeDecodeError):
        return data.decode()
    return data
