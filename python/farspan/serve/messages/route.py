"""/v1/messages and /v1/messages/count_tokens"""

import contextlib
from collections.abc import Iterator

from farspan.serve.call import Progress
from farspan.serve.conversation import ChatRequest, Conversation, Delta, Finish, encode_prompt
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields
from farspan.serve.handler import Json, Query
from farspan.serve.messages.content import Content
from farspan.serve.messages.request import translate
from farspan.serve.model import ServedModel

_TOO_LONG = "context_length_exceeded"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class Message(Conversation):
    id_prefix = "msg_"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        request, shown = translate(model, fields)
        try:
            super().__init__(model, request)
        except ApiError as error:
            raise (_too_long(model, request) if error.code == _TOO_LONG else error) from None
        self.generates = shown.max_tokens != 0
        self._max_tokens = shown.max_tokens
        self._content = Content(omits_thinking=shown.omits_thinking)
        self._has_started = False
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}, "request_id": None}

    def keep_alive(self) -> bytes:
        return self.frame({"type": "ping"})

    def render_progress(self, progress: Progress) -> Iterator[Json]:
        yield {"type": "ping", "prompt_progress": progress.report()}

    def write(self, delta: Delta) -> Iterator[Json]:
        if not self._has_started:  # Only now is it known how many tokens were cached.
            self._has_started = True
            usage = self._usage() | {"output_tokens": 0, "output_tokens_details": None}
            yield {"type": "message_start", "message": self.whole() | {"usage": usage}}
        if self.generates:
            yield from self._content.write(delta)
        if delta.finish:
            self._stop |= self._stop_of(delta.finish)

    def _stop_of(self, finish: Finish) -> Json:
        if finish.reason == "length" or not self.generates:
            usage = self.usage()
            fills_context = usage.prompt_tokens + usage.completion_tokens >= self.model.max_model_len
            is_early = fills_context and usage.completion_tokens != self._max_tokens
            return {"stop_reason": "model_context_window_exceeded" if is_early else "max_tokens"}
        if finish.reason == "tool_calls":
            return {"stop_reason": "tool_use"}
        if isinstance(finish.stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": finish.stop}
        return {"stop_reason": "end_turn"}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop, "usage": self._usage()}
        yield {"type": "message_stop"}

    def whole(self) -> Json:
        heading = {"id": self.id, "type": "message", "role": "assistant", "model": self.model_name}
        return heading | {"content": self._content.blocks, **self._stop, "usage": self._usage()}

    def _usage(self) -> Json:
        """The three kinds of input add up to the prompt."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


def _too_long(model: ServedModel, request: ChatRequest) -> ApiError:
    """Claude Code compacts at Anthropic's words, and reads from the numbers how much it must drop."""
    limit = model.max_prompt_tokens
    excess = f"far more than the maximum of {limit} tokens"
    with contextlib.suppress(ApiError):
        excess = f"{len(encode_prompt(model, request, must_fit=False))} tokens > {limit} maximum"
    return ApiError(400, f"prompt is too long: {excess}", param="messages", code=_TOO_LONG)


class CountTokens(Query):
    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        return Message.error_body(error)

    def answer(self, model: ServedModel, fields: Fields) -> Json:
        request, _ = translate(model, fields)
        model.card(request.model or model.names[0])
        return {"input_tokens": len(encode_prompt(model, request, must_fit=False))}
