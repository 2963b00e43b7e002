"""/v1/completions"""

from typing import Any

from farspan import Piece, _checks
from farspan._generation import Logprobs
from farspan._text import Detokenizer
from farspan.serve.call import Call, Json
from farspan.serve.errors import ApiError
from farspan.serve.fields import MOST_LOGPROBS, Fields
from farspan.serve.model import ServedModel
from farspan.serve.token_texts import finite

_MOST_PROMPTS = 2048


class Completion(Call):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        super().__init__(model, fields)
        self._prompts = fields.need("prompt", _prompts)
        self._echo = self.is_slow_to_render = fields.take("echo", _checks.boolean, False)
        logprobs = fields.take("logprobs", _logprobs, None)
        max_tokens = fields.take("max_tokens", _checks.integer, 16, low=0 if self._echo else 1)
        add_special_tokens = fields.take("add_special_tokens", _checks.boolean, True)
        fields.finish()
        self.generates = max_tokens > 0
        self._with_logprobs = logprobs is not None
        self._tables: dict[int, _LogprobTable] = {}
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

    def _render(self, index: int, piece: Piece) -> Json:
        choice = self.choices[index]
        text = ""
        scored: list[tuple[int, Logprobs | None]] = []
        if index not in self._tables:
            self._tables[index] = _LogprobTable(self.model, [] if self._echo else choice.prompt)
            if self._echo:
                text = self._prompt_text(index)
                scored += zip(choice.prompt, choice.reply.output()["prompt_logprobs"] or [], strict=False)
        if self.generates:
            text += piece
            scored.append((piece.token_id, piece.logprobs))
        return {
            "text": text,
            "logprobs": self._tables[index].rows(scored) if self._with_logprobs else None,
            "finish_reason": piece.finish_reason if self.generates else "length",
        }

    def _prompt_text(self, index: int) -> str:
        prompt, tokenizer = self._prompts[index // self._n], self.model.llm.tokenizer
        if isinstance(prompt, str):
            return prompt
        return tokenizer.decode(prompt, self.choices[index].params.skip_special_tokens) if tokenizer else ""


class _LogprobTable:
    """Offsets count the characters of the choice's text."""

    def __init__(self, model: ServedModel, before: list[int]) -> None:
        self._text_of = model.token_texts.text_of
        tokenizer = model.llm.tokenizer
        self._detokenizer = Detokenizer(tokenizer, before, skip_special_tokens=True) if tokenizer else None
        self._offset = 0

    def rows(self, scored: list[tuple[int, Logprobs | None]]) -> Json:
        offsets = []
        for token, _ in scored:
            offsets.append(self._offset)
            self._offset += len(self._detokenizer.add(token)) if self._detokenizer else 0
        return {
            "tokens": [self._text_of(token) for token, _ in scored],
            "token_logprobs": [
                None if logprobs is None else finite(logprobs[token]) for token, logprobs in scored
            ],
            "top_logprobs": [None if logprobs is None else self._by_text(logprobs) for _, logprobs in scored],
            "text_offset": offsets,
        }

    def _by_text(self, logprobs: Logprobs) -> dict[str, float]:
        """Best first. Of tokens that read alike, the better one counts."""
        by_text: dict[str, float] = {}
        for token in sorted(logprobs, key=lambda token: -finite(logprobs[token])):
            by_text.setdefault(self._text_of(token), finite(logprobs[token]))
        return by_text


def _logprobs(name: str, value: object) -> int | None:
    return None if value is False else _checks.integer(name, value, low=0, high=MOST_LOGPROBS)


def _prompts(name: str, value: Any) -> list[str | list[int]]:
    if not isinstance(value, str | list) or value == []:
        _checks.refuse(name, "a string, a list of token ids, or a list of either", value)
    prompts = value if isinstance(value, list) and isinstance(value[0], str | list) else [value]
    if len(prompts) > _MOST_PROMPTS:
        _checks.refuse(name, f"a list of at most {_MOST_PROMPTS} prompts", len(prompts))
    return [prompt if isinstance(prompt, str) else _checks.token_ids(name, prompt) for prompt in prompts]
