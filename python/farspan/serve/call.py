"""A request that runs in the engine. Its subclass turns tokens into the events of one API."""

import abc
import array
import copy
import dataclasses
import json
import re
import secrets
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from farspan import Piece, SamplingParams, _core
from farspan._generation import Reply
from farspan._rules import Rules
from farspan._sampling import choice_seed
from farspan._text.constraints.grammar import Grammar
from farspan.serve.errors import ApiError
from farspan.serve.handler import Handler, Json
from farspan.serve.keys import engine_salt
from farspan.serve.model import ServedModel

Row = list[tuple[int, float]]  # the log-probabilities at one position of a prompt
NewGrammar = Callable[[], Grammar]  # It is called where it delays no other request, and raises ValueError.

MAX_CHOICES = 128
MAX_PROMPT_TOKENS = 2**25  # of a request's choices together
MAX_LISTED_TOKENS = 2**20  # that the choices together bias, allow and ban

_FILTERS = ("temperature", "top_p", "top_k", "min_p")
_SAMPLING_FIELDS = frozenset(one.name for one in dataclasses.fields(SamplingParams))
_ONE_WORD_FIELDS = frozenset(("tools", "grammar", "ebnf", "regex", "format"))  # that give a grammar
# About how much memory these take, for the budget.
_LISTED_BYTES = 128  # a listed token, as Python objects
_ENGINE_LISTED_BYTES = 16  # its copy in each choice
_COMPILED_BYTES = 8  # a character of a grammar, once that is compiled
_SOURCES_BYTES = 16  # a token of a prompt, in the passages that may become sources


@dataclass(kw_only=True)
class Settings:
    """What a request asks for, beside its prompts."""

    model: str = ""  # It is the first served name by default.
    sampling: dict[str, Any] = field(default_factory=dict)  # keywords of SamplingParams
    max_tokens: int | None = None  # The default is the model's, and a value is lowered to fit the context.
    asks_for_no_limit: bool = False  # The model's default for max_tokens does not apply.
    n: int = 1
    answer: NewGrammar | None = None
    cache_salt: str = ""
    stream: bool = False
    reports_progress: bool = False
    names: dict[str, str] = field(default_factory=dict)  # the API's own names for parameters, by ours

    @property
    def is_shaped(self) -> bool:
        """Whether a grammar decides where the answer ends."""
        return self.answer is not None


@dataclass(frozen=True)
class Progress:
    """How far the prefill of a choice has come, in tokens. `done` includes the cached ones."""

    index: int
    total: int
    cached: int
    done: int
    seconds: float
    seconds_left: float | None = None  # None until a step has been timed

    def report(self) -> Json:
        """llama.cpp's form, with the time left added."""
        return {
            "total": self.total,
            "cache": self.cached,
            "processed": self.done,
            "time_ms": round(1000 * self.seconds),
            "time_left_ms": None if self.seconds_left is None else round(1000 * self.seconds_left),
        }


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int  # cached ones included
    cached_tokens: int
    completion_tokens: int  # those of reasoning included
    reasoning_tokens: int


@dataclass
class Choice:
    """One sequence for the engine."""

    prompt: "array.array[int]"
    params: SamplingParams
    reply: Reply  # it keeps no log-probabilities
    engine_params: _core.SamplingParams = field(init=False)
    cached_tokens: int | None = None  # when it first ran
    scored_rows: int = 0  # of its prompt, so far
    reasoning_tokens: int = 0
    # Its tokens depend on where its prompt ends, so it resumes by generating them again.
    must_repeat: bool = False


class Call(Handler):
    """It has a choice for each prompt and each of `n`. It runs once `prepare` has returned.

    A stream is `opening`, the rendered events, and then `closing` or `failure`. An answer that is not
    streamed gives the rendered events to `keep`, and is then `whole`.
    """

    id_prefix: ClassVar[str]  # with its separator
    end_of_stream: ClassVar[bytes] = b""

    first_step_bytes = 0  # about how many bytes one step may add to the answer before the first token
    generates = True
    first_token_seconds = last_token_seconds = 0.0  # since the request came

    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self.model = model
        self.id = f"{self.id_prefix}{uuid.uuid4().hex}"
        self.model_name: str = model.card(settings.model or model.names[0])["id"]
        self.stream = settings.stream
        self.reports_progress = settings.stream and settings.reports_progress
        self.choices: list[Choice] = []
        self._n, self._names = settings.n, settings.names
        self._answer, self._cache_salt = settings.answer, settings.cache_salt
        sampling = model.sampling | settings.sampling
        if settings.is_shaped:  # The model's own stop strings would cut a valid answer short.
            sampling["stop"] = settings.sampling.get("stop")
        # If generation_config.json asks for greedy decoding, that holds unless the request sets sampling.
        if sampling.pop("do_sample", None) is False and settings.sampling.keys().isdisjoint(_FILTERS):
            sampling["temperature"] = 0
        default = sampling.pop("max_tokens", None)
        max_tokens = settings.max_tokens or (None if settings.asks_for_no_limit else default)
        try:
            self._params = SamplingParams(**sampling, max_tokens=max_tokens)
        except ValueError as error:
            raise self.refusal(error) from None
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
            self._check_ids(name, map(int, getattr(self._params, name) or ()))
        if self._params.stop and model.llm.tokenizer is None:
            message = "stop strings require a tokenizer, and the model has none; use stop_token_ids"
            raise ApiError(400, message, param="stop").renamed(self._names)
        self._prompt_tokens = 0

    def _add_choices(self, prompt: list[int], shown_tokens: frozenset[int] = frozenset()) -> None:
        self._check_prompt(prompt)
        self._prompt_tokens += self._n * len(prompt)
        if self._prompt_tokens > MAX_PROMPT_TOKENS:
            raise ApiError(400, f"the prompts, times n, have over {MAX_PROMPT_TOKENS} tokens", param="n")
        params = copy.copy(self._params)
        # Clients name a large number to mean no limit.
        if params.max_tokens:
            params.max_tokens = min(params.max_tokens, self.model.capacity - len(prompt))
            params.min_tokens = min(params.min_tokens, params.max_tokens)
        packed = array.array("i", prompt)
        self.held_bytes += packed.itemsize * len(packed)
        for_text = copy.copy(params)
        for_text.logprobs = for_text.prompt_logprobs = for_text.logprob_token_ids = None
        for _ in range(self._n):
            reply = Reply(prompt, for_text, self.model.llm.tokenizer, shown_tokens)
            self.choices.append(Choice(packed, copy.copy(params), reply))

    def _check_prompt(self, prompt: list[int]) -> None:
        """The engine sees some choices only once the answer has begun, which is too late for a 400."""
        name = self.prompt_field
        if not prompt:
            raise ApiError(400, "the prompt is empty; it needs at least one token", param=name)
        self.model.check_length(prompt)
        self._check_ids(name, prompt)

    def _check_ids(self, name: str, ids: Iterable[int]) -> None:
        if (highest := max(ids, default=0)) >= (size := self.model.vocab_size):
            message = f"{name}: token id {highest} is out of vocabulary; the {size} ids are 0 to {size - 1}"
            raise ApiError(400, message, param=name)

    @property
    def may_prepare_slowly(self) -> bool:
        params = self._params
        has_lists = params.bad_words or params.logit_bias or params.allowed_token_ids
        return bool(self._answer or has_lists or params.sources or params.thinking_token_budget is not None)

    def prepare(self, key_id: str) -> None:
        """Compiles the rules, and makes each choice's parameters for the engine."""
        runner, salt = self.model.llm.runner, engine_salt(key_id, self._cache_salt)
        try:
            grammar = self._grammar()
            self._answer, self._cache_salt = None, ""
            self.held_bytes += _COMPILED_BYTES * len(grammar.definition) if grammar else 0
            for first in range(0, len(self.choices), self._n):
                own = self.choices[first : first + self._n]
                rules = runner.rules_for(
                    self._prompt_of(own[0]), self._params, grammar=grammar, cache_salt=salt
                )
                if first == 0:
                    self._count_lists(rules)
                    self.held_bytes += _SOURCES_BYTES * len(own[0].prompt) if rules.new_tally else 0
                if rules.new_constraint:  # Its first use takes a second, which would hold up a step.
                    _ = runner.compiler("a constraint").tokenizer
                for index, choice in enumerate(own):
                    self._settle(choice, index, rules)
        except ValueError as error:
            raise self.refusal(error) from None

    def _grammar(self) -> Grammar | None:
        return self._answer() if self._answer else None

    def _prompt_of(self, choice: Choice) -> Sequence[int]:
        return choice.prompt

    def _count_lists(self, rules: Rules) -> None:
        """Each choice has its own copy of these lists."""
        sizes = {
            "logit_bias": len(self._params.logit_bias or ()),
            "allowed_token_ids": len(self._params.allowed_token_ids or ()),
            "bad_words": sum(map(len, rules.bad_word_ids)),
        }
        if (listed := sum(sizes.values())) * len(self.choices) > MAX_LISTED_TOKENS:
            name = max(sizes, key=sizes.__getitem__)
            message = f"the tokens in {name} and its like, times the choices, are over {MAX_LISTED_TOKENS}"
            raise ApiError(400, message, param=name)
        self.held_bytes += listed * (_LISTED_BYTES + _ENGINE_LISTED_BYTES * len(self.choices))

    def _settle(self, choice: Choice, index: int, rules: Rules) -> None:
        params = choice.params
        choice.must_repeat = bool(
            (params.seed is not None and params.temperature > 0)
            or params.presence_penalty
            or params.frequency_penalty
            or params.min_tokens
            or rules.bad_word_ids
            or rules.new_constraint
        )
        params.seed = choice_seed(params.seed, index)
        if params.seed is None and choice.must_repeat:
            params.seed = secrets.randbits(64)
        choice.engine_params = self.model.llm.runner.engine_params(params, rules, choice.reply)

    def refusal(self, error: ValueError) -> ApiError:
        """The engine and the compiler begin a refusal with the name of the parameter."""
        word = re.split(r"[\s:,]", str(error), maxsplit=1)[0]
        is_name = word in _SAMPLING_FIELDS | _ONE_WORD_FIELDS or re.search(r"[._\[]", word)
        return ApiError.bad_request(error, word[:100] if is_name else None).renamed(self._names)

    def usage(self) -> Usage:
        """A prompt counts once, and as cached only what none of its choices computed."""
        by_prompt = [self.choices[first : first + self._n] for first in range(0, len(self.choices), self._n)]
        return Usage(
            sum(len(own[0].prompt) for own in by_prompt),
            sum(min(choice.cached_tokens or 0 for choice in own) for own in by_prompt),
            sum(choice.reply.generated_tokens for choice in self.choices) if self.generates else 0,
            sum(choice.reasoning_tokens for choice in self.choices),
        )

    def _timings(self, usage: Usage) -> Json:
        """llama.cpp's report. The prompt's time ends with the first token, and includes any wait."""
        first, computed = self.first_token_seconds, usage.prompt_tokens - usage.cached_tokens
        later = self.last_token_seconds - first
        return {
            "cache_n": usage.cached_tokens,
            "prompt_n": computed,
            "prompt_ms": 1000 * first,
            "prompt_per_second": computed / first if first else 0,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": 1000 * later,
            "predicted_per_second": max(usage.completion_tokens - 1, 0) / later if later else 0,
        }

    def opening(self) -> Iterable[Json]:
        """The events that begin a stream, before the engine has seen the prompt."""
        return ()

    def render_progress(self, progress: Progress) -> Iterable[Json]:
        """It is called only if `reports_progress`."""
        return ()

    def render_rows(self, index: int, rows: list[Row]) -> Iterable[Json]:
        """The events for more log-probabilities of a choice's prompt, if it asked for them."""
        return ()

    @abc.abstractmethod
    def render(self, index: int, piece: Piece) -> Iterator[Json]:
        """The events for a choice's new token."""

    def closing(self) -> Iterable[Json]:
        """The events that end a stream once all choices have ended."""
        return ()

    def failure(self, error: ApiError) -> Iterable[Json]:
        """The events that end a stream in place of `closing`."""
        return [self.error_body(error)]

    def frame(self, event: Json) -> bytes:
        """A server-sent event, which is named after its type."""
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()

    def keep_alive(self) -> bytes:
        """What a stream sends when it has been silent for a while."""
        return b": keep-alive\n\n"

    def keep(self, event: Json) -> int:
        """Returns about how many bytes an event adds to an answer that is not streamed."""
        return len(json.dumps(event))

    @abc.abstractmethod
    def whole(self) -> Json:
        """The body of an answer that is not streamed. It is asked for once, when all choices have ended."""
