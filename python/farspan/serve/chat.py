"""/v1/chat/completions"""

import sys
import uuid
from collections.abc import Iterable, Iterator

from farspan import _checks
from farspan._sampling import source_count
from farspan._text.chat.messages import check_messages
from farspan._text.tools.pieces import CallPiece
from farspan.serve.call import Progress, Row
from farspan.serve.chat_fields import take_prompt
from farspan.serve.chunks import PROMPT_LOGPROB_BYTES, Chunked
from farspan.serve.completion_fields import ChunkOptions, take_reported_tokens, take_settings, take_truncation
from farspan.serve.conversation import ChatRequest, Conversation, Delta
from farspan.serve.errors import ApiError
from farspan.serve.fields import MAX_LOGPROBS, Fields
from farspan.serve.handler import Json
from farspan.serve.logprobs import best_first, finite
from farspan.serve.model import ServedModel
from farspan.serve.reasoning import one_budget, take_reasoning

# DeepSeek's and llama.cpp's clients read the first, and vLLM's and Ollama's the second.
_REASONING_FIELDS = ("reasoning_content", "reasoning")


class ChatCompletion(Chunked, Conversation):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        self._options = ChunkOptions.take(fields)
        wishes = take_reasoning(fields)
        self._hides_reasoning = any(wish.is_hidden for wish in wishes.values())
        request = ChatRequest(**take_settings(fields, model), **take_prompt(fields, wishes))
        with_logprobs = fields.take("logprobs", _checks.boolean, False)
        self._top = fields.take("top_logprobs", _checks.integer, 0, low=0, high=MAX_LOGPROBS)
        if self._top and not with_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if reported := take_reported_tokens(fields, has_logprobs=with_logprobs):
            self._top = len(reported) + 1  # with the chosen token
        limits = [
            fields.take(name, _checks.integer, 0, low=1) for name in ("max_completion_tokens", "max_tokens")
        ]
        request.max_tokens = limits[0] or limits[1] or None
        request.truncation = take_truncation(fields, model, request.max_tokens)
        request.sampling |= {
            "logprobs": self._top if with_logprobs else None,
            "logprob_token_ids": reported,
            "sources": fields.take("sources", source_count, 0),
            "thinking_token_budget": one_budget(request.sampling.get("thinking_token_budget"), wishes),
        }
        last, echoes = request.messages[-1:], fields.take("echo", _checks.boolean, False)
        fields.finish()

        super().__init__(model, request)
        # As in vLLM, echo repeats a last message of the assistant's.
        is_echoed = echoes and last[0]["role"] == "assistant"
        self._echoed = check_messages(last)[0]["content"] if is_echoed else ""
        self.held_bytes += sys.getsizeof(self._echoed)
        self.first_step_bytes += len(self._echoed) * len(self.choices)
        self._opened: set[int] = set()
        if (top := self._options.prompt_logprobs) is not None:
            first = self.choices[0]  # The choices have one prompt.
            first.params.prompt_logprobs = top
            self._expect_prompt_logprobs(
                "prompt_logprobs", tokens=len(first.prompt), top=top, entry_bytes=PROMPT_LOGPROB_BYTES
            )

    def _open(self, index: int) -> Iterator[Json]:
        """A choice's first chunk has the role. That of the first choice also tells of the prompt."""
        if index in self._opened:
            return
        self._opened.add(index)
        members: Json = {}
        if self._options.with_token_ids and len(self._opened) == 1:
            members["prompt_token_ids"] = self.choices[0].prompt.tolist()
        if self._options.prompt_logprobs is not None and index == 0:
            members["prompt_logprobs"] = [None]  # Nothing predicts the first token.
        yield self._chunk(index, _part({"role": "assistant", "content": self._echoed or None}), **members)

    def render_progress(self, progress: Progress) -> Iterable[Json]:
        return [self._progress_chunk(progress, _part({"role": "assistant", "content": None}))]

    def render_rows(self, index: int, rows: list[Row]) -> Iterator[Json]:
        yield from self._open(index)
        for start, scored in self._scored(index, rows):
            yield {"prompt_logprobs": self._prompt_logprobs(index, start, scored)}

    def write(self, delta: Delta) -> Iterator[Json]:
        yield from self._open(delta.index)
        said = {
            **dict.fromkeys(_REASONING_FIELDS, "" if self._hides_reasoning else delta.reasoning),
            "content": delta.content,
            "tool_calls": list(map(_call, delta.calls)),
        }
        part = _part({key: value for key, value in said.items() if value})
        part["logprobs"] = self._logprobs(delta)
        if delta.finish:
            part |= {"finish_reason": delta.finish.reason, "stop_reason": delta.finish.stop}
            if (tally := self.choices[delta.index].reply.tally) is not None:
                part["sources"] = tally.sources()
        if self._options.with_token_ids:
            part["token_ids"] = [delta.token_id]
        if any(part.values()):
            yield self._chunk(delta.index, part, has_token=True)

    def _logprobs(self, delta: Delta) -> Json | None:
        if (logprobs := delta.logprobs) is None:
            return None

        def entry(token: int) -> Json:
            return {
                "token": self._token_text(token),
                "logprob": finite(logprobs[token]),
                "bytes": list(self.model.token_texts.bytes_of(token)),
            }

        best = best_first(logprobs)[: self._top]
        return {"content": [{**entry(delta.token_id), "top_logprobs": list(map(entry, best))}]}

    def _as_whole(self, choice: Json) -> Json:
        message = choice.pop("delta")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {key: value for key, value in call.items() if key != "index"} for call in calls.values()
            ]
        if not message["content"] and message.keys().isdisjoint(("tool_calls", "reasoning")):
            message["content"] = ""
        return {"token_ids": None, **choice, "message": dict.fromkeys(_REASONING_FIELDS) | message}

    def whole(self) -> Json:
        body = super().whole()
        return body | {name: body.get(name) for name in ("prompt_token_ids", "prompt_logprobs")}


def _part(delta: Json) -> Json:
    return {"delta": delta, "logprobs": None, "finish_reason": None}


def _call(piece: CallPiece) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {
        "index": piece.index,
        "id": f"call_{uuid.uuid4().hex[:24]}",
        "type": "function",
        "function": {"name": piece.name, "arguments": piece.arguments},
    }
