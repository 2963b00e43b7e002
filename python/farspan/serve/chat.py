"""/v1/chat/completions"""

import functools
import inspect
import uuid
from typing import Any

from farspan import Piece, Tokenizer, _checks
from farspan._generation import marked_text
from farspan._text.chat.messages import Unsupported
from farspan._text.chat.values import decode_arguments
from farspan._text.replies.parser import ReplyParser
from farspan.serve.call import Call, Json
from farspan.serve.errors import ApiError
from farspan.serve.fields import MAX_LOGPROBS, Fields, mapping, objects
from farspan.serve.model import ServedModel
from farspan.serve.token_texts import best_first, finite

# A client sets a template's variables, never the template or how it is applied.
_NO_VARIABLES = {"messages", *inspect.signature(Tokenizer.apply_chat_template).parameters} - {"documents"}
# The switch for reasoning as Alibaba's, Ollama's, DeepSeek's and OpenRouter's clients send it.
_THINKING_FIELDS = ("enable_thinking", "think", "thinking", "reasoning")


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
        parallel_calls = fields.take("parallel_tool_calls", _checks.boolean, True)
        variables, sources = _take_variables(fields)
        continues = fields.take("continue_final_message", _checks.boolean, False)
        opens_a_turn = fields.take("add_generation_prompt", _checks.boolean, not continues)
        with_logprobs = fields.take("logprobs", _checks.boolean, False)
        self._top = fields.take("top_logprobs", _checks.integer, 0, low=0, high=MAX_LOGPROBS)
        if self._top and not with_logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        limits = [
            fields.take(name, _checks.integer, 0, low=1) for name in ("max_completion_tokens", "max_tokens")
        ]
        fields.finish()

        tokenizer = model.tokenizer_for("chat")
        if not tokenizer.can_chat:
            raise ApiError(400, "this model has no chat template; use /v1/completions", param="messages")
        variables = {"documents": None, **variables, "tools": tools, "add_generation_prompt": opens_a_turn}
        try:
            prompt = model.encode_chat(tokenizer.prepare_chat(messages, variables, continues=continues))
        except Unsupported as error:
            param = sources.get(
                error.param, "chat_template_kwargs" if "thinking" in error.param else error.param
            )
            raise ApiError(400, str(error), param=param, code="unsupported_parameter") from None
        except ValueError as error:
            raise ApiError.bad_request(error, "messages") from None
        self._add_choices(
            prompt,
            model.markup_tokens,
            max_tokens=limits[0] or limits[1] or None,
            logprobs=self._top if with_logprobs else None,
        )
        new_parser = functools.partial(
            ReplyParser,
            prompt.last_marker,
            with_tools=bool(tools),
            control=tokenizer.vocabulary.control,
            one_call=not parallel_calls,
        )
        self._parsers = [new_parser() for _ in self.choices]
        if tools and not parallel_calls:  # The reply ends with its first call, so there is no second to drop.
            for choice in self.choices:
                choice.reply.is_complete = functools.partial(_completes_a_call, new_parser())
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
        parts = self._parsers[index].add(
            marked_text(piece),
            last=piece.finish_reason is not None,
            is_whole=piece.finish_reason == "stop",
        )
        calls = [
            {
                "index": number,
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for number, call in enumerate(parts.calls, self._calls[index])
        ]
        self._calls[index] += len(calls)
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


def _completes_a_call(parser: ReplyParser, text: str) -> bool:
    return bool(parser.add(text, last=False).calls)


def _messages(name: str, value: object) -> list[dict[str, Any]]:
    """Converts messages from OpenAI's form to the one that most chat templates expect."""
    messages = objects(name, value)
    for index, message in enumerate(messages):
        role = message.get("role")
        if role not in ("system", "developer", "user", "assistant", "tool"):
            _checks.refuse(f"{name}[{index}].role", "system, developer, user, assistant or tool", role)
        if role == "developer":
            message["role"] = "system"
        if role in ("assistant", "tool") and message.get("content") is None:
            message["content"] = ""
        for call in _tools(f"{name}[{index}].tool_calls", message.get("tool_calls") or []):
            call["function"]["arguments"] = _decoded(call["function"].get("arguments") or "{}")
    return messages


def _decoded(arguments: object) -> object:
    """A malformed call in the history stays as the model wrote it."""
    decoded = decode_arguments(arguments) if isinstance(arguments, str) else None
    return arguments if decoded is None else decoded


def _tools(name: str, value: object) -> list[dict[str, Any]]:
    tools = objects(name, value)
    for index, tool in enumerate(tools):
        if tool.get("type", "function") != "function":
            _checks.refuse(f"{name}[{index}].type", "'function'", tool["type"])
        function = mapping(f"{name}[{index}].function", tool.get("function"))
        if not isinstance(function.get("name"), str):
            _checks.refuse(f"{name}[{index}].function.name", "a string", function.get("name"))
    return tools


def _tool_choice(name: str, value: object) -> str:
    if value not in ("auto", "none"):
        _checks.refuse(name, "'auto' or 'none', since forcing a call is not supported", value)
    return str(value)


def _take_variables(fields: Fields) -> tuple[Json, dict[str, str]]:
    """The template's variables, and the parameter that gave each."""
    given: dict[str, Json] = {
        "chat_template_kwargs": fields.take("chat_template_kwargs", _variables, {}),
        "documents": fields.take("documents", lambda name, value: {name: objects(name, value)}, {}),
        "reasoning_effort": fields.take("reasoning_effort", _effort, {}),
        **{name: fields.take(name, _thinking, {}) for name in _THINKING_FIELDS},
    }
    variables: Json = {}
    sources: dict[str, str] = {}
    for param, own in given.items():
        for name, value in own.items():
            if name in variables and variables[name] != value:
                raise ApiError(400, f"{sources[name]} and {param} disagree; give only one", param=param)
            variables[name], sources[name] = value, param
    return variables, sources


def _effort(name: str, value: object) -> Json:
    return {"reasoning_effort": _checks.text(name, value)}


def _thinking(name: str, value: object) -> Json:
    """Template variables from a boolean, a reasoning effort, or an object that holds those."""
    if isinstance(value, str):
        return _effort(name, value)
    if not isinstance(value, dict):
        return {"enable_thinking": _checks.boolean(name, value)}
    options = Fields(value, f"{name}.")
    variables: Json = options.take("effort", _effort, {})
    if (kind := options.take("type", _checks.text, None)) not in (None, "enabled", "disabled"):
        _checks.refuse(f"{name}.type", "'enabled' or 'disabled'", kind)
    if (on := options.take("enabled", _checks.boolean, kind and kind == "enabled")) is not None:
        variables["enable_thinking"] = on
    if on is False or variables.get("reasoning_effort") == "none":  # There is nothing to limit or to hide.
        options.take("exclude", _checks.boolean, False)
        for budget in ("budget_tokens", "max_tokens"):
            options.take(budget, _checks.integer, 0)
    if options.take("exclude", _checks.boolean, False):
        _checks.refuse(f"{name}.exclude", "false, since the reasoning is always sent", True)
    options.finish()
    return variables


def _variables(name: str, value: object) -> dict[str, Any]:
    variables = mapping(name, value)
    if reserved := sorted(_NO_VARIABLES & variables.keys()):
        raise ValueError(f"{name} may not set {reserved[0]}")
    return variables
