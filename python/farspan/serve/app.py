"""The routes, and what guards them."""

import contextlib
import hmac
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from farspan.serve.answer import CLIENT_LEFT, Answer, json_response
from farspan.serve.call import Call
from farspan.serve.chat import ChatCompletion
from farspan.serve.completions import Completion
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields
from farspan.serve.metrics import Metrics
from farspan.serve.model import ServedModel
from farspan.serve.worker import Worker

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Guards:
    api_key: str | None = None
    max_body: int = 64 * 2**20
    max_queue: int = 2048
    allowed_origins: Sequence[str] = ()


def create_app(model: ServedModel, guards: Guards) -> FastAPI:
    metrics = Metrics(model.llm)
    worker = Worker(model.llm, metrics, guards.max_queue)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker.running():
            yield

    async def require_key(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        if guards.api_key and not hmac.compare_digest(given, guards.api_key.encode()):
            raise ApiError(
                401,
                "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'",
                code="invalid_api_key",
            )

    async def answer(request: Request, kind: type[Call]) -> Response:
        arrived = time.monotonic()
        with worker.arriving():
            body = await _read_body(request, guards.max_body)
            try:
                call = await run_in_threadpool(lambda: kind(model, Fields.parse(body)))
            except ValueError as error:
                raise ApiError.bad_request(error) from None
        return Answer(call, worker, metrics, arrived)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_api_error(request, error)
        metrics.responses.labels(refusal.status).inc()
        return json_response(refusal.body(), refusal.status, _HEADERS.get(refusal.status))

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(require_key)])

    @v1.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatCompletion)

    @v1.post("/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, Completion)

    @v1.get("/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(model.card, model.names))})

    @v1.get("/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response(model.card(name))

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(v1)
    app.state.worker = worker

    @app.get("/health")
    async def health() -> Response:
        try:
            model.llm.stats()
        except RuntimeError as error:  # a rank has died, and only a restart helps
            raise ApiError(503, str(error)) from None
        return json_response({"status": "ok"})

    @app.get("/metrics")
    def show_metrics() -> Response:
        return Response(metrics.page(), media_type=CONTENT_TYPE_LATEST)

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    if guards.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=guards.allowed_origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = ApiError(
        413, f"the body is over the limit of {limit} bytes, which --max-body sets", code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    if isinstance(error, ClientDisconnect):
        return ApiError(CLIENT_LEFT, "the client left")
    return ApiError(500, "the server failed; its log has the cause")
