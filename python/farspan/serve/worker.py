"""The engine on a thread of its own. All else here runs on the event loop, so it needs no lock."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from farspan import LLM, Speeds, _core
from farspan._generation import log_warnings, newly_computed
from farspan._time_left import TimeLeft
from farspan.serve.call import Call, Progress
from farspan.serve.dispatcher import Dispatcher
from farspan.serve.errors import ApiError
from farspan.serve.feed import Feed, Submission
from farspan.serve.handler import Json
from farspan.serve.metrics import Metrics

PROGRESS_SECONDS = 10.0  # between the log lines of a prefill

_RENDER_SECONDS = 0.05  # how long rendering a step's tokens may block the event loop

_log = logging.getLogger("farspan")
_once = logging.getLogger("farspan.server")


@dataclass(frozen=True)
class Limits:
    queue: int  # sequences that run or wait
    running: int  # sequences that the engine runs at once
    calls: int  # HTTP requests in flight, each of which holds a connection
    answer_bytes: int


class Worker:
    def __init__(self, llm: LLM, metrics: Metrics, limits: Limits) -> None:
        self._llm = llm
        self._metrics = metrics
        self._limits = limits
        self._inbox = _core.Inbox(llm.runner.engine)
        self._wake = threading.Event()
        self._dispatcher = Dispatcher(
            self._inbox, self._wake.set, slots=limits.running, budget=limits.answer_bytes
        )
        self._feeds = self._dispatcher.feeds
        self._is_closed = False
        self._key_cost = llm.runner.key_cost()
        self._busy_seconds = 0.0  # of all steps so far
        self.file_error: OSError | None = None  # of the latest step, as when the weights have been changed
        metrics.watch(
            paused=lambda: sum(len(feed.queued) for feed in self._feeds),
            answer_bytes=lambda: sum(feed.held_bytes for feed in self._feeds),
        )

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        thread = threading.Thread(
            target=self._step, args=[asyncio.get_running_loop()], name="engine", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            self.close()
            await asyncio.to_thread(thread.join)

    def close(self) -> None:
        """Ends all requests, and refuses later ones."""
        self._is_closed = True
        for feed in self._feeds:
            if feed.unfinished:
                self._dispatcher.fail(feed, _stopping())
        self._wake.set()

    @contextlib.contextmanager
    def submit(self, call: Call, arrived: float) -> Iterator[Feed]:
        """Admits all of a call's choices or none. Those unfinished at the end of the block are cancelled."""
        self.require_room(len(call.choices))
        feed = Feed(call, arrived)
        try:
            self._dispatcher.add(feed)
        except ValueError as error:
            raise call.refusal(error) from None
        except (OSError, RuntimeError) as error:
            raise ApiError.engine_failed(error) from None
        try:
            yield feed
        finally:
            self._dispatcher.remove(feed)

    def take(self, feed: Feed) -> bytes:
        """The next bytes of an answer, for its client."""
        data = feed.output.take()
        feed.sent_bytes += len(data)
        if not feed.output.ready_bytes:
            feed.is_unread = False
            if feed.queued:
                self._dispatcher.review_soon()
        return data

    def require_room(self, sequences: int) -> None:
        """Raises unless the queue can take that many. Any thread may ask, since this reads a copy."""
        limit = self._limits.queue
        if self._is_closed:
            raise _stopping()
        if sequences > limit:
            raise ApiError(
                400, f"the request has {sequences} choices, and the queue holds {limit}", param="n"
            )
        held = sum(feed.unfinished for feed in self._feeds.copy())
        left_for_smaller = min(sequences - 1, limit // 8) if held else 0
        if held + sequences + left_for_smaller > limit:
            raise ApiError.busy(f"the queue is full, with its limit of {limit} sequences", "queue_full")
        if len(self._feeds) >= self._limits.calls:
            cause = f"{self._limits.calls} requests are in flight, and more would need more open files"
            raise ApiError.busy(cause, "too_many_connections")

    def _step(self, loop: asyncio.AbstractEventLoop) -> None:
        """The engine is at most one step ahead of the event loop, so that updates cannot pile up."""
        delivery: Future[None] = Future()
        delivery.set_result(None)
        while not self._is_closed:
            self._wake.wait()
            self._wake.clear()
            try:
                start = time.monotonic()
                while updates := self._inbox.collect():
                    seconds, self.file_error = time.monotonic() - start, None
                    delivery.result()
                    delivery = asyncio.run_coroutine_threadsafe(self._deliver(updates, seconds), loop)
                    log_warnings(self._llm.runner.engine)
                    start = time.monotonic()
            except Exception as error:  # out of memory, say
                _once.exception("farspan: a step failed")
                if isinstance(error, OSError):
                    self.file_error = error
                delivery.exception()
                delivery = asyncio.run_coroutine_threadsafe(self._fail_step(error), loop)

    async def _fail_step(self, error: Exception) -> None:
        for feed in self._feeds:
            if feed.submissions:
                self._dispatcher.fail(feed, ApiError.engine_failed(error))

    async def _deliver(self, updates: list[_core.Update], seconds: float) -> None:
        self._dispatcher.note_unread_streams()
        self._busy_seconds += seconds
        computed = generated = 0
        due = time.monotonic() + _RENDER_SECONDS
        for update in updates:
            if (submission := self._dispatcher.submissions.get(update.request)) is None:
                continue  # it was cancelled or paused, or is past its stop string
            new = newly_computed(update, submission.prompt_tokens_done)
            if update.prompt_tokens_done > submission.prompt_tokens_done:
                self._time_prefill(submission, update, seconds)
            submission.prompt_tokens_done, submission.cost = update.prompt_tokens_done, submission.cost + new
            computed, generated = computed + new, generated + (update.token is not None)
            try:
                for event in self._advance(submission, update):
                    submission.feed.add(event)
                    if time.monotonic() > due:
                        await asyncio.sleep(0)
                        due = time.monotonic() + _RENDER_SECONDS
                    self._require_small_answer(submission.feed)
            except ApiError as error:
                self._dispatcher.fail(submission.feed, error.copy())
            except Exception:  # the step's other updates must still arrive
                _once.exception("farspan: an answer could not be written")
                self._dispatcher.fail(submission.feed, ApiError.server_failed())
        self._dispatcher.review_soon()
        speeds = Speeds()
        speeds.add_step(seconds, prompt_tokens=computed, generated_tokens=generated)
        self._metrics.add_step(speeds)

    def _time_prefill(self, submission: Submission, update: _core.Update, step_seconds: float) -> None:
        """The steps that served only others count too, so the time is for the share that it gets."""
        total = len(submission.feed.call.choices[submission.index].prompt)
        done = min(update.prompt_tokens_done, total)
        if submission.time_left is None:
            if done == total:
                submission.seconds_left = 0.0
                return
            submission.time_left = TimeLeft([total], self._key_cost)
            submission.advanced = self._busy_seconds - step_seconds
        submission.time_left.advance(submission.prompt_tokens_done, done, update.cached_tokens)
        submission.seconds_left = submission.time_left.end_step(self._busy_seconds - submission.advanced)
        submission.advanced = self._busy_seconds

    def _require_small_answer(self, feed: Feed) -> None:
        if feed.output.pending_bytes > (limit := self._dispatcher.max_answer_bytes):
            message = (
                f"the answer is over the limit of {limit} bytes; "
                "stream it, or ask for fewer choices, tokens or log-probabilities"
            )
            raise ApiError(400, message, param="stream", code="answer_too_large")

    def _advance(self, submission: Submission, update: _core.Update) -> Iterator[Json]:
        """The choice may be paused between two events, so its state is settled before the first."""
        feed, now = submission.feed, time.monotonic()
        choice = feed.call.choices[submission.index]
        if update.finish_reason == "error":
            if update.failure == _core.Failure.no_token:  # The request's own constraints are at fault.
                choice.reply.add(update)
                raise ApiError(400, choice.reply.error, code="no_token_allowed")
            _once.error("farspan: %s", update.error)
            raise ApiError(500, update.error)
        if is_new := choice.cached_tokens is None:
            choice.cached_tokens = update.cached_tokens
        rows = update.prompt_logprobs
        rows, submission.repeated_rows = (
            rows[submission.repeated_rows :],
            max(submission.repeated_rows - len(rows), 0),
        )
        choice.scored_rows += len(rows)

        piece, is_prefill = None, choice.reply.generated_tokens == 0
        if update.token is None:
            if choice.reply.tally is not None:
                choice.reply.tally.add(update)
            self._log_progress(submission, len(choice.prompt), now)
        elif submission.repeated_tokens:
            if update.token != submission.repeated_tokens.popleft():
                raise ApiError(500, "the answer was paused, and the engine could not repeat its tokens")
        elif (piece := choice.reply.add(update)) is not None:
            piece.logprobs = None if choice.params.logprobs is None else dict(update.logprobs)
            is_first = submission.index not in feed.last_token
            self._metrics.add_token(
                now - feed.last_token.get(submission.index, feed.arrived), is_first=is_first
            )
            feed.last_token[submission.index] = now
            feed.call.last_token_seconds = now - feed.arrived
            feed.call.first_token_seconds = feed.call.first_token_seconds or now - feed.arrived
            submission.generated += 1
            if piece.finish_reason:
                self._dispatcher.end(update.request)
            else:
                self._dispatcher.end_turn_if_due(update.request)

        if is_prefill and feed.call.reports_progress:
            total, cached = len(choice.prompt), choice.cached_tokens or 0
            if is_new:  # Clients measure the speed from where the prefill began.
                yield from feed.call.render_progress(Progress(submission.index, total, cached, cached, 0))
            done, seconds = min(update.prompt_tokens_done, total), now - feed.arrived
            progress = Progress(submission.index, total, cached, done, seconds, submission.seconds_left)
            yield from feed.call.render_progress(progress)
        if rows:
            yield from feed.call.render_rows(submission.index, rows)
        if piece is not None:
            yield from feed.call.render(submission.index, piece)
            if piece.finish_reason:
                choice.reply.constraint = None
                feed.finish_choice()

    def _log_progress(self, submission: Submission, prompt_tokens: int, now: float) -> None:
        feed = submission.feed
        if now - feed.logged >= PROGRESS_SECONDS:
            feed.logged = now
            progress = min(submission.prompt_tokens_done, prompt_tokens), prompt_tokens, now - feed.arrived
            left = "" if submission.seconds_left is None else f", about {submission.seconds_left:.0f} s left"
            _log.info("%s: read %d of %d prompt tokens in %.0f s%s", feed.call.id, *progress, left)


def _stopping() -> ApiError:
    return ApiError(503, "the server is stopping")
