"""The answers of OpenAI's two kinds of completion, which are made of chunks with choices."""

import abc
import functools
import json
import time
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

from farspan._outputs import Logprobs
from farspan.serve.call import Call, Progress, Row, Usage
from farspan.serve.completion_fields import ChunkOptions
from farspan.serve.errors import ApiError
from farspan.serve.handler import Json
from farspan.serve.logprobs import best_first, finite
from farspan.serve.sums import add_chunk

MAX_PROMPT_LOGPROBS = 2**22  # of a request's choices together
PROMPT_LOGPROB_BYTES = 80  # about, in the JSON of prompt_logprobs

_LOGPROBS_PER_CHUNK = 1024  # of a prompt
_STEP_TOKENS = 2048  # by default


class Chunked(Call):
    """An event is a chunk without its heading."""

    translates = True
    end_of_stream = b"data: [DONE]\n\n"
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    _options: ChunkOptions

    @functools.cached_property
    def _heading(self) -> Json:
        return {"id": self.id, "created": int(time.time()), "model": self.model_name}

    @functools.cached_property
    def _sum(self) -> Json:
        return {}

    def _chunk(self, index: int, part: Json, *, has_token: bool = False, **members: Any) -> Json:
        """As in vLLM, a chunk's usage is that of its own choice."""
        chunk, options = {"choices": [{"index": index, **part}], **members}, self._options
        if self.stream and (options.include_usage or options.timings_per_token):
            choice = self.choices[index]
            generated = choice.reply.generated_tokens if has_token and self.generates else 0
            usage = Usage(len(choice.prompt), choice.cached_tokens or 0, generated, choice.reasoning_tokens)
            if options.include_usage:
                chunk["usage"] = _usage(usage) if options.continuous_usage else None
            if options.timings_per_token and has_token:
                chunk["timings"] = self._timings(usage)
        return chunk

    def _totals(self) -> Json:
        usage = self.usage()
        return {"usage": _usage(usage), "timings": self._timings(usage)}

    def _token_text(self, token: int) -> str:
        return f"token_id:{token}" if self._options.tokens_as_ids else self.model.token_texts.text_of(token)

    def _expect_prompt_logprobs(self, param: str, *, tokens: int, top: int, entry_bytes: int) -> None:
        if tokens * (top + 1) > MAX_PROMPT_LOGPROBS:
            message = f"prompt tokens times ({param} + 1) may be at most {MAX_PROMPT_LOGPROBS}"
            raise ApiError(400, message, param=param)
        self.first_step_bytes += min(tokens, _STEP_TOKENS) * (top + 1) * entry_bytes

    def _scored(self, index: int, rows: list[Row]) -> Iterator[tuple[int, list[Logprobs]]]:
        """The newest rows in short runs, each with the position of its first token in the prompt."""
        start = self.choices[index].scored_rows - len(rows) + 1  # Nothing predicts the first token.
        count = max(_LOGPROBS_PER_CHUNK // len(rows[0]), 1)
        for first in range(0, len(rows), count):
            yield start + first, list(map(dict, rows[first : first + count]))

    def _prompt_logprobs(self, index: int, start: int, rows: list[Logprobs]) -> list[Json]:
        """vLLM's form. The rank of a prompt's token is known only if it is among the best."""
        tokens = self.choices[index].prompt[start : start + len(rows)]
        top = self._options.prompt_logprobs or 0
        entries = []
        for own, row in zip(tokens, rows, strict=True):
            ranks = {token: rank for rank, token in enumerate(best_first(row)[:top], 1)}
            entries.append(
                {
                    str(token): {
                        "logprob": finite(row[token]),
                        "rank": ranks.get(token),
                        "decoded_token": self._token_text(token),
                    }
                    for token in (own, *ranks)
                }
            )
        return entries

    def _progress_chunk(self, progress: Progress, part: Json) -> Json:
        return self._chunk(progress.index, part, prompt_progress=progress.report())

    def closing(self) -> Iterable[Json]:
        return [{"choices": [], **self._totals()}] if self._options.include_usage else []

    def frame(self, event: Json) -> bytes:
        body = event if "error" in event else {**self._heading, "object": self.chunk_object, **event}
        return f"data: {json.dumps(body)}\n\n".encode()

    def keep(self, event: Json) -> int:
        return add_chunk(self._sum, event)

    def whole(self) -> Json:
        total = self._sum
        del self._sum
        choices = [self._as_whole(total["choices"][index]) for index in range(len(self.choices))]
        return {**self._heading, "object": self.whole_object, **self._totals(), **total, "choices": choices}

    @abc.abstractmethod
    def _as_whole(self, choice: Json) -> Json:
        """vLLM's scripts read its members as attributes, so those that were not asked for are null."""


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
