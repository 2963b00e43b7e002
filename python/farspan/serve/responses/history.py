"""Turns the items of `input` into messages. Labels on an item, such as its id and status, are ignored."""

from farspan import _checks
from farspan.serve.agents.packing import unpack
from farspan.serve.agents.parts import Part, one_of, parts, text_or_parts
from farspan.serve.agents.turns import GAP, Said, Turns
from farspan.serve.attachments import documents_of
from farspan.serve.chat_fields import past_arguments
from farspan.serve.errors import ApiError
from farspan.serve.fields import mapping
from farspan.serve.responses.tools import SEARCH, Callee, Tools

# The types of the parts that are text, and the key of that text.
_TEXTS = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
    "encrypted_content": "encrypted_content",  # In an agent_message it is what our model wrote, as it is.
}
# Codex CLI offers every model a tool that returns an image, and sends that image with each later turn.
# A refusal would end its conversation for good.
_UNSEEN_IMAGE = "[The tool returned an image, which you cannot see, since you read only text.]"


def add_items(items: list[Part], turns: Turns, tools: Tools) -> None:
    is_at_start = True
    for item in items:
        is_reference = item.peek("role") is None and item.peek("id") is not None
        kind = item.take("type", _checks.text, "item_reference" if is_reference else "message")
        if kind != "additional_tools":
            _add_item(kind, item, turns, tools)
            is_at_start = False
        elif is_at_start:
            tools.declare(item.need("tools", parts))
        else:
            turns.add_text("system", tools.load(item.need("tools", parts)))


def _add_item(kind: str, item: Part, turns: Turns, tools: Tools) -> None:
    match kind:
        case "message":
            role = item.need("role", one_of, among=["user", "assistant", "system", "developer"])
            turns.add_text("system" if role == "developer" else role, *item.need("content", _said))
        case "agent_message":  # Codex CLI's agents write to each other, and name the sender in the text.
            turns.add_text("user", item.need("content", _text))
        case "reasoning":
            turns.add_reasoning(_reasoning(item))
        case "function_call":
            _add_call(item, "function", past_arguments(item.need("arguments", _checks.text)), turns)
        case "custom_tool_call":
            _add_call(item, "custom", {"input": item.need("input", _checks.text)}, turns)
        case "tool_search_call":
            _add_call(item, SEARCH, item.need("arguments", mapping), turns)
        case "function_call_output" | "custom_tool_call_output":
            turns.add_result(item.take("call_id", _checks.text, ""), *item.need("output", _result))
        case "tool_search_output":
            found = tools.load(item.need("tools", parts))
            turns.add_result(item.take("call_id", _checks.text, ""), found or "No tool was found.")
        case "item_reference":
            message = f"{item.path} is an item_reference, but the server stores no items; send the item"
            raise ApiError(400, message, param=item.path, code="unsupported_parameter")
        case _:
            message = f"{item.path} has the type {kind[:100]!r}, which is not supported"
            raise ApiError(400, message, param=f"{item.path}.type", code="unsupported_parameter")


def _add_call(item: Part, kind: str, arguments: object, turns: Turns) -> None:
    turns.add_call(item.need("call_id", _checks.text), Callee.named_in(item, kind).flat_name, arguments)


def _text(name: str, value: object) -> str:
    content = text_or_parts(name, value)
    return content if isinstance(content, str) else GAP.join(map(_part_text, content))


def _said(name: str, value: object) -> Said:
    if isinstance(content := text_or_parts(name, value), str):
        return [content]
    return [one for part in content for one in _part_said(part)]


def _result(name: str, value: object) -> Said:
    if isinstance(content := text_or_parts(name, value), str):
        return [content]
    said = ([_UNSEEN_IMAGE] if part.peek("type") == "input_image" else _part_said(part) for part in content)
    return [one for own in said for one in own]


def _part_said(part: Part) -> Said:
    is_file = part.peek("type") == "input_file"
    return documents_of(part.path, part.peek("attachment")) if is_file else [_part_text(part)]


def _part_text(part: Part) -> str:
    if (kind := part.need("type", _checks.text)) not in _TEXTS:
        message = f"{part.path} has the type {kind[:100]!r}, but Farspan reads only text"
        raise ApiError(400, message, param=f"{part.path}.type", code="unsupported_parameter")
    return part.need(_TEXTS[kind], _checks.text)


def _reasoning(item: Part) -> str:
    """Clients keep different fields of the item, and any one of them will do."""
    packed = item.take("encrypted_content", _checks.text, "")
    text = unpack(packed) or item.take("content", _text, "") or item.take("summary", _text, "")
    if packed and not text:
        param = f"{item.path}.encrypted_content"
        message = f"{param} was not written by Farspan, and the item has no text; leave the item out"
        raise ApiError(400, message, param=param, code="invalid_encrypted_content")
    return text
