"""Cuts a needle prompt into spans, and measures how the answer's attention falls on them."""

import itertools
import math

import numpy as np

from farspan import LLM, Tokenizer
from farspan._inspect.pages import Attention, Span
from farspan.needle import locate_parts

_FILLER_SPANS = 48
_EXCERPT_TOKENS = 64


def measure_attention(llm: LLM, prompt: str, value: str, reply: list[int]) -> Attention:
    tokenizer = llm.tokenizer
    assert tokenizer is not None
    prompt_ids = tokenizer.encode(prompt)
    ids = prompt_ids + reply[:-1]  # row i of the result is that of the token which calls up reply[i]
    marks = [_tokens_before(tokenizer, prompt_ids, prompt[:at]) for at in locate_parts(prompt, value)]
    roles, starts, ends = zip(*_cut([*marks, len(prompt_ids), len(ids)]), strict=True)
    mass = llm.attention_mass(ids, starts, last=len(reply))
    # The rows of linear attention are zeros. They are shown only if the model has no other kind.
    layers = np.flatnonzero(mass.any(axis=(0, 2)) | ~mass.any())
    mass = mass[:, layers]

    seen = np.arange(len(prompt_ids), len(ids) + 1)[:, None]  # by each row
    even = ((np.minimum(ends, seen) - np.minimum(starts, seen)) / seen).mean(axis=0)
    return Attention(
        spans=[
            Span(role, start, end, _excerpt(tokenizer, ids[start:end]), float(fraction))
            for role, start, end, fraction in zip(roles, starts, ends, even, strict=True)
        ],
        layers=layers.tolist(),
        fractions=mass.mean(axis=0).tolist(),
        tokens=[tokenizer.decode(token) for token in reply],
        on_needle=mass[:, :, roles.index("needle")].mean(axis=1).tolist(),
    )


def _tokens_before(tokenizer: Tokenizer, ids: list[int], head: str) -> int:
    """How many of `ids` lie wholly in `head`, the start of their text. Spaces go with what follows."""
    pairs = zip(ids, tokenizer.encode(head.rstrip()), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _cut(marks: list[int]) -> list[tuple[str, int, int]]:
    """`marks` are where the needle starts and ends, the question starts, the prompt ends and all ends."""
    roles = ["first", "filler", "needle", "filler", "question", "answer"]
    parts = list(zip(roles, itertools.pairwise(itertools.accumulate([0, 1, *marks], max)), strict=True))
    filler = sum(end - start for role, (start, end) in parts if role == "filler")
    spans = []
    for role, (start, end) in parts:
        if (length := end - start) > 0:
            count = min(math.ceil(length * _FILLER_SPANS / filler), length) if role == "filler" else 1
            cuts = (start + length * piece // count for piece in range(count + 1))
            spans += [(role, *piece) for piece in itertools.pairwise(cuts)]
    return spans


def _excerpt(tokenizer: Tokenizer, ids: list[int]) -> str:
    if len(ids) <= _EXCERPT_TOKENS:
        return tokenizer.decode(ids)
    half = _EXCERPT_TOKENS // 2
    return f"{tokenizer.decode(ids[:half])} … {tokenizer.decode(ids[-half:])}"
