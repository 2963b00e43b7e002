"""The parameters of a chat completion that make its prompt."""

import inspect
from collections.abc import Iterator
from typing import Any

from farspan import Tokenizer, _checks
from farspan._text.chat.thinking import SWITCHES
from farspan._text.chat.values import decode_arguments
from farspan._text.tools.use import ToolUse
from farspan.serve.attachments import documents_of
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping, objects
from farspan.serve.handler import Json
from farspan.serve.reasoning import Reasoning

# A client sets a template's variables, never the template or how it is applied.
_NO_VARIABLES = {
    *("messages", "padding", "truncation", "max_length", "return_tensors"),
    *inspect.signature(Tokenizer.apply_chat_template).parameters,
} - {"documents"}


def take_prompt(fields: Fields, wishes: dict[str, Reasoning]) -> dict[str, Any]:
    """Keywords of ChatRequest."""
    messages = fields.need("messages", _messages)
    variables, sources = _take_variables(fields, wishes)
    return {
        "messages": messages,
        "use": _take_tool_use(fields),
        "variables": variables,
        "continues": fields.take("continue_final_message", _checks.boolean, False),
        "opens_a_turn": fields.take("add_generation_prompt", _checks.boolean, None),
        "adds_special_tokens": fields.take("add_special_tokens", _checks.boolean, False),
        "names": dict.fromkeys(SWITCHES, "chat_template_kwargs") | sources,
    }


def past_arguments(arguments: object) -> object:
    """A past call's arguments as templates take them. Malformed ones stay as the model wrote them."""
    decoded = decode_arguments(arguments or "{}") if isinstance(arguments, str | None) else None
    return arguments if decoded is None else decoded


def _messages(name: str, value: object) -> list[Json]:
    """Converts messages from OpenAI's form to the one that most chat templates expect."""
    messages = objects(name, value)
    for index, message in enumerate(messages):
        role = message.get("role")
        if role == "developer":
            message["role"] = "system"
        if role in ("assistant", "tool") and message.get("content") is None:
            message["content"] = ""
        if isinstance(message.get("content"), list):
            message["content"] = list(_with_documents(f"{name}[{index}].content", message["content"]))
        for call in _functions(f"{name}[{index}].tool_calls", message.get("tool_calls") or []):
            call["function"]["arguments"] = past_arguments(call["function"].get("arguments"))
    return messages


def _with_documents(name: str, parts: list[object]) -> Iterator[object]:
    for index, part in enumerate(parts):
        if isinstance(part, dict) and part.get("type") == "file":
            yield from documents_of(f"{name}[{index}]", part.get("attachment"))
        else:
            yield part


def _functions(name: str, value: object) -> list[Json]:
    items = objects(name, value)
    for index, item in enumerate(items):
        _function_name(f"{name}[{index}]", item)
    return items


def _function_name(name: str, item: Json) -> str:
    if item.get("type", "function") != "function":
        _checks.refuse(f"{name}.type", "'function'", item["type"])
    return _checks.text(
        f"{name}.function.name", mapping(f"{name}.function", item.get("function")).get("name")
    )


def _take_tool_use(fields: Fields) -> ToolUse:
    tools: list[Json] = fields.take("tools", _functions, [])
    keywords: dict[str, Any] = fields.take("tool_choice", _tool_choice, {"tools": tools}, tools=tools)
    parallel = fields.take("parallel_tool_calls", _checks.boolean, True)
    try:
        return ToolUse(**keywords, parallel=parallel)
    except ValueError as error:
        raise ApiError.bad_request(error, "tool_choice" if "tool_choice" in str(error) else "tools") from None


def _tool_choice(name: str, value: object, tools: list[Json]) -> dict[str, Any]:
    """Keywords of ToolUse."""
    if value in ("auto", "none", "required"):
        return {"tools": tools, "choice": value}
    if not isinstance(value, dict):
        _checks.refuse(name, "'auto', 'none', 'required' or an object", value)
    if value.get("type") != "allowed_tools":
        return {"tools": tools, "choice": "required", "name": _function_name(name, value)}
    name = f"{name}.allowed_tools"
    allowed = mapping(name, value.get("allowed_tools"))
    if (mode := allowed.get("mode")) not in ("auto", "required"):
        _checks.refuse(f"{name}.mode", "'auto' or 'required'", mode)
    names = {tool["function"]["name"] for tool in _functions(f"{name}.tools", allowed.get("tools"))}
    if unknown := names - {tool["function"]["name"] for tool in tools}:
        _checks.refuse(f"{name}.tools", "among the tools", min(unknown))
    # Only a forced call is sure to have a grammar. Otherwise the other tools must leave the prompt.
    chosen = [tool for tool in tools if tool["function"]["name"] in names]
    return {"tools": tools if chosen and mode == "required" else chosen, "choice": mode, "allowed": chosen}


def _take_variables(fields: Fields, wishes: dict[str, Reasoning]) -> tuple[Json, dict[str, str]]:
    """The template's variables, and the parameter that gave each."""
    given: dict[str, Json] = {
        "chat_template_kwargs": fields.take("chat_template_kwargs", template_variables, {}),
        "documents": fields.take("documents", lambda name, value: {name: objects(name, value)}, {}),
        **{name: wish.variables for name, wish in wishes.items()},
    }
    variables: Json = {}
    sources: dict[str, str] = {}
    for param, own in given.items():
        for name, value in own.items():
            if name in variables and variables[name] != value:
                raise ApiError(400, f"{sources[name]} and {param} disagree; give only one", param=param)
            variables[name], sources[name] = value, param
    return variables, sources


def template_variables(name: str, value: object) -> Json:
    variables = mapping(name, value)
    if reserved := sorted(_NO_VARIABLES & variables.keys()):
        raise ValueError(f"{name} may not set {reserved[0]}")
    return variables
