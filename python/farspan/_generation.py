"""Requests in flight: the engine's updates become pieces of text, and those an output."""

import itertools
import logging
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from farspan import _core
from farspan._outputs import FinishReason, Logprobs, Origin, Output
from farspan._progress import Progress, Speeds
from farspan._sampling import SamplingParams, stop_strings
from farspan._text.replies.text import ReplyText
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.markers import NO_TOKENS
from farspan._time_left import TimeLeft

if TYPE_CHECKING:
    from farspan._documents.sources.finder import SourceTally
    from farspan._text.constraints.constraint import Constraint


class RequestError(Exception):
    """A running request failed. The call's other requests have run to their ends."""

    outputs: list[Output]


class CacheError(RequestError, OSError):
    """The request's cache fitted nowhere."""


class NonFiniteError(RequestError, ValueError):
    """The request met a NaN or an infinity."""


class ConstraintError(RequestError, ValueError):
    """The request's constraints left no token to choose."""


_ERROR_TYPES: dict[_core.Failure, type[RequestError]] = {
    _core.Failure.cache: CacheError,
    _core.Failure.non_finite: NonFiniteError,
    _core.Failure.no_token: ConstraintError,
}


def log_warnings(engine: _core.Engine) -> None:
    for warning in engine.take_warnings():
        logging.getLogger("farspan").warning("farspan: %s", warning)


class Piece(str):
    """The text that one token adds, which is empty while a character or a stop string is undecided."""

    token_id: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    _marked: str | None = None  # the text with its control tokens marked, if it has any


def marked_text(piece: Piece) -> str:
    """A piece's text in which control tokens can be told from their spelling, for the parser of replies."""
    return piece._marked or str(piece)


def newly_computed(update: _core.Update, done_before: int) -> int:
    """How many prompt tokens an update adds to `done_before`, without those from the prefix cache."""
    return max(update.prompt_tokens_done - max(done_before, update.cached_tokens), 0)


class Reply:
    """Gathers the updates of one request."""

    def __init__(
        self,
        prompt: Sequence[int],
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        shown_tokens: Collection[int] = (),
    ) -> None:
        stops = stop_strings(params)
        if stops and tokenizer is None:
            raise ValueError(
                "stop needs a tokenizer, and the model has no tokenizer.json or vocabulary; "
                "use stop_token_ids"
            )
        self._text = None
        self._control = NO_TOKENS
        if tokenizer is not None:
            skips = params.skip_special_tokens
            self._text = ReplyText(
                tokenizer,
                prompt,
                stops,
                skip_special_tokens=skips,
                shown_tokens=shown_tokens,
                keeps_stop=params.include_stop_str_in_output,
            )
            self._control = tokenizer.vocabulary.control
        # If set, it is given the marked text of each piece, and ends the reply by returning True.
        self.is_complete: Callable[[str], bool] | None = None
        self.constraint: Constraint | None = None  # The engine asks it for as long as this keeps it.
        self.tally: SourceTally | None = None
        self.origin: Origin | None = None  # The choices of one prompt have the same.
        self._min_tokens, self._stop_token_ids = params.min_tokens, params.stop_token_ids or ()
        self._keeps_stop = params.include_stop_str_in_output
        self._texts: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[Logprobs] | None = (
            [] if params.logprobs is not None or params.logprob_token_ids else None
        )
        # Nothing predicts the first token.
        self._prompt_logprobs: list[Logprobs | None] | None = (
            None if params.prompt_logprobs is None else [None]
        )
        self.prompt_tokens = len(prompt)
        self.prompt_tokens_done = 0
        self.cached_tokens = 0
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the stop string or the stop token, unless that is EOS
        self.error = ""
        self.error_type: type[RequestError] = CacheError

    @property
    def generated_tokens(self) -> int:
        return len(self._token_ids)

    def add(self, update: _core.Update) -> Piece | None:
        if update.finish_reason == "error":
            self.finish_reason, self.error = "error", update.error
            self.error_type = _ERROR_TYPES[update.failure]
            if self.constraint is not None and self.constraint.error:
                self.error = (
                    f"the request failed, because its grammar is too complex: {self.constraint.error}"
                )
            return None
        self.prompt_tokens_done = update.prompt_tokens_done
        self.cached_tokens = update.cached_tokens
        if self._prompt_logprobs is not None:
            self._prompt_logprobs.extend(map(dict, update.prompt_logprobs))
        if self.tally is not None:
            self.tally.add(update)
        if update.token is None:
            return None
        marked, stops = self._text_of(update.token, update.finish_reason)
        self.finish_reason = "stop" if stops else update.finish_reason
        if self._text is not None and stops:
            self.stop_reason = self._text.stop_string or None
        elif update.finish_reason == "stop" and update.token in self._stop_token_ids:
            self.stop_reason = update.token
        text = self._control.unmark(marked)
        self._texts.append(text)
        self._token_ids.append(update.token)

        piece = Piece(text)
        if marked != text:
            piece._marked = marked
        piece.token_id, piece.logprobs, piece.finish_reason = update.token, None, self.finish_reason
        if self._logprobs is not None:
            piece.logprobs = dict(update.logprobs)
            self._logprobs.append(piece.logprobs)
        return piece

    def fields(self) -> dict[str, Any]:
        """The keys of an Output."""
        return {
            "text": "".join(self._texts),
            "token_ids": self._token_ids.copy(),
            "finish_reason": self.finish_reason,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "logprobs": None if self._logprobs is None else self._logprobs.copy(),
            "prompt_logprobs": None if self._prompt_logprobs is None else self._prompt_logprobs.copy(),
            **({} if self.tally is None else {"sources": self.tally.sources()}),
        }

    def _text_of(self, token: int, finish_reason: FinishReason | None) -> tuple[str, bool]:
        """The marked text that a token adds, and whether the text ends the reply."""
        if self._text is None:
            return "", False
        has_text = finish_reason != "stop" or self._keeps_stop  # A stop token has none by default.
        may_stop = self.generated_tokens >= self._min_tokens
        marked = self._text.add(
            token if has_text else None, last=finish_reason is not None, may_stop=may_stop
        )
        return marked, bool(self._text.stop_string or (self.is_complete and self.is_complete(marked)))


def outputs_of(replies: Iterable[Reply]) -> list[Output]:
    """One for each prompt."""
    return [
        Output.of(origin, [(reply.fields(), reply.stop_reason) for reply in choices])
        for origin, choices in itertools.groupby(replies, lambda reply: reply.origin)
        if origin is not None
    ]


class Job:
    """The requests of one call. Closing or dropping it cancels those that have not ended."""

    def __init__(self, engine: _core.Engine, key_cost: Callable[[], float]) -> None:
        self._engine = engine
        self._key_cost = key_cost
        self._time_left: TimeLeft | None = None  # It is worked out only to be shown.
        self._inbox = _core.Inbox(engine)
        self.replies: dict[int, Reply] = {}
        self.speeds = Speeds()

    def submit(self, prompt: Sequence[int], params: _core.SamplingParams, reply: Reply) -> None:
        self.replies[self._inbox.submit(prompt, params)] = reply

    def outputs(self) -> list[Output]:
        return outputs_of(self.replies.values())

    def close(self) -> None:
        self._inbox.cancel_all()

    def finish(self, *, use_tqdm: bool) -> None:
        for _ in self.pieces(use_tqdm=use_tqdm, show_decode=True):
            pass

    def pieces(self, *, use_tqdm: bool, show_decode: bool) -> Iterator[Piece]:
        """Steps the engine until every request has ended."""
        if use_tqdm:
            self._time_left = TimeLeft((one.prompt_tokens for one in self.replies.values()), self._key_cost())
        progress = Progress(
            prompt_tokens=sum(reply.prompt_tokens for reply in self.replies.values()),
            requests=len(self.replies),
            show_prefill=use_tqdm,
            show_decode=use_tqdm and show_decode,
        )
        try:
            while progress.unfinished:
                start = time.perf_counter()
                updates = self._inbox.collect()
                seconds = time.perf_counter() - start
                log_warnings(self._engine)
                if not updates:
                    return
                yield from self._take(updates, seconds, progress)
        finally:
            self.close()
            progress.close()
        self._raise_first_error()

    def _raise_first_error(self) -> None:
        origins = list(dict.fromkeys(reply.origin for reply in self.replies.values()))
        for reply in self.replies.values():
            if reply.error:
                place = f"prompts[{origins.index(reply.origin)}]: " if len(origins) > 1 else ""
                error = reply.error_type(place + reply.error)
                error.outputs = self.outputs()
                raise error

    def _add(self, update: _core.Update) -> Piece | None:
        """Only the reply sees stop strings, so the engine is told here when one has ended the request."""
        reply = self.replies[update.request]
        piece = reply.add(update)
        if reply.finish_reason and not update.finish_reason:
            self._inbox.cancel(update.request)
        return piece

    def _take(self, updates: list[_core.Update], seconds: float, progress: Progress) -> list[Piece]:
        pieces = []
        read = computed = finished = 0
        for update in updates:
            reply = self.replies[update.request]
            if reply.finish_reason:
                continue  # another caller's steps took it past its stop string
            read += update.prompt_tokens_done - reply.prompt_tokens_done
            computed += newly_computed(update, reply.prompt_tokens_done)
            if self._time_left is not None:
                self._time_left.advance(
                    reply.prompt_tokens_done, update.prompt_tokens_done, update.cached_tokens
                )
            if (piece := self._add(update)) is not None:
                pieces.append(piece)
            finished += reply.finish_reason is not None
        self.speeds.add_step(seconds, prompt_tokens=computed, generated_tokens=len(pieces))
        left = None if self._time_left is None else self._time_left.end_step(seconds)
        progress.advance(
            self.speeds,
            prompt_tokens=read,
            generated_tokens=len(pieces),
            finished=finished,
            seconds_left=left,
        )
        return pieces


class Stream:
    """The pieces of one completion, as they come. Closing or dropping it frees the request."""

    def __init__(self, job: Job, *, use_tqdm: bool) -> None:
        self._job = job
        self._pieces = job.pieces(use_tqdm=use_tqdm, show_decode=False)

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Piece:
        return next(self._pieces)

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """May be called from any thread."""
        self._job.close()
        self._pieces = iter(())

    @property
    def output(self) -> Output:
        """What `generate` would return, as far as it has come."""
        return self._job.outputs()[0]

    @property
    def speeds(self) -> Speeds:
        return self._job.speeds
