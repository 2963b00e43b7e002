"""Runs a request for as long as its client stays, and writes the answer whole or as server-sent events."""

import itertools
import json
import logging
import time
from collections.abc import Sequence

import anyio
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from farspan.serve.call import Call
from farspan.serve.errors import CLIENT_LEFT
from farspan.serve.feed import Feed
from farspan.serve.handler import Handler, Json, Query
from farspan.serve.intake import Intake
from farspan.serve.logs import log_refusal
from farspan.serve.metrics import Metrics
from farspan.serve.sums import BLOCK_BYTES
from farspan.serve.worker import Worker

KEEP_ALIVE_SECONDS = 5.0

_TURN_BYTES = 2**20

# Proxies would otherwise gather the events.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MAX_NOTES_BYTES = 2048

_log = logging.getLogger("farspan")


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """The body is written in ASCII, which can hold even half a surrogate pair."""
    return Response(json.dumps(body), status, headers, "application/json")


def _with_notes(send: Send, notes: Sequence[str]) -> Send:
    """No API has a field for them, so they go in a header, as a JSON list that proxies have room for."""
    sizes = itertools.accumulate(len(json.dumps(note)) for note in notes)
    shown = [note for note, size in zip(notes, sizes, strict=True) if size <= _MAX_NOTES_BYTES]
    others = [f"{len(notes) - len(shown)} more notes are not shown"] * (len(shown) < len(notes))
    header = b"farspan-notes", json.dumps(shown + others).encode()

    async def send_with_notes(message: Message) -> None:
        is_start = message["type"] == "http.response.start"
        await send({**message, "headers": [*message["headers"], header]} if is_start else message)

    return send_with_notes


class Answer(Response):
    def __init__(self, kind: type[Handler], intake: Intake, worker: Worker, metrics: Metrics) -> None:
        super().__init__()
        self._kind, self._intake, self._worker, self._metrics = kind, intake, worker, metrics
        self._status = CLIENT_LEFT

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A refusal is raised before anything is sent."""
        arrived, request = time.monotonic(), Request(scope, receive)
        with self._intake.reservation() as reservation:
            handler = await self._intake.read(request, self._kind, reservation)
            send = _with_notes(send, handler.notes) if handler.notes else send
            if isinstance(handler, Call):
                await self._run(handler, arrived, request, send)
            elif isinstance(handler, Query):
                await _send_body(handler.body, send)

    async def _run(self, call: Call, arrived: float, request: Request, send: Send) -> None:
        with self._worker.submit(call, arrived) as feed:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_leaving, request.receive, tasks.cancel_scope)
                await (self._stream(feed, send) if call.stream else self._whole(feed, request, send))
                tasks.cancel_scope.cancel()
        self._metrics.responses.labels(self._status).inc()
        usage, seconds = call.usage(), time.monotonic() - arrived
        counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        _log.info("%s: %d, %d tokens in (%d cached), %d out, %.1f s", call.id, self._status, *counts, seconds)

    async def _whole(self, feed: Feed, request: Request, send: Send) -> None:
        await feed.wait()
        if error := feed.error:
            self._status = error.status
            log_refusal(request, error)
            await json_response(feed.call.error_body(error), error.status)(
                request.scope, request.receive, send
            )
            return
        await _start_json(feed.held_bytes, send)
        while feed.output.ready_bytes:
            await self._write(feed, send)
        self._status = 200
        await send({"type": "http.response.body"})

    async def _stream(self, feed: Feed, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        while True:
            # Tokens may come and yet give nothing to send, as while they may begin a stop string.
            with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                await feed.wait()
            if not (feed.unfinished or feed.output.ready_bytes):
                break
            await self._write(feed, send)
        self._status = feed.error.status if feed.error else 200
        call = feed.call
        last = b"".join(map(call.frame, call.failure(feed.error))) if feed.error else b""
        await send({"type": "http.response.body", "body": last + call.end_of_stream})

    async def _write(self, feed: Feed, send: Send) -> None:
        """`send` returns without a pause while the client keeps up, and other tasks need their turn."""
        turn = feed.sent_bytes // _TURN_BYTES
        data = self._worker.take(feed) or feed.call.keep_alive()
        await send({"type": "http.response.body", "body": data, "more_body": True})
        if feed.sent_bytes // _TURN_BYTES > turn:
            await anyio.sleep(0)


async def _start_json(size: int, send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _send_body(body: bytes, send: Send) -> None:
    """It goes in blocks, so that the bytes that a client has not read stay in its reservation."""
    await _start_json(len(body), send)
    for start in range(0, len(body), BLOCK_BYTES):
        await send(
            {"type": "http.response.body", "body": body[start : start + BLOCK_BYTES], "more_body": True}
        )
    await send({"type": "http.response.body"})


async def _cancel_on_leaving(receive: Receive, work: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    work.cancel()
