"""/v1/responses and /v1/responses/input_tokens"""

import json
import time
from collections.abc import Iterator

from farspan._outputs import Logprobs
from farspan.serve.call import Progress
from farspan.serve.conversation import Conversation, Delta, encode_prompt
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields
from farspan.serve.handler import Json, Query
from farspan.serve.logprobs import best_first, finite
from farspan.serve.model import ServedModel
from farspan.serve.responses.items import Item, Message, Reasoning, new_call
from farspan.serve.responses.request import translate
from farspan.serve.responses.tools import Callee
from farspan.serve.sums import json_blocks

_ECHO_BYTES = 4  # about how much memory the echoed parameters take, for each character of their JSON
_STATELESS = {"store": False, "background": False, "previous_response_id": None, "truncation": "disabled"}


class ModelResponse(Conversation):
    id_prefix = "resp_"
    prompt_field = "input"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        request, self._shown = translate(fields)
        super().__init__(model, request)
        self.held_bytes += _ECHO_BYTES * len(json.dumps(self._shown.echo))
        self._created = int(time.time())
        self._output: list[Json] = []  # the items that are closed
        self._item: Item | None = None  # the one that is open
        self._held_logprobs: list[object] = []  # of tokens whose text has not come yet
        self._status = "in_progress"
        self._sent_events = 0

    def opening(self) -> Iterator[Json]:
        yield {"type": "response.created", "response": self.whole()}
        yield {"type": "response.in_progress", "response": self.whole()}

    def keep_alive(self) -> bytes:
        """Codex CLI gives up on a long prefill unless events come, and a comment is none."""
        return self.frame(self._still_in_progress())

    def render_progress(self, progress: Progress) -> Iterator[Json]:
        yield self._still_in_progress() | {"prompt_progress": progress.report()}

    def _still_in_progress(self) -> Json:
        """It comes often, so it leaves out what is large."""
        brief: Json = self.whole() | {"instructions": None, "tools": [], "output": []}
        return {"type": "response.in_progress", "response": brief}

    def write(self, delta: Delta) -> Iterator[Json]:
        for event in self._write_items(delta):
            yield event | self._asked_timings() if self.stream and "delta" in event else event

    def _asked_timings(self) -> Json:
        return {"timings": self._timings(self.usage())} if self._shown.timings_per_token else {}

    def _write_items(self, delta: Delta) -> Iterator[Json]:
        shown = self._shown
        for piece in delta.calls[:1]:  # One token may end a call and begin what follows it.
            if piece.name is None:
                yield from self._add(piece.arguments)
        if delta.reasoning:
            if not isinstance(self._item, Reasoning):
                yield from self._close("completed")
                yield from self._open(Reasoning(len(self._output), is_summary=shown.summarises))
            yield from self._add(delta.reasoning)
        yield from self._write_content(delta)
        for piece in delta.calls:
            if piece.name is not None:
                callee = shown.callees.get(piece.name) or Callee("function", piece.name)
                yield from self._close("completed")
                yield from self._open(new_call(len(self._output), callee))
                yield from self._add(piece.arguments)
        if delta.finish:
            self._status = "incomplete" if delta.finish.reason == "length" else "completed"
            yield from self._close(self._status)

    def _write_content(self, delta: Delta) -> Iterator[Json]:
        """A token's log-probabilities come with the text that it is a part of."""
        is_markup = delta.token_id in self.model.markup_tokens
        if not delta.content and (delta.reasoning or delta.calls or is_markup):
            self._held_logprobs = []
        elif delta.logprobs is not None and not (delta.finish and not delta.content):
            self._held_logprobs.append(self._logprobs(delta.token_id, delta.logprobs))
        if not delta.content:
            return
        if not isinstance(message := self._item, Message):
            yield from self._close("completed")
            yield from self._open(message := Message(len(self._output)))
        message.new_logprobs, self._held_logprobs = self._held_logprobs, []
        yield from message.add(delta.content)

    def _logprobs(self, chosen: int, logprobs: Logprobs) -> Json:
        def entry(token: int) -> Json:
            texts = self.model.token_texts
            spelling = {"token": texts.text_of(token), "bytes": list(texts.bytes_of(token))}
            return spelling | {"logprob": finite(logprobs[token])}

        best = best_first(logprobs)[: self._shown.top_logprobs]
        return entry(chosen) | {"top_logprobs": list(map(entry, best))}

    def _open(self, item: Item) -> Iterator[Json]:
        self._item = item
        return item.open()

    def _add(self, text: str) -> Iterator[Json]:
        assert self._item is not None
        return self._item.add(text)

    def _close(self, status: str) -> Iterator[Json]:
        if item := self._item:
            self._item = None
            yield from item.close(status)
            self._output.append(item.body)

    def closing(self) -> Iterator[Json]:
        yield {"type": f"response.{self._status}", "response": self.whole(), **self._asked_timings()}

    def failure(self, error: ApiError) -> Iterator[Json]:
        """OpenAI's SDK raises at the member `error`, and Codex CLI reads the second event."""
        body = error.body()
        yield body["error"] | body | {"type": "error"}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": "rate_limit_exceeded" if error.status == 429 else code, "message": str(error)}
        yield {"type": "response.failed", "response": self.whole() | {"status": "failed", "error": cause}}

    def frame(self, event: Json) -> bytes:
        data = b"".join(json_blocks(event | {"sequence_number": self._sent_events}))
        self._sent_events += 1
        return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), data)

    def keep(self, event: Json) -> int:
        """The other events only repeat the deltas."""
        return super().keep(event) if "delta" in event else 0

    def whole(self) -> Json:
        status = self._status
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": self.model_name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": None if status == "in_progress" else self._usage(),
            **({} if self.stream else self._asked_timings()),
            **self._shown.echo,
            **_STATELESS,
        }

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


class InputTokens(Query):
    prompt_field = "input"

    def answer(self, model: ServedModel, fields: Fields) -> Json:
        request, _ = translate(fields)
        model.card(request.model or model.names[0])
        count = len(encode_prompt(model, request, must_fit=False))
        return {"object": "response.input_tokens", "input_tokens": count}
