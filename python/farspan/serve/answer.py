"""Runs a call for as long as its client stays, and writes the answer whole or as server-sent events."""

import json
import logging
import time
from collections.abc import AsyncIterator

import anyio
from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from farspan.serve.call import Call, Json
from farspan.serve.errors import ApiError
from farspan.serve.metrics import Metrics
from farspan.serve.worker import Feed, Worker

KEEP_ALIVE_SECONDS = 5.0
CLIENT_LEFT = 499

# Proxies would otherwise gather the events.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_log = logging.getLogger("farspan")


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, which can hold even half a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


class Answer(Response):
    def __init__(self, call: Call, worker: Worker, metrics: Metrics, arrived: float) -> None:
        super().__init__()
        self._call, self._worker, self._metrics, self._arrived = call, worker, metrics, arrived
        self._status = CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A refusal is raised here, before anything is sent.
        with self._worker.submit(self._call, self._arrived) as feed:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_leaving, receive, tasks.cancel_scope)
                if self._call.stream:
                    await self._stream(feed, send)
                else:
                    await (await self._whole(feed))(scope, receive, send)
                tasks.cancel_scope.cancel()
        self._metrics.responses.labels(self._status).inc()
        usage = self._call.usage()
        counts = (
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
        )
        seconds = time.monotonic() - self._arrived
        _log.info(
            "%s: %d, %d tokens in (%d cached), %d out, %.1f s", self._call.id, self._status, *counts, seconds
        )

    async def _whole(self, feed: Feed) -> Response:
        try:
            pieces = await feed.take()
            response = await run_in_threadpool(lambda: json_response(self._call.whole(pieces)))
        except ApiError as error:
            response = json_response(error.body(), error.status)
        self._status = response.status_code
        return response

    async def _stream(self, feed: Feed, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for events in self._events(feed):
            await send({"type": "http.response.body", "body": events.encode(), "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self, feed: Feed) -> AsyncIterator[str]:
        call = self._call

        def events_of(parts: list[Json]) -> str:
            return "".join(_event(call.chunk([part])) for part in parts)

        yield events_of(call.opening())
        due = time.monotonic() + KEEP_ALIVE_SECONDS
        try:
            while not feed.is_over:
                pieces = await feed.take(due - time.monotonic())
                parts = (
                    await run_in_threadpool(call.render, pieces)
                    if call.is_slow_to_render
                    else call.render(pieces)
                )
                # Tokens may come and yet give nothing to send, as within a tool call.
                if parts or time.monotonic() >= due:
                    yield events_of(parts) or ": keep-alive\n\n"
                    due = time.monotonic() + KEEP_ALIVE_SECONDS
        except ApiError as error:
            self._status = error.status
            yield _event(error.body())
            return
        self._status = 200
        if call.include_usage:
            yield _event(call.chunk([], call.usage()))


async def _cancel_on_leaving(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()
