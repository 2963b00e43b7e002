"""Prompts that hide a number in a long text and then ask for it."""

import bisect
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from farspan import _checks
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.markers import ControlTokens

__all__ = ["MAX_LENGTH", "generate_needle_prompt"]

MAX_LENGTH = 2**24

_SENTENCES = (
    "The river bends twice before it reaches the old mill.",
    "Farmers bring apples and pears to the market in autumn.",
    "A light wind moves through the birches on the hill.",
    "The library stays open late when the evenings are dark.",
    "Boats wait in the harbour until the fog has lifted.",
)
_NEEDLE = "The secret number is {}."
_QUESTION = "What is the secret number?"
_SLACK = 16  # tokens by which a prompt may fall short
_ATTEMPTS = 16


def generate_needle_prompt(
    tokenizer: Any,
    target_length: int,
    needle_position: float = 0.5,
    needle_value: str = "7492",
    use_chat_template: bool = True,
    verbose: bool = False,
) -> tuple[str, str]:
    """Returns `(prompt, needle_value)`. The prompt encodes to `target_length` tokens, or up to 16 fewer.

    `tokenizer` is Farspan's or transformers'. `needle_position` runs from 0, the start, to 1, the end. The
    chat template is applied with thinking off; without one, the prompt ends with the answer's first words.
    """
    if not callable(getattr(tokenizer, "encode", None)) or isinstance(tokenizer, str):
        _checks.refuse("tokenizer", "a tokenizer, such as that of a model with a tokenizer.json", tokenizer)
    target = _checks.integer("target_length", target_length, low=1, high=MAX_LENGTH)
    position = _checks.number("needle_position", needle_position)
    if not 0 <= position <= 1:
        _checks.refuse("needle_position", "from 0 to 1", position)
    if not _checks.text("needle_value", needle_value).strip():
        _checks.refuse("needle_value", "a string that is not blank", needle_value)
    # The prompt is one string, in which nothing tells the value from the template's tokens.
    if _control_tokens(tokenizer).is_spelled_in(needle_value):
        _checks.refuse("needle_value", "free of the model's control tokens", needle_value)
    can_chat = getattr(tokenizer, "can_chat", False) or getattr(tokenizer, "chat_template", None)
    templated = use_chat_template and bool(can_chat)

    def build(filler: list[str]) -> tuple[str, int]:
        text = _hide(_NEEDLE.format(needle_value), filler, position)
        prompt = _ask_in_chat(tokenizer, text) if templated else _ask_plainly(text)
        return prompt, len(tokenizer.encode(prompt))

    _, shortest = build([])
    if target < shortest:
        _checks.refuse("target_length", f"at least {shortest}, to hold the needle and the question", target)

    # One attempt is enough where the tokens of a text are those of its parts.
    haystack = _Haystack(tokenizer)
    budget = target - shortest
    for _ in range(_ATTEMPTS):
        prompt, length = build(haystack.fill(budget))
        if target - _SLACK <= length <= target:
            if verbose:
                print(f"needle: {needle_value} at depth {position:g} of {length:,} tokens", file=sys.stderr)
            return prompt, needle_value
        budget = max(budget + target - _SLACK // 4 - length, 0)
    raise ValueError(f"this tokenizer gave no prompt of {target - _SLACK} to {target} tokens, but {length}")


def locate_parts(prompt: str, needle_value: str) -> tuple[int, int, int]:
    """Where in a generated prompt the needle starts and ends, and the question starts, in characters."""
    needle = _NEEDLE.format(needle_value)
    start, question = prompt.find(needle), prompt.rfind(_QUESTION)
    if start < 0 or question < 0:
        raise ValueError("the chat template rewrites the needle or the question; try --raw")
    return start, start + len(needle), question


class _Haystack:
    """Filler in repeating parts: sentences, or words where a sentence has more tokens than the slack."""

    def __init__(self, tokenizer: Any) -> None:
        self._parts: Sequence[str] = _SENTENCES
        costs = _costs(tokenizer, self._parts)
        if max(costs) > _SLACK:
            self._parts = " ".join(_SENTENCES).split()
            costs = _costs(tokenizer, self._parts)
        self._ends = list(itertools.accumulate(costs))

    def fill(self, tokens: int) -> list[str]:
        rounds, rest = divmod(tokens, self._ends[-1])
        return [*self._parts] * rounds + [*self._parts[: bisect.bisect_right(self._ends, rest)]]


def _control_tokens(tokenizer: Any) -> ControlTokens:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.vocabulary.control
    return ControlTokens(getattr(tokenizer, "added_tokens_decoder", {}))


def _costs(tokenizer: Any, parts: Sequence[str]) -> list[int]:
    """The tokens that each part adds to a text."""
    before = len(tokenizer.encode(_SENTENCES[0]))
    return [max(len(tokenizer.encode(f"{_SENTENCES[0]} {part}")) - before, 1) for part in parts]


def _hide(needle: str, filler: list[str], position: float) -> str:
    """Puts the needle between two sentences, as near to `position` as that allows."""
    gaps = [0, *(index + 1 for index, part in enumerate(filler) if part.endswith("."))]
    gap = min(gaps, key=lambda gap: abs(gap - position * len(filler)))
    return " ".join([*filler[:gap], needle, *filler[gap:]])


def _ask_plainly(text: str) -> str:
    return f"{text}\n\n{_QUESTION} The secret number is"


def _ask_in_chat(tokenizer: Any, text: str) -> str:
    prompt: str = tokenizer.apply_chat_template(
        [{"role": "user", "content": f"{text}\n\n{_QUESTION}"}],
        tokenize=False,
        add_generation_prompt=True,
        enable_thinking=False,
    )
    # `encode` would put a second start token before the template's.
    adds_start = tokenizer.encode("")[:1] == [getattr(tokenizer, "bos_token_id", None)]
    return prompt.removeprefix(tokenizer.bos_token) if adds_start else prompt
