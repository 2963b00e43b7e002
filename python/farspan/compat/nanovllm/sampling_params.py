"""Sampling, with nano-vllm's order of arguments."""

from typing import Any

import farspan


class SamplingParams(farspan.SamplingParams):
    """Farspan's other fields are keywords. Temperature 0 is greedy, and special tokens stay in the text."""

    __slots__ = ()

    def __init__(
        self, temperature: float = 1.0, max_tokens: int | None = 64, ignore_eos: bool = False, **others: Any
    ) -> None:
        others.setdefault("skip_special_tokens", False)
        super().__init__(temperature=temperature, max_tokens=max_tokens, ignore_eos=ignore_eos, **others)
