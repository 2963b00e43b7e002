"""Log-probabilities, as the APIs show them."""

import math

from farspan._outputs import Logprobs

_NEVER = -9999.0  # OpenAI's, since JSON has no infinity


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _NEVER


def best_first(logprobs: Logprobs) -> list[int]:
    return sorted(logprobs, key=lambda token: -finite(logprobs[token]))
