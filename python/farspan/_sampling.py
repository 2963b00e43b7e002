"""How the tokens of one request are chosen, and when they end."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farspan import _checks, _core, _vllm
from farspan._text.constraints.structured import StructuredOutputsParams

MAX_CHOICES = 16384
MAX_LISTED_TOKENS = 2**19  # in logit_bias, and in allowed_token_ids
MAX_BAD_WORDS = 4096
MAX_BAD_WORD_CHARACTERS = 1024
USUAL_SOURCES, MAX_SOURCES = 3, 100


@_vllm.takes_sampling_keywords
@dataclass(slots=True)
class SamplingParams:
    """Names and meanings follow vLLM; docs/python.md lists them. Temperature 0 is greedy.

    A `seed`, a `max_tokens` or a `thinking_token_budget` of -1 means None: a random seed, and no limit.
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
    n: int = 1
    min_tokens: int = 0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    logprob_token_ids: Sequence[int] | None = None
    sources: int = 0

    def __post_init__(self) -> None:
        self.seed, self.max_tokens = _unless_off(self.seed), _unless_off(self.max_tokens)
        if self.stop is not None and _checks.is_list(self.stop):
            self.stop = list(self.stop)
        if self.stop_token_ids is not None:
            self.stop_token_ids = _checks.token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _checks.token_ids("allowed_token_ids", self.allowed_token_ids)
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = _checks.token_ids("logprob_token_ids", self.logprob_token_ids)
        if self.bad_words is not None and _checks.is_list(self.bad_words):
            self.bad_words = list(self.bad_words)
        self.thinking_token_budget = thinking_budget(self)
        self.sources = source_count("sources", self.sources)
        _checks.boolean("skip_special_tokens", self.skip_special_tokens)
        _checks.boolean("include_stop_str_in_output", self.include_stop_str_in_output)
        _checks.integer("n", self.n, low=1, high=MAX_CHOICES)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            _checks.refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        bad_words(self)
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


def choice_seed(seed: int | None, index: int) -> int | None:
    """Choice i of a prompt takes the seed plus i."""
    return None if seed is None else (seed + index) % 2**64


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


def bad_words(params: SamplingParams) -> Sequence[str]:
    words = () if params.bad_words is None else params.bad_words
    if not _checks.is_list(words) or len(words) > MAX_BAD_WORDS:
        _checks.refuse("bad_words", f"a list of at most {MAX_BAD_WORDS} strings", words)
    for index, word in enumerate(words):
        if not 0 < len(_checks.text(f"bad_words[{index}]", word)) <= MAX_BAD_WORD_CHARACTERS:
            _checks.refuse(f"bad_words[{index}]", f"1 to {MAX_BAD_WORD_CHARACTERS} characters", word)
    return words


def thinking_budget(params: SamplingParams) -> int | None:
    budget = _unless_off(params.thinking_token_budget)
    return _checks.optional(_checks.integer, "thinking_token_budget", budget, low=0)


def source_count(name: str, given: object) -> int:
    if given is None or isinstance(given, bool):
        return USUAL_SOURCES if given else 0
    return _checks.integer(name, given, low=0, high=MAX_SOURCES)


def _biases(given: object) -> list[tuple[int, float]]:
    """JSON has the ids as strings."""
    if not isinstance(given, Mapping) or len(given) > MAX_LISTED_TOKENS:
        _checks.refuse("logit_bias", f"a dict from at most {MAX_LISTED_TOKENS} token ids to numbers", given)
    biases: dict[int, float] = {}
    for key, bias in given.items():
        is_spelled = isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 11
        token = _checks.integer(
            "logit_bias: a token id", int(key) if is_spelled else key, low=0, high=2**31 - 1
        )
        if token in biases:
            raise ValueError(f"logit_bias has token {token} twice")
        biases[token] = _checks.number(f"logit_bias[{token}]", bias)
    return list(biases.items())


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
    core.min_tokens = _checks.integer("min_tokens", params.min_tokens)
    core.logit_bias = [] if params.logit_bias is None else _biases(params.logit_bias)
    if params.allowed_token_ids is not None:
        core.allowed_token_ids = allowed = _checks.token_ids("allowed_token_ids", params.allowed_token_ids)
        if not 0 < len(allowed) <= MAX_LISTED_TOKENS:
            _checks.refuse("allowed_token_ids", f"a list of 1 to {MAX_LISTED_TOKENS} ids", allowed)
    if params.logprob_token_ids is not None:
        listed = _checks.token_ids("logprob_token_ids", params.logprob_token_ids)
        core.logprob_token_ids = list(dict.fromkeys(listed))
    core.validate()
    return core
