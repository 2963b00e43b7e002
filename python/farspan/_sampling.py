"""How the tokens of one request are chosen, and when they end."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farspan import _checks, _core
from farspan._files import read_settings


@dataclass(slots=True)
class SamplingParams:
    """Names and meanings follow vLLM; docs/python.md lists them. Temperature 0 is greedy."""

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
        if self.stop is not None and _checks.is_list(self.stop):
            self.stop = list(self.stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = _checks.token_ids("stop_token_ids", self.stop_token_ids)
        _checks.boolean("skip_special_tokens", self.skip_special_tokens)
        stop_strings(self)
        engine_params(self)


def recommended_sampling(folder: Path, overridden: Collection[str] = ()) -> dict[str, Any]:
    """The keywords that generation_config.json gives, and its `do_sample`."""
    path = folder / "generation_config.json"
    settings = read_settings(path)
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    chosen = {
        name: settings[name] for name in names if settings.get(name) is not None and name not in overridden
    }
    try:
        SamplingParams(**chosen)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return chosen | {"do_sample": bool(settings.get("do_sample"))}


def stop_strings(params: SamplingParams) -> list[str]:
    if params.stop is None:
        return []
    stops = list(params.stop) if _checks.is_list(params.stop) else [params.stop]
    strings = [stop for stop in stops if isinstance(stop, str) and stop]
    if len(strings) < len(stops):
        _checks.refuse("stop", "a string or a list of strings, none of them empty", params.stop)
    return strings


def engine_params(params: SamplingParams) -> _core.SamplingParams:
    """What of `params` concerns tokens and not text, checked."""
    core = _core.SamplingParams()
    core.temperature = _checks.number("temperature", params.temperature)
    core.top_p = _checks.number("top_p", params.top_p)
    core.top_k = _checks.integer("top_k", params.top_k)
    core.min_p = _checks.number("min_p", params.min_p)
    core.seed = _checks.optional(_checks.integer, "seed", params.seed, low=0, high=2**64 - 1)
    core.max_tokens = _checks.optional(_checks.integer, "max_tokens", params.max_tokens)
    core.stop_token_ids = _checks.optional(_checks.token_ids, "stop_token_ids", params.stop_token_ids) or []
    core.ignore_eos = _checks.boolean("ignore_eos", params.ignore_eos)
    core.logprobs = _checks.optional(_checks.integer, "logprobs", params.logprobs)
    core.prompt_logprobs = _checks.optional(_checks.integer, "prompt_logprobs", params.prompt_logprobs)
    core.presence_penalty = _checks.number("presence_penalty", params.presence_penalty)
    core.frequency_penalty = _checks.number("frequency_penalty", params.frequency_penalty)
    core.repetition_penalty = _checks.number("repetition_penalty", params.repetition_penalty)
    core.validate()
    return core
