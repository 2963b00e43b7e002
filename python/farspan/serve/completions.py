"""/v1/completions"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from farspan import Piece, _checks
from farspan._outputs import Logprobs
from farspan._text.replies.detokenizer import Detokenizer
from farspan.serve.call import Choice, Progress, Row, Settings
from farspan.serve.chunks import PROMPT_LOGPROB_BYTES, Chunked
from farspan.serve.completion_fields import ChunkOptions, take_reported_tokens, take_settings, take_truncation
from farspan.serve.errors import ApiError
from farspan.serve.fields import MAX_LOGPROBS, Fields
from farspan.serve.handler import Json
from farspan.serve.logprobs import best_first, finite
from farspan.serve.model import ServedModel

_MAX_SEQUENCES = 2048
_MAX_RETURNED_IDS = 2**22  # of the prompts
_LOGPROB_BYTES, _ID_BYTES = 32, 8  # about, as JSON

_Scored = tuple[int, Logprobs | None, int]  # a token, its log-probabilities and its offset


class Completion(Chunked):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    prompt_field = "prompt"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        self._options = ChunkOptions.take(fields)
        settings = Settings(**take_settings(fields, model))
        prompts = _take_prompts(fields, settings.n)
        self._echo = fields.take("echo", _checks.boolean, False)
        self._top = fields.take("logprobs", _logprobs, None)
        default = model.capacity if fields.asks_for_no_limit else 16
        max_tokens = fields.take("max_tokens", _checks.integer, default, low=0 if self._echo else 1)
        truncation = take_truncation(fields, model, None if fields.asks_for_no_limit else max_tokens)
        add_special_tokens = fields.take("add_special_tokens", _checks.boolean, True)
        reported = take_reported_tokens(fields, has_logprobs=self._top is not None and max_tokens > 0)
        fields.finish()

        self.generates = max_tokens > 0
        if self._options.with_token_ids and self.generates:
            # As in vLLM, the prompt then comes back as ids, so the log-probabilities line up with token_ids.
            self._echo = False
        self._echoed_top = self._top if self._echo else None
        tops = [top for top in (self._echoed_top, self._options.prompt_logprobs) if top is not None]
        settings.max_tokens = max(max_tokens, 1)
        settings.sampling |= {"logprobs": self._top, "prompt_logprobs": max(tops, default=None)}
        if reported:
            settings.sampling["logprob_token_ids"], self._top = reported, len(reported) + 1
        super().__init__(model, settings)
        self._offsets: dict[int, _Offsets] = {}
        self._places: dict[int, Iterator[tuple[int, int]]] = {}  # the tokens and offsets still to be echoed
        self._texts: list[str | None] = []  # of the prompts that came as text, if they are echoed
        for prompt in prompts:
            text, ids = None, prompt
            if isinstance(ids, str):
                text = ids
                ids = model.encode(text, add_special_tokens=add_special_tokens, must_fit=truncation is None)
            is_cut = truncation is not None and truncation.apply(ids)
            if self._echo and is_cut and text is not None:  # The tokenizer's own additions are not echoed.
                text = model.tokenizer_for("text").decode(ids, skip_special_tokens=True)
            self._texts.append(text if self._echo else None)
            self._add_choices(ids)
        self.held_bytes += sum(sys.getsizeof(text) for text in self._texts if text)
        if self._options.with_token_ids:
            if self._prompt_tokens > _MAX_RETURNED_IDS:
                message = f"with return_token_ids, the prompts, times n, may have {_MAX_RETURNED_IDS} tokens"
                raise ApiError(400, message, param="return_token_ids")
            self.first_step_bytes += _ID_BYTES * self._prompt_tokens
        for param, top, size in (
            ("logprobs", self._echoed_top, _LOGPROB_BYTES),
            ("prompt_logprobs", self._options.prompt_logprobs, PROMPT_LOGPROB_BYTES),
        ):
            if top is not None:
                self._expect_prompt_logprobs(param, tokens=self._prompt_tokens, top=top, entry_bytes=size)

    def _open(self, index: int) -> Iterator[Json]:
        """What a choice tells of its prompt, before the prompt's log-probabilities."""
        if index in self._offsets:
            return
        text, prompt = self._prompt_text(index) if self._echo else "", self.choices[index].prompt
        self._offsets[index] = _Offsets(self.model, self.choices[index], start=len(text))
        if self._echo:
            self._places[index] = zip(prompt, self._offsets_in(text, prompt), strict=True)
            # Nothing predicts the first token.
            yield self._chunk(index, self._echoed(index, text, [] if self._top is None else [None]))
        if self._options.prompt_logprobs is not None:
            yield self._chunk(index, {"prompt_logprobs": [None]})

    def render_progress(self, progress: Progress) -> Iterable[Json]:
        return [self._progress_chunk(progress, {"text": "", "logprobs": None, "finish_reason": None})]

    def render_rows(self, index: int, rows: list[Row]) -> Iterator[Json]:
        yield from self._open(index)
        for start, scored in self._scored(index, rows):
            if self._echoed_top is not None:
                yield self._chunk(index, self._echoed(index, "", scored))
            if self._options.prompt_logprobs is not None:
                yield self._chunk(index, {"prompt_logprobs": self._prompt_logprobs(index, start, scored)})

    def _echoed(self, index: int, text: str, rows: Sequence[Logprobs | None]) -> Json:
        places = zip(rows, self._places[index], strict=False)
        return self._part(
            text, [(token, row, offset) for row, (token, offset) in places], top=self._echoed_top
        )

    def render(self, index: int, piece: Piece) -> Iterator[Json]:
        yield from self._open(index)
        self._places.pop(index, None)
        choice = self.choices[index]
        if not self.generates:
            part = self._part("", [], "length")
        elif self._top is None:
            part = self._part(str(piece), [], piece.finish_reason)
        else:
            scored = piece.token_id, piece.logprobs, self._offsets[index].place(piece.token_id)
            part = self._part(str(piece), [scored], piece.finish_reason)
        if piece.finish_reason:
            part["stop_reason"] = choice.reply.stop_reason if self.generates else None
        if self._options.with_token_ids:
            part["token_ids"] = [piece.token_id] if self.generates else []
            if choice.reply.generated_tokens == 1:
                part["prompt_token_ids"] = choice.prompt.tolist()
        if any(part.values()):
            yield self._chunk(index, part, has_token=True)

    def _as_whole(self, choice: Json) -> Json:
        return choice | {
            name: choice.get(name) for name in ("token_ids", "prompt_token_ids", "prompt_logprobs")
        }

    def _part(
        self, text: str, scored: list[_Scored], finish_reason: str | None = None, top: int | None = None
    ) -> Json:
        logprobs = None if self._top is None else self._table(scored, self._top if top is None else top)
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _prompt_text(self, index: int) -> str:
        choice, tokenizer = self.choices[index], self.model.llm.tokenizer
        if (text := self._texts[index // self._n]) is not None:
            return text
        return tokenizer.decode(choice.prompt) if tokenizer else ""

    def _offsets_in(self, text: str, tokens: Iterable[int]) -> Iterator[int]:
        """A token that the text lacks, as a start token that was added to it, takes no room."""
        tokenizer, offset = self.model.llm.tokenizer, 0
        detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False) if tokenizer else None
        for token in tokens:
            yield offset
            piece = detokenizer.add(token) if detokenizer else ""
            if tokenizer and (
                text.startswith(piece, offset)
                or not tokenizer.vocabulary.is_silent(token, skip_special_tokens=True)
            ):
                offset = min(offset + len(piece), len(text))

    def _table(self, scored: list[_Scored], top: int) -> Json:
        return {
            "tokens": [self._token_text(token) for token, _, _ in scored],
            "token_logprobs": [
                None if logprobs is None else finite(logprobs[token]) for token, logprobs, _ in scored
            ],
            "top_logprobs": [
                None if logprobs is None else self._by_text(token, logprobs, top)
                for token, logprobs, _ in scored
            ],
            "text_offset": [offset for _, _, offset in scored],
        }

    def _by_text(self, own: int, logprobs: Logprobs, top: int) -> dict[str, float]:
        """The log-probabilities by token text, best first. If two tokens read alike, the better counts."""
        by_text: dict[str, float] = {}
        for token in (*best_first(logprobs)[:top], own):
            by_text.setdefault(self._token_text(token), finite(logprobs[token]))
        return by_text


class _Offsets:
    """Where each generated token begins in the text. Pieces cannot tell: stop strings hold text back."""

    def __init__(self, model: ServedModel, choice: Choice, start: int) -> None:
        tokenizer, skips = model.llm.tokenizer, choice.params.skip_special_tokens
        self._detokenizer = (
            Detokenizer(tokenizer, choice.prompt, skip_special_tokens=skips) if tokenizer else None
        )
        self._next = start

    def place(self, token: int) -> int:
        offset = self._next
        self._next += len(self._detokenizer.add(token)) if self._detokenizer else 0
        return offset


def _logprobs(name: str, value: object) -> int | None:
    return None if value is False else _checks.integer(name, value, low=0, high=MAX_LOGPROBS)


def _take_prompts(fields: Fields, n: int) -> list[str | list[int]]:
    if fields.peek("prompt_token_ids") is None:
        return fields.need("prompt", _prompts, n=n)
    if fields.take("prompt", lambda name, value: value != "", False):  # OpenAI's clients need some prompt.
        raise ApiError(400, "give either prompt or prompt_token_ids", param="prompt_token_ids")
    return fields.need("prompt_token_ids", _id_prompts, n=n)


def _id_prompts(name: str, value: Any, n: int) -> list[str | list[int]]:
    prompts = _prompts(name, value, n)
    if any(isinstance(prompt, str) for prompt in prompts):
        _checks.refuse(name, "a list of token ids, or a list of those", value)
    return prompts


def _prompts(name: str, value: Any, n: int) -> list[str | list[int]]:
    if not isinstance(value, str | list) or value == []:
        _checks.refuse(name, "a string, a list of token ids, or a list of either", value)
    prompts = value if isinstance(value, list) and isinstance(value[0], str | list) else [value]
    if len(prompts) * n > _MAX_SEQUENCES:
        _checks.refuse(name, f"a list of at most {_MAX_SEQUENCES // n} prompts, with n = {n}", len(prompts))
    return [prompt if isinstance(prompt, str) else _checks.token_ids(name, prompt) for prompt in prompts]
