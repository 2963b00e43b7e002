"""The time that a prefill has left. A token costs more the deeper it lies, since it attends to more keys."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from farspan import _core

# The candidates for a key's cost are the counted one times e to these powers, and so reach from 1/7 to 7.
_EXPONENTS = [step / 10 for step in range(-20, 21)]
_PRIOR_SPREAD = 0.35  # of that exponent, since attention and the matrices run at different speeds
_MIN_NOISE = 0.01  # of the logarithm of a step's time
# A machine stays fast or slow for a while, so however many steps there are, they count as this many.
_INDEPENDENT_STEPS = 8
_USUAL_KEY_COST = 1e-4


def counted_key_cost(path: Path, options: _core.EngineOptions) -> float:
    """The FLOPs that one more key adds to a token, over those of a token that has none."""
    on_cpu = _core.EngineOptions()  # The count is the same on any device, and this starts no CUDA.
    on_cpu.hf_overrides = options.hf_overrides
    try:
        plan = _core.footprint(path, None, on_cpu)
    except (ValueError, OSError):  # A loaded model runs on, though its config is gone.
        return _USUAL_KEY_COST
    return float(plan["flops_per_key"] / plan["flops_per_token"])


@dataclass(frozen=True)
class Work:
    tokens: int = 0
    keys: int = 0  # for each of the tokens, those before it

    @classmethod
    def between(cls, begin: int, end: int) -> "Work":
        return cls(end - begin, (end - begin) * (begin + end - 1) // 2)

    def __add__(self, other: "Work") -> "Work":
        return Work(self.tokens + other.tokens, self.keys + other.keys)

    def __sub__(self, other: "Work") -> "Work":
        return Work(self.tokens - other.tokens, self.keys - other.keys)

    def cost(self, key_cost: float) -> float:
        return self.tokens + key_cost * self.keys


def foretell(path: Path, options: _core.EngineOptions, tokens: int) -> tuple[float, float] | None:
    """The seconds of a prefill, and the tokens a second after it. None for a GPU or for several ranks."""
    if (times := _core.token_times(path, options)) is None:
        return None
    seconds = tokens * times["prefill"] + Work.between(0, tokens).keys * times["prefill_per_key"]
    return seconds, 1 / (times["decode"] + tokens * times["decode_per_key"])


@dataclass
class _Candidate:
    """Weighted sums over the steps, under one cost of a key. A pace is seconds for a unit of cost."""

    exponent: float
    key_cost: float
    log_paces: float = 0.0
    squared_log_paces: float = 0.0


class TimeLeft:
    """Fits a token's time to a + b * depth.

    `key_cost` is b / a by the model's counted FLOPs. It is the prior, and the steps move the fit away from it
    as far as they agree with each other. So a quiet machine corrects it, and a busy one does not wreck it.
    """

    def __init__(self, prompt_lengths: Iterable[int], key_cost: float) -> None:
        self._left = sum((Work.between(0, length) for length in prompt_lengths), Work())
        self._candidates = [_Candidate(power, key_cost * math.exp(power)) for power in _EXPONENTS]
        self._step = Work()
        self._steps = 0
        self._forget()

    def advance(self, done_before: int, done: int, cached: int) -> None:
        """Notes how far the present step took one of the prompts. Cached tokens took no time."""
        if done <= done_before:  # It is decoding, has failed, or starts over after preemption.
            return
        self._left -= Work.between(done_before, done)
        self._step += Work.between(min(max(done_before, cached), done), done)

    def end_step(self, seconds: float) -> float | None:
        """Returns the seconds that are left, or None until a step has been timed."""
        step, self._step = self._step, Work()
        if step.tokens and seconds > 0:
            self._fit(step, seconds)
        if self._left.tokens <= 0:
            return 0.0
        if not self._steps:
            return None
        key_cost = self._fitted_key_cost()
        return self._seconds * self._left.cost(key_cost) / self._done.cost(key_cost)

    def _fit(self, step: Work, seconds: float) -> None:
        if (
            self._steps == 1
        ):  # The first step also maps weights and memory, so it serves only until the second.
            self._forget()
        self._steps += 1
        self._done += step
        self._seconds += seconds
        for candidate in self._candidates:
            log_pace = math.log(seconds / step.cost(candidate.key_cost))
            candidate.log_paces += seconds * log_pace
            candidate.squared_log_paces += seconds * log_pace**2

    def _forget(self) -> None:
        self._done, self._seconds = Work(), 0.0
        for candidate in self._candidates:
            candidate.log_paces = candidate.squared_log_paces = 0.0

    def _fitted_key_cost(self) -> float:
        """The posterior mean. The better a candidate is, the less its pace varies from step to step."""
        freedom = min(max(self._steps - 3, 0), _INDEPENDENT_STEPS)
        weights = []
        for candidate in self._candidates:
            variance = (
                candidate.squared_log_paces / self._seconds - (candidate.log_paces / self._seconds) ** 2
            )
            likelihood = (variance + _MIN_NOISE**2) ** (-freedom / 2)
            weights.append(likelihood * math.exp(-((candidate.exponent / _PRIOR_SPREAD) ** 2) / 2))
        return sum(w * one.key_cost for w, one in zip(weights, self._candidates, strict=True)) / sum(weights)
