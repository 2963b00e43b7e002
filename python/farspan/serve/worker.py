"""The engine on a thread of its own. All else here runs on the event loop, so it needs no lock."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from farspan import LLM, Piece, Speeds, _core
from farspan._generation import Reply, log_warnings
from farspan.serve.call import Call
from farspan.serve.errors import ApiError
from farspan.serve.metrics import Metrics

PROGRESS_SECONDS = 10.0  # between the log lines of a prefill

_log = logging.getLogger("farspan")


class Feed:
    """The pieces of one call's choices, as they come."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.unfinished = len(call.choices)
        self._pieces: list[tuple[int, Piece]] = []
        self._error: ApiError | None = None
        self._news = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return not (self.unfinished or self._pieces)

    def add(self, index: int, piece: Piece) -> None:
        self._pieces.append((index, piece))
        self.unfinished -= piece.finish_reason is not None
        if self.call.stream or not self.unfinished:
            self._news.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._news.set()

    async def take(self, timeout: float | None = None) -> list[tuple[int, Piece]]:
        """Empty after `timeout`. Unless the call is streamed, it waits for all of them."""
        timer = None if timeout is None else asyncio.get_running_loop().call_later(timeout, self._news.set)
        await self._news.wait()
        self._news.clear()
        if timer:
            timer.cancel()
        if self._error:
            raise self._error
        pieces, self._pieces = self._pieces, []
        return pieces


@dataclass
class _Route:
    feed: Feed
    index: int
    arrived: float
    logged: float
    last_token: float | None = None


class Worker:
    """Holds at most `max_queue` sequences, running or waiting. A request that is being read counts as one."""

    def __init__(self, llm: LLM, metrics: Metrics, max_queue: int) -> None:
        self._llm = llm
        self._metrics = metrics
        self._max_queue = max_queue
        self._inbox = _core.Inbox(llm._engine)
        self._routes: dict[int, _Route] = {}
        self._arriving = 0
        self._wake = threading.Event()
        self._closed: ApiError | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(
            target=self._step, args=[asyncio.get_running_loop()], name="engine", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            self.close()
            thread.join()

    def close(self) -> None:
        """Ends all requests, and refuses later ones."""
        self._closed = ApiError(503, "the server is stopping")
        self._fail_all(self._closed)
        self._wake.set()

    @contextlib.contextmanager
    def arriving(self) -> Iterator[None]:
        self._require_room(1)
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    @contextlib.contextmanager
    def submit(self, call: Call, arrived: float) -> Iterator[Feed]:
        """All of a call's choices or none. Those unfinished at the end of the block are cancelled."""
        self._require_room(len(call.choices))
        feed, requests = Feed(call), []
        try:
            for index, choice in enumerate(call.choices):
                try:
                    requests.append(
                        self._inbox.submit(choice.prompt, self._llm._engine_params(choice.params))
                    )
                except ValueError as error:
                    raise ApiError.bad_request(error) from None
                self._routes[requests[-1]] = _Route(feed, index, arrived, logged=arrived)
            self._wake.set()
            yield feed
        finally:
            for request in requests:
                self._end(request)

    def _require_room(self, sequences: int) -> None:
        if self._closed:
            raise self._closed
        if sequences > self._max_queue:
            raise ApiError(
                400, f"the request has {sequences} choices, and the queue holds {self._max_queue}", param="n"
            )
        if len(self._routes) + self._arriving + sequences > self._max_queue:
            raise ApiError(
                429,
                f"the queue is full, with its limit of {self._max_queue} sequences; try again later",
                code="queue_full",
            )

    def _end(self, request: int) -> None:
        if self._routes.pop(request, None):
            self._inbox.cancel(request)

    def _step(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._closed:
            self._wake.wait()
            self._wake.clear()
            try:
                start = time.monotonic()
                while updates := self._inbox.collect():
                    end = time.monotonic()
                    loop.call_soon_threadsafe(self._deliver, updates, end - start)
                    log_warnings(self._llm._engine)
                    start = end
            except Exception as error:  # out of memory, say
                _log.exception("farspan: a step failed")
                loop.call_soon_threadsafe(self._fail_all, _failure(error))

    def _fail_all(self, error: ApiError) -> None:
        for request, route in list(self._routes.items()):
            route.feed.fail(error)
            self._end(request)

    def _deliver(self, updates: list[_core.Update], seconds: float) -> None:
        now = time.monotonic()
        computed = generated = 0
        for update in updates:
            if (route := self._routes.get(update.request)) is None:
                continue  # it was cancelled, or is past its stop string
            reply = route.feed.call.choices[route.index].reply
            computed += reply.newly_computed(update)
            generated += update.token is not None
            try:
                self._advance(route, reply, update, now)
            except Exception as error:  # the step's other updates must still arrive
                _log.exception("farspan: %s failed", route.feed.call.id)
                route.feed.fail(_failure(error))
            if reply.finish_reason:
                self._end(update.request)
        speeds = Speeds()
        speeds.add_step(seconds, prompt_tokens=computed, generated_tokens=generated)
        self._metrics.add_step(speeds)

    def _advance(self, route: _Route, reply: Reply, update: _core.Update, now: float) -> None:
        if (piece := reply.add(update)) is not None:
            self._metrics.add_token(
                now - (route.last_token or route.arrived), is_first=route.last_token is None
            )
            route.last_token = now
            route.feed.add(route.index, piece)
        elif reply.error:
            route.feed.fail(ApiError(500, reply.error))
        elif now - route.logged >= PROGRESS_SECONDS:
            route.logged = now
            progress = reply.prompt_tokens_done, reply.prompt_tokens, now - route.arrived
            _log.info("%s: read %d of %d prompt tokens in %.0f s", route.feed.call.id, *progress)


def _failure(error: Exception) -> ApiError:
    return ApiError(500, f"the engine failed: {error!r}")
