"""Runs a call for as long as its client stays, and writes the answer whole or as server-sent events."""

import json
import logging
import time

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from farspan.serve.call import Call, Json
from farspan.serve.errors import CLIENT_LEFT
from farspan.serve.feed import Feed
from farspan.serve.intake import Intake
from farspan.serve.logs import log_refusal
from farspan.serve.metrics import Metrics
from farspan.serve.output import event
from farspan.serve.worker import Worker

KEEP_ALIVE_SECONDS = 5.0

_TURN_BYTES = 2**20

# Proxies would otherwise gather the events.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

_log = logging.getLogger("farspan")


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """The body is written in ASCII, which can hold even half a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


class Answer(Response):
    def __init__(self, kind: type[Call], intake: Intake, worker: Worker, metrics: Metrics) -> None:
        super().__init__()
        self._kind, self._intake, self._worker, self._metrics = kind, intake, worker, metrics
        self._status = CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A refusal is raised before anything is sent."""
        arrived, request = time.monotonic(), Request(scope, receive)
        with self._intake.reservation() as reservation:
            call = await self._intake.read(request, self._kind, reservation)
            with self._worker.submit(call, arrived) as feed:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(_cancel_on_leaving, receive, tasks.cancel_scope)
                    await (self._stream(feed, send) if call.stream else self._whole(feed, request, send))
                    tasks.cancel_scope.cancel()
        self._metrics.responses.labels(self._status).inc()
        usage = call.usage()
        counts = (
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
            usage["completion_tokens"],
        )
        seconds = time.monotonic() - arrived
        _log.info("%s: %d, %d tokens in (%d cached), %d out, %.1f s", call.id, self._status, *counts, seconds)

    async def _whole(self, feed: Feed, request: Request, send: Send) -> None:
        await feed.wait()
        if error := feed.error:
            self._status = error.status
            log_refusal(request, error)
            await json_response(error.body(), error.status)(request.scope, request.receive, send)
            return
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % feed.held_bytes)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        while feed.output.ready_bytes:
            await self._write(feed, send)
        self._status = 200
        await send({"type": "http.response.body"})

    async def _stream(self, feed: Feed, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            # Tokens may come and yet give nothing to send, as within a tool call.
            with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                await feed.wait()
            if not (feed.unfinished or feed.output.ready_bytes):
                break
            await self._write(feed, send)
        self._status = feed.error.status if feed.error else 200
        last = event(feed.error.body()) if feed.error else b""
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})

    async def _write(self, feed: Feed, send: Send) -> None:
        """`send` returns without a pause while the client keeps up, and other tasks need their turn."""
        turn = feed.sent_bytes // _TURN_BYTES
        data = self._worker.take(feed) or b": keep-alive\n\n"
        await send({"type": "http.response.body", "body": data, "more_body": True})
        if feed.sent_bytes // _TURN_BYTES > turn:
            await anyio.sleep(0)


async def _cancel_on_leaving(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()
