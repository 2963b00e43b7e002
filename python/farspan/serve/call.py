"""What both kinds of completion share. A whole answer is the sum of the chunks of a streamed one."""

import abc
import dataclasses
import time
import uuid
from typing import Any, ClassVar

from farspan import Piece, SamplingParams, _checks
from farspan._generation import Reply
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping
from farspan.serve.model import ServedModel

Json = dict[str, Any]

MOST_CHOICES = 128
MOST_PROMPT_TOKENS = 2**25  # of a request's choices together


@dataclasses.dataclass(frozen=True)
class Choice:
    """One sequence for the engine."""

    prompt: list[int]
    params: SamplingParams
    reply: Reply


class Call(abc.ABC):
    """One request, read and ready to run."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    is_slow_to_render = False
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
        self._n = fields.take("n", _checks.integer, 1, low=1, high=MOST_CHOICES)
        self._sampling = model.sampling | fields.sampling()
        self.choices: list[Choice] = []
        self._prompt_tokens = 0

    def _add_choices(
        self, prompt: list[int], shown_tokens: frozenset[int] = frozenset(), **sampling: Any
    ) -> None:
        """The i-th choice of a prompt takes the seed plus i."""
        self._prompt_tokens += self._n * len(prompt)
        if self._prompt_tokens > MOST_PROMPT_TOKENS:
            raise ApiError(400, f"the prompts, times n, have over {MOST_PROMPT_TOKENS} tokens", param="n")
        # Clients name a large number to mean no limit.
        if sampling["max_tokens"]:
            sampling["max_tokens"] = min(sampling["max_tokens"], max(self.model.capacity - len(prompt), 1))
        for index in range(self._n):
            params = SamplingParams(**self._sampling, **sampling)
            if params.seed is not None:
                params.seed = (params.seed + index) % 2**64
            self.choices.append(
                Choice(prompt, params, Reply(prompt, params, self.model.llm.tokenizer, shown_tokens))
            )

    def opening(self) -> list[Json]:
        """The parts of choices that come before any token."""
        return []

    def render(self, pieces: list[tuple[int, Piece]]) -> list[Json]:
        """The part of its choice that each adds, if any."""
        parts = []
        for index, piece in pieces:
            part = self._render(index, piece)
            if self._with_token_ids:
                part["token_ids"] = [piece.token_id] if self.generates else []
            if any(part.values()):
                parts.append({"index": index, **part})
        return parts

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

    def whole(self, pieces: list[tuple[int, Piece]]) -> Json:
        choices: list[Json] = [{} for _ in self.choices]
        for part in [*self.opening(), *self.render(pieces)]:
            _add_part(choices[part["index"]], part)
        return {
            **self._heading,
            "object": self.whole_object,
            "choices": list(map(self._as_whole, choices)),
            "usage": self.usage(),
        }

    def usage(self) -> Json:
        """A prompt counts once, and as cached only what none of its choices computed."""
        replies = [choice.reply for choice in self.choices]
        by_prompt = [replies[first : first + self._n] for first in range(0, len(replies), self._n)]
        prompt = sum(own[0].prompt_tokens for own in by_prompt)
        completion = sum(reply.generated_tokens for reply in replies) if self.generates else 0
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {
                "cached_tokens": sum(min(reply.cached_tokens for reply in own) for own in by_prompt)
            },
        }


def _add_part(total: Json, part: Json) -> None:
    for key, value in part.items():
        if total.get(key) is None:
            total[key] = value
        elif isinstance(value, dict):
            _add_part(total[key], value)
        elif isinstance(value, str | list):
            total[key] += value
