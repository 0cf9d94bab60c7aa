"""The HTTP routes, as an ASGI application."""

import asyncio
import logging
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from monolith_torch.errors import InputError
from monolith_torch.features.columns.raw import show
from monolith_torch.serving.http import model_description, openapi
from monolith_torch.serving.http.feature_log import FeatureLog
from monolith_torch.serving.http.limits import RequestLimits, TooLargeError
from monolith_torch.serving.http.metrics import ServerMetrics
from monolith_torch.serving.http.query import as_server_error
from monolith_torch.serving.http.scorer import Scorer
from monolith_torch.serving.predictor import Predictor
from monolith_torch.serving.replica.replica import NoModelError
from monolith_torch.serving.replica.served_replica import ServedReplica
from monolith_torch.serving.replica.version import Version

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 2


def create_app(
    name: str,
    replica: ServedReplica,
    metrics: ServerMetrics,
    log: FeatureLog | None,
    limits: RequestLimits,
    token: str | None,
) -> ASGIApp:
    app = FastAPI(title="monolith_torch", version=metadata.version("monolith-torch"), redoc_url=None)
    scorer = Scorer(replica, log, limits)
    model = f"/v1/models/{name}"

    def check_version(request: Request, served: Version) -> None:
        asked = request.path_params.get("version")
        if asked is not None and asked.lstrip("0") != str(served.number).lstrip("0"):
            raise HTTPException(
                404, f"{name} has no version {show(asked)}: only its newest is served, now {served.number}"
            )

    def ready() -> tuple[Version, Predictor]:
        version, predictor, _ = replica.loaded
        if not replica.is_ready:
            raise NoModelError("the model is warming up")
        return version, predictor

    def is_authorized(request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        return not token or (
            scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), token.encode())
        )

    def authorize(request: Request) -> None:
        if not is_authorized(request):
            raise HTTPException(401, "this needs the server's bearer token", {"WWW-Authenticate": "Bearer"})

    async def predict(request: Request) -> Response:
        """The prediction for each label, from raw feature values. All rows see one version of the model."""
        return await answer(request, recommends=False)

    async def recommend(request: Request) -> Response:
        """The best k items of a retrieval model's catalogue for each query, or those most like an item."""
        return await answer(request, recommends=True)

    async def answer(request: Request, recommends: bool) -> Response:
        started, body = time.perf_counter(), None
        try:
            authorize(request)
            body = await _read_body(request, limits)
            response = _json(200, await scorer.score(body, partial(check_version, request), recommends))
        except Exception as error:
            response = _refusal(error)
            response = response if body is not None else _BeforeTheBody(response)
        metrics.observe(response.status_code, time.perf_counter() - started)
        return response

    async def model_status(request: Request) -> Response:
        """The version that is being served, and 503 until there is one."""
        version, _ = ready()
        check_version(request, version)
        return _json(200, model_description.status(version.number))

    async def model_metadata(request: Request) -> Response:
        """The name, type and shape of each input and output."""
        authorize(request)
        version, predictor = ready()
        check_version(request, version)
        with as_server_error():
            return _json(200, model_description.metadata(name, version.number, predictor))

    for path, described in (model, {}), (f"{model}/versions/{{version}}", openapi.VERSIONED):
        guarded = described | openapi.security(token)
        app.post(f"{path}:predict", openapi_extra=guarded | openapi.PREDICT)(predict)
        app.post(f"{path}:recommend", openapi_extra=guarded | openapi.RECOMMEND)(recommend)
        app.get(path, openapi_extra=described)(model_status)
        app.get(f"{path}/metadata", openapi_extra=guarded)(model_metadata)

    @app.get("/healthz")
    async def health(request: Request) -> Response:
        """200 once there is a model to serve, however old or held, and 503 until then."""
        version, _ = ready()
        body = {"status": "held" if version.hold else "ok", "version": version.number, "step": version.step}
        # The reason has the names of features, and figures of the traffic.
        return _json(
            200, body | {"reason": version.hold} if version.hold and is_authorized(request) else body
        )

    @app.get("/metrics", response_class=Response, openapi_extra=openapi.security(token))
    async def prometheus(request: Request) -> Response:
        """Latency, version, staleness and unknown ids, in Prometheus's text format."""
        authorize(request)
        return Response(metrics.to_text(), media_type=CONTENT_TYPE_LATEST)

    @app.api_route("/v1/models/{rest:path}", methods=["GET", "POST"], include_in_schema=False)
    async def unknown(request: Request, rest: str) -> Response:
        error = (
            f"there is no {request.method} for {show(rest)}. The model is {name} (model_name), with "
            f"POST {model}:predict or :recommend, GET {model} and GET {model}/metadata"
        )
        return _BeforeTheBody(_json(404, {"error": error}))

    for kind in (HTTPException, InputError, RuntimeError):
        app.add_exception_handler(kind, lambda _, error: _refusal(error))
    app.openapi()["components"] = openapi.COMPONENTS

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        """FastAPI's layers would cost a small request more than its share of the model."""
        is_predict = scope["method"] == "POST" and scope["path"] == f"{model}:predict"
        respond = await predict(Request(scope, receive)) if is_predict else app
        await respond(scope, receive, send)

    return dispatch


async def _read_body(request: Request, limits: RequestLimits) -> bytes:
    limits.check_body(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        limits.check_body(len(body))
    return bytes(body)


class _BeforeTheBody(Response):
    """A response that is sent at once, and then drains the request, so that the client can read it."""

    def __init__(self, answer: Response) -> None:
        super().__init__(answer.body, answer.status_code, answer.headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self.body, "more_body": True})
        with suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while (await receive()).get("more_body"):
                    pass
        await send({"type": "http.response.body"})


def _refusal(error: Exception) -> Response:
    match error:
        case HTTPException():
            return _json(error.status_code, {"error": error.detail}, error.headers)
        case TooLargeError():
            return _json(413, {"error": str(error)})
        case NoModelError() | ConnectionError():
            return _json(503, {"error": str(error)})
        case InputError() | ClientDisconnect():
            return _json(400, {"error": str(error)})
    logger.error("The model failed on a request.", exc_info=error)
    return _json(500, {"error": "the model failed: see the server's log"})


def _json(status: int, content: Mapping[str, Any], headers: Mapping[str, str] | None = None) -> Response:
    text = orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(text, status, headers, "application/json")
