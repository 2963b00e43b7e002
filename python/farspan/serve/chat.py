"""/v1/chat/completions"""

import inspect
import json
import uuid
from typing import Any

from farspan import Piece, Tokenizer, _checks
from farspan._messages import check_messages
from farspan.serve.call import Call, Json
from farspan.serve.errors import ApiError
from farspan.serve.fields import MOST_LOGPROBS, Fields, mapping, objects
from farspan.serve.markup import END_THINK, THINK, ReplyParser
from farspan.serve.model import ServedModel
from farspan.serve.token_texts import best_first, finite

# A client sets a template's variables, never the template or how it is applied.
_NO_VARIABLES = {"messages", *inspect.signature(Tokenizer.apply_chat_template).parameters} - {"documents"}


class ChatCompletion(Call):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, fields: Fields) -> None:
        super().__init__(model, fields)
        messages = fields.need("messages", _messages)
        tools: list[Json] = fields.take("tools", _tools, [])
        if fields.take("tool_choice", _tool_choice, "auto") == "none":
            tools = []
        self._parallel_calls = fields.take("parallel_tool_calls", _checks.boolean, True)
        variables: Json = fields.take("chat_template_kwargs", _variables, {})
        continues = fields.take("continue_final_message", _checks.boolean, False)
        opens_a_turn = fields.take("add_generation_prompt", _checks.boolean, not continues)
        with_logprobs = fields.take("logprobs", _checks.boolean, False)
        self._top = fields.take("top_logprobs", _checks.integer, 0, low=0, high=MOST_LOGPROBS)
        if self._top and not with_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        limits = [
            fields.take(name, _checks.integer, 0, low=1) for name in ("max_completion_tokens", "max_tokens")
        ]
        fields.finish()

        tokenizer = model.tokenizer_for("chat")
        if not tokenizer.can_chat:
            raise ApiError(400, "this model has no chat template; use /v1/completions", param="messages")
        if tools and tokenizer.chat_template and "tools" not in str(tokenizer.chat_template):
            raise ApiError(
                400,
                "tools is not supported by this model's chat template",
                param="tools",
                code="unsupported_parameter",
            )
        text = tokenizer.apply_chat_template(
            messages,
            tools=tools or None,
            tokenize=False,
            add_generation_prompt=opens_a_turn,
            continue_final_message=continues,
            **variables,
        )
        self._add_choices(
            model.encode(text, add_special_tokens=False),
            model.markup_tokens,
            max_tokens=limits[0] or limits[1] or None,
            logprobs=self._top if with_logprobs else None,
        )
        # Further back, a tag may be the user's own text.
        before = next((tag for tag in (THINK, END_THINK) if text.rstrip().endswith(tag)), "")
        before = before or (messages[-1]["content"] if continues else "")
        self._parsers = [ReplyParser(before, with_tools=bool(tools)) for _ in self.choices]
        self._calls = [0] * len(self.choices)

    def opening(self) -> list[Json]:
        return [
            {
                "index": index,
                "delta": {"role": "assistant", "content": ""},
                "logprobs": None,
                "finish_reason": None,
            }
            for index in range(len(self.choices))
        ]

    def _render(self, index: int, piece: Piece) -> Json:
        parts = self._parsers[index].add(str(piece), last=piece.finish_reason is not None)
        calls = []
        for call in parts.calls:
            if self._parallel_calls or not self._calls[index]:
                function = {"name": call.name, "arguments": call.arguments}
                calls.append(
                    {
                        "index": self._calls[index],
                        "id": f"call_{uuid.uuid4().hex[:24]}",
                        "type": "function",
                        "function": function,
                    }
                )
                self._calls[index] += 1
        delta = {"reasoning_content": parts.reasoning, "content": parts.content, "tool_calls": calls}
        has_called = piece.finish_reason == "stop" and self._calls[index]
        return {
            "delta": {key: value for key, value in delta.items() if value},
            "logprobs": self._logprobs(piece),
            "finish_reason": "tool_calls" if has_called else piece.finish_reason,
        }

    def _logprobs(self, piece: Piece) -> Json | None:
        if (logprobs := piece.logprobs) is None:
            return None

        def entry(token: int) -> Json:
            texts = self.model.token_texts
            return {
                "token": texts.text_of(token),
                "logprob": finite(logprobs[token]),
                "bytes": list(texts.bytes_of(token)),
            }

        best = best_first(logprobs)[: self._top]
        return {"content": [{**entry(piece.token_id), "top_logprobs": list(map(entry, best))}]}

    def _as_whole(self, choice: Json) -> Json:
        message = choice.pop("delta")
        for call in message.get("tool_calls", []):
            del call["index"]
        if not message["content"] and message.keys() & {"tool_calls", "reasoning_content"}:
            message["content"] = None
        return {**choice, "message": {"reasoning_content": None, **message}}


def _messages(name: str, value: object) -> list[dict[str, Any]]:
    """From OpenAI's form to that which templates expect."""
    messages = objects(name, value)
    for index, message in enumerate(messages):
        role = message.get("role")
        if role not in ("system", "developer", "user", "assistant", "tool"):
            _checks.refuse(f"{name}[{index}].role", "system, developer, user, assistant or tool", role)
        if role == "developer":
            message["role"] = "system"
        if role == "assistant" and message.get("content") is None:
            message["content"] = ""
        if "reasoning" in message and not message.get("reasoning_content"):
            message["reasoning_content"] = message["reasoning"]
        for call in _tools(f"{name}[{index}].tool_calls", message.get("tool_calls") or []):
            call["function"]["arguments"] = _decoded(call["function"].get("arguments") or {})
    return check_messages(messages)


def _decoded(arguments: Any) -> Any:
    """A malformed call in the history stays as the model wrote it."""
    try:
        decoded = json.loads(arguments)
    except (TypeError, ValueError, RecursionError):
        return arguments
    return decoded if isinstance(decoded, dict) else arguments


def _tools(name: str, value: object) -> list[dict[str, Any]]:
    tools = objects(name, value)
    for index, tool in enumerate(tools):
        if tool.get("type", "function") != "function":
            _checks.refuse(f"{name}[{index}].type", "'function'", tool["type"])
        _checks.text(
            f"{name}[{index}].function.name",
            mapping(f"{name}[{index}].function", tool.get("function")).get("name"),
        )
    return tools


def _tool_choice(name: str, value: object) -> str:
    if value not in ("auto", "none"):
        _checks.refuse(name, "'auto' or 'none', since forcing a call is not supported", value)
    return str(value)


def _variables(name: str, value: object) -> dict[str, Any]:
    variables = mapping(name, value)
    if reserved := sorted(_NO_VARIABLES & variables.keys()):
        raise ValueError(f"{name} may not set {reserved[0]}")
    return variables
