"""/v1/completions"""

from collections.abc import Iterator
from typing import Any

from farspan import Piece, _checks
from farspan._generation import Logprobs
from farspan._text import Detokenizer
from farspan.serve.call import Call, Choice, Json
from farspan.serve.errors import ApiError
from farspan.serve.fields import MOST_LOGPROBS, Fields
from farspan.serve.model import ServedModel
from farspan.serve.token_texts import best_first, finite

_MOST_SEQUENCES = 2048
_MOST_ECHOED_LOGPROBS = 2**22

_Scored = tuple[int, Logprobs | None, int]  # a token, its log-probabilities and its offset


class Completion(Call):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        super().__init__(model, fields)
        self._prompts = fields.need("prompt", _prompts, n=self._n)
        self._echo = self.is_slow_to_render = fields.take("echo", _checks.boolean, False)
        logprobs = fields.take("logprobs", _logprobs, None)
        max_tokens = fields.take("max_tokens", _checks.integer, 16, low=0 if self._echo else 1)
        add_special_tokens = fields.take("add_special_tokens", _checks.boolean, True)
        fields.finish()
        self.generates = max_tokens > 0
        self._with_logprobs = logprobs is not None
        self._offsets: dict[int, _Offsets] = {}
        for prompt in self._prompts:
            try:
                ids = (
                    model.encode(prompt, add_special_tokens=add_special_tokens)
                    if isinstance(prompt, str)
                    else prompt
                )
            except ValueError as error:
                raise ApiError.bad_request(error, "prompt") from None
            self._add_choices(
                ids,
                max_tokens=max(max_tokens, 1),
                logprobs=logprobs,
                prompt_logprobs=logprobs if self._echo else None,
            )
        if (
            self._echo
            and logprobs is not None
            and self._prompt_tokens * (logprobs + 1) > _MOST_ECHOED_LOGPROBS
        ):
            message = f"with echo, prompt tokens times (logprobs + 1) may be at most {_MOST_ECHOED_LOGPROBS}"
            raise ApiError(400, message, param="logprobs")

    def _render(self, index: int, piece: Piece) -> Json:
        choice = self.choices[index]
        text = ""
        scored: list[_Scored] = []
        if index not in self._offsets:
            if self._echo:
                text = self._prompt_text(index)
                logprobs = choice.reply.output()["prompt_logprobs"] or []
                scored += zip(choice.prompt, logprobs, self._offsets_in(text, choice.prompt), strict=False)
            self._offsets[index] = _Offsets(self.model, choice, start=len(text))
        if self.generates:
            text += piece
        if self.generates and self._with_logprobs:
            scored.append((piece.token_id, piece.logprobs, self._offsets[index].place(piece.token_id)))
        return {
            "text": text,
            "logprobs": self._table(scored) if self._with_logprobs else None,
            "finish_reason": piece.finish_reason if self.generates else "length",
        }

    def _prompt_text(self, index: int) -> str:
        prompt, tokenizer = self._prompts[index // self._n], self.model.llm.tokenizer
        if isinstance(prompt, str):
            return prompt
        return tokenizer.decode(prompt, self.choices[index].params.skip_special_tokens) if tokenizer else ""

    def _offsets_in(self, text: str, tokens: list[int]) -> Iterator[int]:
        """A token that the text lacks, as a start token that was added to it, takes no room."""
        tokenizer, offset = self.model.llm.tokenizer, 0
        detokenizer = Detokenizer(tokenizer, [], skip_special_tokens=False) if tokenizer else None
        for token in tokens:
            yield offset
            piece = detokenizer.add(token) if detokenizer else ""
            if tokenizer and (
                text.startswith(piece, offset) or not tokenizer._is_silent(token, skip_special_tokens=True)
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
        """Best first. Of tokens that read alike, the better one counts."""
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
    return None if value is False else _checks.integer(name, value, low=0, high=MOST_LOGPROBS)


def _prompts(name: str, value: Any, n: int) -> list[str | list[int]]:
    if not isinstance(value, str | list) or value == []:
        _checks.refuse(name, "a string, a list of token ids, or a list of either", value)
    prompts = value if isinstance(value, list) and isinstance(value[0], str | list) else [value]
    if len(prompts) * n > _MOST_SEQUENCES:
        _checks.refuse(name, f"a list of at most {_MOST_SEQUENCES // n} prompts, with n = {n}", len(prompts))
    return [prompt if isinstance(prompt, str) else _checks.token_ids(name, prompt) for prompt in prompts]
