"""Learns what a template does with tools and system messages, by rendering small conversations."""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

from farspan._text.chat.messages import Format, Messages
from farspan._text.tokens.markers import NO_TOKENS
from farspan._text.tools.formats import PROBE_NAME, ReplyFormat, format_shown_in

_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "?"}},
    "required": ["x"],
}
_TOOL = {"type": "function", "function": {"name": PROBE_NAME, "description": "?", "parameters": _PARAMETERS}}
_CALL_ID = "abcdefghi"  # Mistral's templates want nine letters.


@dataclass(frozen=True)
class ToolSupport:
    lists_tools: bool
    writes_calls: bool
    reply_format: ReplyFormat | None


@functools.lru_cache(maxsize=8)
def tool_support(format: Format) -> ToolSupport:
    """A template that fails on a plain question cannot be judged, and is trusted."""
    question = [{"role": "user", "content": "?"}]
    plain = _render(format, question)
    lists_tools = format.is_for_tools or plain is None or _render(format, question, [_TOOL]) != plain
    # Templates differ in the arguments that they take, and in the content that they want beside a call.
    texts = [
        _render(format, [*question, *_call_and_result(content, arguments)], [_TOOL]) or ""
        for content, arguments in itertools.product(("", None), ({"x": "y"}, '{"x": "y"}'))
    ]
    renamed = _render(format, [*question, *_call_and_result("", {"x": "y"}, "other")], [_TOOL])
    return ToolSupport(
        lists_tools,
        writes_calls=renamed is None or renamed != texts[0],
        reply_format=next(filter(None, map(format_shown_in, texts)), None),
    )


@functools.lru_cache(maxsize=32)
def shows_in_order(format: Format, *roles: str) -> bool:
    """Whether the template writes a message of each role, and each in its place."""
    messages = [{"role": role, "content": f"@{index}@"} for index, role in enumerate(roles)]
    text = _render(format, messages) or _render(format, messages, [_TOOL]) or ""  # Some need tools.
    places = [text.find(message["content"]) for message in messages]
    return places[0] >= 0 and places == sorted(places)


def _call_and_result(content: str | None, arguments: object, name: str = PROBE_NAME) -> Messages:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "content": "?", "tool_call_id": _CALL_ID},
    ]


def _render(format: Format, messages: Messages, tools: list[Any] | None = None) -> str | None:
    try:
        return format.render(
            messages, {"tools": tools, "documents": None, "add_generation_prompt": True}, NO_TOKENS
        )
    except ValueError:
        return None
