"""What `generate` returns: a dict of the first choice, with vLLM's attributes for all of them."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from farspan._text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "error"]
Logprobs = dict[int, float]


@dataclass(frozen=True, eq=False)
class Origin:
    """The prompt that some choices complete."""

    request_id: str
    text: str | None
    token_ids: list[int]
    tokenizer: Tokenizer | None
    top: int | None  # The numbers of best tokens that were asked for, in the answer and in the prompt.
    prompt_top: int | None


class Logprob(NamedTuple):
    logprob: float
    rank: int | None = None  # It is known only among the best tokens, if those were asked for.
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    """One choice."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    sources: list[dict[str, Any]] | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


class Output(dict[str, Any]):
    """The completion of one prompt. docs/python.md lists its keys and its attributes."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]

    @classmethod
    def of(cls, origin: Origin, choices: Sequence[tuple[dict[str, Any], str | int | None]]) -> "Output":
        """A choice is its keys, and its stop reason."""
        output = cls(choices[0][0])
        output.request_id, output.prompt, output.prompt_token_ids = (
            origin.request_id,
            origin.text,
            origin.token_ids,
        )
        decode = functools.cache(origin.tokenizer.decode) if origin.tokenizer else lambda token: None
        rows = output["prompt_logprobs"]
        output.prompt_logprobs = rows and [row and _ranked(row, origin.prompt_top, decode) for row in rows]
        output.outputs = []
        for index, (fields, stop_reason) in enumerate(choices):
            ids, rows = fields["token_ids"], fields["logprobs"]
            total = None if rows is None else sum(row[token] for token, row in zip(ids, rows, strict=True))
            ranked = rows and [_ranked(row, origin.top, decode) for row in rows]
            reason, sources = fields["finish_reason"], fields.get("sources")
            output.outputs.append(
                CompletionOutput(index, fields["text"], ids, total, ranked, reason, stop_reason, sources)
            )
        return output

    @property
    def finished(self) -> bool:
        return all(choice.finished() for choice in self.outputs)

    @property
    def num_cached_tokens(self) -> int:
        return int(self["cached_tokens"])


RequestOutput = Output


def _ranked(row: Logprobs, top: int | None, decode: Callable[[int], str | None]) -> dict[int, Logprob]:
    """A row has the chosen token first, and then the others among the `top` best, or else listed ones."""
    chosen = next(iter(row))
    best = [] if top is None else sorted(row, key=lambda token: (-row[token], token))
    if top is not None and len(row) > top:
        best.remove(chosen)
    ranks = {token: rank for rank, token in enumerate(best, 1)}
    return {token: Logprob(value, ranks.get(token), decode(token)) for token, value in row.items()}
