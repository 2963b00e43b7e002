"""How the tokens of one request are chosen, and when they end."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from farspan import _checks, _core


@dataclass(slots=True)
class SamplingParams:
    """Names and meanings follow vLLM; docs/python.md lists them. Temperature 0 is greedy.

    A `seed` or a `max_tokens` of -1 means None: a random seed, and no limit.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 64
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.seed, self.max_tokens = _unless_off(self.seed), _unless_off(self.max_tokens)
        if self.stop is not None and _checks.is_list(self.stop):
            self.stop = list(self.stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = _checks.token_ids("stop_token_ids", self.stop_token_ids)
        _checks.boolean("skip_special_tokens", self.skip_special_tokens)
        stop_strings(self)
        engine_params(self)


ParamsForEach = SamplingParams | Sequence[SamplingParams] | None


def params_for_each(given: ParamsForEach, count: int) -> Sequence[SamplingParams]:
    if given is None or isinstance(given, SamplingParams):
        return [given or SamplingParams()] * count
    if not isinstance(given, Sequence) or not all(isinstance(params, SamplingParams) for params in given):
        _checks.refuse("sampling_params", "a SamplingParams or a list of them", given)
    if len(given) != count:
        _checks.refuse(
            "sampling_params", f"one SamplingParams or one for each of the {count} prompts", len(given)
        )
    return given


def _unless_off(value: Any) -> Any:
    return None if isinstance(value, numbers.Integral) and value == -1 else value


def stop_strings(params: SamplingParams) -> list[str]:
    if params.stop is None:
        return []
    stops = list(params.stop) if _checks.is_list(params.stop) else [params.stop]
    strings = [stop for stop in stops if isinstance(stop, str) and stop]
    if len(strings) < len(stops):
        _checks.refuse("stop", "a string or a list of strings, none of them empty", params.stop)
    return strings


def engine_params(params: SamplingParams) -> _core.SamplingParams:
    """Checks and converts the fields that the engine acts on. Those about text are applied in Python."""
    core = _core.SamplingParams()
    core.temperature = _checks.number("temperature", params.temperature)
    core.top_p = _checks.number("top_p", params.top_p)
    core.top_k = _checks.integer("top_k", params.top_k)
    core.min_p = _checks.number("min_p", params.min_p)
    core.seed = _checks.optional(_checks.integer, "seed", _unless_off(params.seed), low=0, high=2**64 - 1)
    core.max_tokens = _checks.optional(_checks.integer, "max_tokens", _unless_off(params.max_tokens))
    core.stop_token_ids = _checks.optional(_checks.token_ids, "stop_token_ids", params.stop_token_ids) or []
    core.ignore_eos = _checks.boolean("ignore_eos", params.ignore_eos)
    core.logprobs = _checks.optional(_checks.integer, "logprobs", params.logprobs)
    core.prompt_logprobs = _checks.optional(_checks.integer, "prompt_logprobs", params.prompt_logprobs)
    core.presence_penalty = _checks.number("presence_penalty", params.presence_penalty)
    core.frequency_penalty = _checks.number("frequency_penalty", params.frequency_penalty)
    core.repetition_penalty = _checks.number("repetition_penalty", params.repetition_penalty)
    core.validate()
    return core
