"""What both kinds of completion share. They turn tokens into the parts of an answer."""

import abc
import array
import copy
import dataclasses
import functools
import re
import secrets
import time
import uuid
from collections.abc import Iterator
from typing import Any, ClassVar

from farspan import Piece, SamplingParams, _checks
from farspan._generation import Reply
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping
from farspan.serve.model import ServedModel

Json = dict[str, Any]
Row = list[tuple[int, float]]  # the log-probabilities at one position of a prompt

MAX_CHOICES = 128
MAX_PROMPT_TOKENS = 2**25  # of a request's choices together

_FILTERS = ("temperature", "top_p", "top_k", "min_p")


@dataclasses.dataclass
class Choice:
    """One sequence for the engine."""

    prompt: "array.array[int]"
    params: SamplingParams
    reply: Reply  # it keeps no log-probabilities
    cached_tokens: int | None = None  # when it first ran
    scored_rows: int = 0  # of its prompt, so far

    @property
    def must_repeat(self) -> bool:
        """Whether its tokens depend on where its prompt ends, so that it resumes by generating them again."""
        params = self.params
        is_seeded = params.seed is not None and params.temperature > 0
        return is_seeded or bool(params.presence_penalty or params.frequency_penalty)


class Call(abc.ABC):
    """One HTTP request, parsed and ready to run. It has a choice for each prompt and each of `n`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str] = "messages"

    first_step_bytes = 0  # about how many bytes one step may add to the answer before the first token
    generates = True

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        self.model = model
        self.id = f"{self.id_prefix}-{uuid.uuid4().hex}"
        name = model.card(fields.take("model", _checks.text, "") or model.names[0])["id"]
        self._heading = {"id": self.id, "created": int(time.time()), "model": name}
        self.stream = fields.take("stream", _checks.boolean, False)
        stream_options = Fields(fields.take("stream_options", mapping, {}), "stream_options.")
        self.include_usage = stream_options.take("include_usage", _checks.boolean, False)
        stream_options.take("include_obfuscation", _checks.boolean, False)
        stream_options.finish()
        self._with_token_ids = fields.take("return_token_ids", _checks.boolean, False)
        self._n = fields.take("n", _checks.integer, 1, low=1, high=MAX_CHOICES)
        given = fields.sampling()
        self._sampling = model.sampling | given
        # If generation_config.json asks for greedy decoding, that holds unless the request sets sampling.
        if self._sampling.pop("do_sample", None) is False and given.keys().isdisjoint(_FILTERS):
            self._sampling["temperature"] = 0
        self._max_tokens = None if fields.asks_for_no_limit else self._sampling.get("max_tokens")
        self.choices: list[Choice] = []
        self._prompt_tokens = 0
        self.prompt_bytes = 0

    def _add_choices(
        self, prompt: list[int], shown_tokens: frozenset[int] = frozenset(), **sampling: Any
    ) -> None:
        """The i-th choice of a prompt takes the seed plus i."""
        self._check_prompt(prompt)
        self._prompt_tokens += self._n * len(prompt)
        if self._prompt_tokens > MAX_PROMPT_TOKENS:
            raise ApiError(400, f"the prompts, times n, have over {MAX_PROMPT_TOKENS} tokens", param="n")
        # Clients name a large number to mean no limit.
        if max_tokens := sampling["max_tokens"] or self._max_tokens:
            sampling["max_tokens"] = min(max_tokens, self.model.capacity - len(prompt))
        first = SamplingParams(**self._sampling | sampling)
        packed = array.array("i", prompt)
        self.prompt_bytes += packed.itemsize * len(packed)
        for_text = dataclasses.replace(first, logprobs=None, prompt_logprobs=None)
        for index in range(self._n):
            choice = Choice(
                packed, copy.copy(first), Reply(prompt, for_text, self.model.llm.tokenizer, shown_tokens)
            )
            if first.seed is not None:
                choice.params.seed = (first.seed + index) % 2**64
            elif choice.must_repeat:
                choice.params.seed = secrets.randbits(64)
            self.choices.append(choice)

    def _check_prompt(self, prompt: list[int]) -> None:
        """The engine sees some choices only once the answer has begun, which is too late for a 400."""
        field = self.prompt_field
        if not prompt:
            raise ApiError(400, "the prompt is empty; it needs at least one token", param=field)
        self.model.check_length(prompt)
        if (highest := max(prompt)) >= (size := self.model.llm.info()["vocab_size"]):
            raise ApiError(
                400, f"{field}: a token id must be from 0 to {size - 1}, got {highest}", param=field
            )

    def field_named_in(self, refusal: str) -> str | None:
        """The engine's refusal of a parameter begins with its name."""
        named = re.match(r"stop_token_ids|logprobs", refusal)
        return named[0] if named else None

    def opening(self) -> list[Json]:
        """For each choice, a part that comes just before that of its first token."""
        return []

    @functools.cached_property
    def _openings(self) -> dict[int, Json]:
        return {part["index"]: part for part in self.opening()}

    def render(self, index: int, rows: list[Row], piece: Piece | None) -> Iterator[Json]:
        """The parts that new rows of a choice's prompt add to it, and then its new token."""
        if piece is None:
            return
        if opening := self._openings.pop(index, None):
            yield opening
        part = self._render(index, piece)
        if self._with_token_ids:
            part["token_ids"] = [piece.token_id] if self.generates else []
        if any(part.values()):
            yield {"index": index, **part}

    @abc.abstractmethod
    def _render(self, index: int, piece: Piece) -> Json: ...

    def _as_whole(self, choice: Json) -> Json:
        return choice

    def chunk(self, parts: list[Json], usage: Json | None = None) -> Json:
        return {
            **self._heading,
            "object": self.chunk_object,
            "choices": parts,
            **({"usage": usage} if self.include_usage else {}),
        }

    def heading(self) -> Json:
        """The members of an unstreamed answer, except its choices."""
        return {**self._heading, "object": self.whole_object, "usage": self.usage()}

    def whole_choice(self, parts: Json) -> Json:
        """A choice of an unstreamed answer, from the sum of its streamed parts."""
        return self._as_whole(parts)

    def usage(self) -> Json:
        """A prompt counts once, and as cached only what none of its choices computed."""
        by_prompt = [self.choices[first : first + self._n] for first in range(0, len(self.choices), self._n)]
        prompt = sum(len(own[0].prompt) for own in by_prompt)
        completion = sum(choice.reply.generated_tokens for choice in self.choices) if self.generates else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(min(choice.cached_tokens or 0 for choice in own) for own in by_prompt)
            },
        }
