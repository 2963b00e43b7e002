"""/v1/completions"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from farspan import Piece, _checks
from farspan._outputs import Logprobs
from farspan._text.replies.detokenizer import Detokenizer
from farspan.serve.call import Call, Choice, Json, Row
from farspan.serve.errors import ApiError
from farspan.serve.fields import MAX_LOGPROBS, Fields
from farspan.serve.model import ServedModel
from farspan.serve.token_texts import best_first, finite

_MAX_SEQUENCES = 2048
_MAX_ECHOED_LOGPROBS = 2**22
_LOGPROBS_PER_PART = 1024  # of an echoed prompt
_LOGPROB_BYTES = 32  # about, as JSON
_STEP_TOKENS = 2048  # by default

_Scored = tuple[int, Logprobs | None, int]  # a token, its log-probabilities and its offset


class Completion(Call):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    prompt_field = "prompt"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        super().__init__(model, fields)
        prompts = fields.need("prompt", _prompts, n=self._n)
        self._echo = fields.take("echo", _checks.boolean, False)
        logprobs = fields.take("logprobs", _logprobs, None)
        default = model.capacity if fields.asks_for_no_limit else 16
        max_tokens = fields.take("max_tokens", _checks.integer, default, low=0 if self._echo else 1)
        add_special_tokens = fields.take("add_special_tokens", _checks.boolean, True)
        fields.finish()
        self.generates = max_tokens > 0
        self._with_logprobs = logprobs is not None
        self._offsets: dict[int, _Offsets] = {}
        self._places: dict[int, Iterator[tuple[int, int]]] = {}  # the tokens and offsets still to be echoed
        self._texts = [prompt if self._echo and isinstance(prompt, str) else None for prompt in prompts]
        self.prompt_bytes += sum(sys.getsizeof(text) for text in self._texts if text)
        for prompt in prompts:
            ids = (
                model.encode(prompt, add_special_tokens=add_special_tokens)
                if isinstance(prompt, str)
                else prompt
            )
            self._add_choices(
                ids,
                max_tokens=max(max_tokens, 1),
                logprobs=logprobs,
                prompt_logprobs=logprobs if self._echo else None,
            )
        if self._echo and logprobs is not None:
            if self._prompt_tokens * (logprobs + 1) > _MAX_ECHOED_LOGPROBS:
                message = (
                    f"with echo, prompt tokens times (logprobs + 1) may be at most {_MAX_ECHOED_LOGPROBS}"
                )
                raise ApiError(400, message, param="logprobs")
            self.first_step_bytes = min(self._prompt_tokens, _STEP_TOKENS) * (logprobs + 1) * _LOGPROB_BYTES

    def render(self, index: int, rows: list[Row], piece: Piece | None) -> Iterator[Json]:
        if index not in self._offsets and (rows or piece is not None):
            text = self._prompt_text(index) if self._echo else ""
            prompt = self.choices[index].prompt
            self._offsets[index] = _Offsets(self.model, self.choices[index], start=len(text))
            if self._echo:
                self._places[index] = zip(prompt, self._offsets_in(text, prompt), strict=True)
                # Nothing predicts the first token.
                yield self._echoed(index, text, [None] if self._with_logprobs else [])
        count = max(_LOGPROBS_PER_PART // len(rows[0]), 1) if rows else 1
        for first in range(0, len(rows), count):
            yield self._echoed(index, "", list(map(dict, rows[first : first + count])))
        if piece is not None:
            self._places.pop(index, None)
        yield from super().render(index, rows, piece)

    def _echoed(self, index: int, text: str, rows: Sequence[Logprobs | None]) -> Json:
        places = zip(rows, self._places[index], strict=False)
        return self._part(text, [(token, row, offset) for row, (token, offset) in places]) | {"index": index}

    def _render(self, index: int, piece: Piece) -> Json:
        if not self.generates:
            return self._part("", [], "length")
        scored: list[_Scored] = []
        if self._with_logprobs:
            scored.append((piece.token_id, piece.logprobs, self._offsets[index].place(piece.token_id)))
        return self._part(str(piece), scored, piece.finish_reason)

    def _part(self, text: str, scored: list[_Scored], finish_reason: str | None = None) -> Json:
        logprobs = self._table(scored) if self._with_logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": finish_reason}

    def _prompt_text(self, index: int) -> str:
        choice, tokenizer = self.choices[index], self.model.llm.tokenizer
        if (text := self._texts[index // self._n]) is not None:
            return text
        return tokenizer.decode(choice.prompt, choice.params.skip_special_tokens) if tokenizer else ""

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

    def _table(self, scored: list[_Scored]) -> Json:
        return {
            "tokens": [self.model.token_texts.text_of(token) for token, _, _ in scored],
            "token_logprobs": [
                None if logprobs is None else finite(logprobs[token]) for token, logprobs, _ in scored
            ],
            "top_logprobs": [
                None if logprobs is None else self._by_text(logprobs) for _, logprobs, _ in scored
            ],
            "text_offset": [offset for _, _, offset in scored],
        }

    def _by_text(self, logprobs: Logprobs) -> dict[str, float]:
        """The log-probabilities by token text, best first. If two tokens read alike, the better counts."""
        by_text: dict[str, float] = {}
        for token in best_first(logprobs):
            by_text.setdefault(self.model.token_texts.text_of(token), finite(logprobs[token]))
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


def _prompts(name: str, value: Any, n: int) -> list[str | list[int]]:
    if not isinstance(value, str | list) or value == []:
        _checks.refuse(name, "a string, a list of token ids, or a list of either", value)
    prompts = value if isinstance(value, list) and isinstance(value[0], str | list) else [value]
    if len(prompts) * n > _MAX_SEQUENCES:
        _checks.refuse(name, f"a list of at most {_MAX_SEQUENCES // n} prompts, with n = {n}", len(prompts))
    return [prompt if isinstance(prompt, str) else _checks.token_ids(name, prompt) for prompt in prompts]
