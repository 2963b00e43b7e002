"""The routes, and what guards them."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from farspan.serve.answer import Answer, json_response
from farspan.serve.chat import ChatCompletion
from farspan.serve.completions import Completion
from farspan.serve.connections import max_connections
from farspan.serve.errors import CLIENT_LEFT, ApiError
from farspan.serve.handler import Handler, Json
from farspan.serve.intake import Intake
from farspan.serve.keys import Keys
from farspan.serve.logs import log_refusal
from farspan.serve.messages.route import CountTokens, Message
from farspan.serve.metrics import Metrics
from farspan.serve.model import ServedModel
from farspan.serve.origins import Origins
from farspan.serve.page.files import PageFiles
from farspan.serve.responses.route import InputTokens, ModelResponse
from farspan.serve.tokens import ChatInputTokens, Detokenize, Tokenize
from farspan.serve.worker import Limits, Worker

# These take a POST. llama.cpp's clients may leave /v1 out.
ROUTES: dict[str, type[Handler]] = {
    "/v1/chat/completions": ChatCompletion,
    "/chat/completions": ChatCompletion,
    "/v1/chat/completions/input_tokens": ChatInputTokens,
    "/chat/completions/input_tokens": ChatInputTokens,
    "/v1/completions": Completion,
    "/v1/responses": ModelResponse,
    "/responses": ModelResponse,
    "/v1/responses/input_tokens": InputTokens,
    "/v1/messages": Message,
    "/v1/messages/count_tokens": CountTokens,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}

MIN_BUDGET = 128 * 2**20

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(frozen=True)
class Guards:
    api_keys: Sequence[str] = ()
    max_body: int = 64 * 2**20
    max_queue: int = 2048
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()

    @property
    def budget(self) -> int:
        """The memory for all bodies and prompts together, in bytes. Answers have another budget as large."""
        return max(2 * self.max_body, MIN_BUDGET)


def create_app(model: ServedModel, guards: Guards, max_num_seqs: int = 64) -> FastAPI:
    metrics = Metrics(model.llm)
    page = PageFiles()
    origins = Origins(
        guards.allowed_origins, guards.allowed_hosts, has_keys=bool(guards.api_keys), public_paths=page.paths
    )
    keys = Keys(guards.api_keys)
    model.stored.sole_key_id = keys.sole_id
    connections = max_connections(guards.max_queue)
    # The connections that calls cannot take are for /health and for refusals.
    limits = Limits(guards.max_queue, max_num_seqs, connections * 7 // 8, guards.budget)
    worker = Worker(model.llm, metrics, limits)
    intake = Intake(model, guards.max_body, guards.budget, worker.require_room)
    metrics.watch(request_bytes=lambda: intake.held_bytes)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(intake):
            async with worker.running():
                yield

    async def require_key(request: Request) -> None:
        request.state.key_id = keys.identify(request.headers)

    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_api_error(request, error)
        metrics.responses.labels(refusal.status).inc()
        log_refusal(request, refusal)
        return json_response(
            error_body(request.scope["path"], refusal), refusal.status, _HEADERS.get(refusal.status)
        )

    def keep_pages_out(app: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = origins.refusal(Request(scope)) if scope["type"] == "http" else None
            respond = await refuse(Request(scope), refusal) if refusal else app
            await respond(scope, receive, send)

        return guarded

    keyed = APIRouter(dependencies=[Depends(require_key)])

    def add_route(path: str, kind: type[Handler]) -> None:
        @keyed.post(path)
        async def post() -> Response:
            return Answer(kind, intake, worker, metrics)

    for path, handler in ROUTES.items():
        add_route(path, handler)

    @keyed.get("/models")
    @keyed.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": list(map(model.card, model.names))})

    @keyed.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        return json_response(model.card(name))

    # These two read the disk, so they run on a thread.
    @keyed.get("/v1/files")
    def list_files(request: Request) -> Response:
        cards = model.stored.cards(request.state.key_id)
        return json_response({"object": "list", "data": cards, "has_more": False})

    @keyed.get("/v1/files/{name:path}")
    def show_file(name: str, request: Request) -> Response:
        return json_response(model.stored.card(name, request.state.key_id))

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(keyed)
    app.state.worker, app.state.max_connections = worker, connections

    @app.get("/health")
    async def health() -> Response:
        try:
            model.llm.stats()
        except (OSError, RuntimeError) as error:  # a rank has died, and only a restart helps
            raise ApiError(503, str(error)) from None
        if worker.file_error:
            raise ApiError(503, str(worker.file_error))
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.page(), media_type=CONTENT_TYPE_LATEST)

    for path in page.paths:
        app.add_route(path, page.respond)

    for kind in (ApiError, HTTPException, ClientDisconnect, MemoryError, Exception):
        app.add_exception_handler(kind, refuse)
    if origins.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins.origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.add_middleware(keep_pages_out)
    return app


def error_body(path: str, error: ApiError) -> Json:
    """An unknown path below a route is refused in that route's shape."""
    kinds = (kind for route, kind in ROUTES.items() if f"{path}/".startswith(f"{route}/"))
    return next(kinds, Handler).error_body(error)


def _as_api_error(request: Request, error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:200]}")
    if isinstance(error, ClientDisconnect):
        return ApiError(CLIENT_LEFT, "the client left")
    if isinstance(error, MemoryError):
        return ApiError.busy("the server has no memory left for this request", "memory_full")
    return ApiError.server_failed()
