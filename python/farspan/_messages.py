"""The messages of a conversation, whichever format writes them out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from farspan import _checks

# From checked messages and the variables of a template to the prompt.
Render = Callable[[list[dict[str, Any]], Mapping[str, Any]], str]

# Stands after a message that is to be continued, to show where the template puts its end.
_END_MARK = "FARSPAN_END_OF_MESSAGE"


def check_messages(conversation: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    messages = list(conversation) if _checks.is_list(conversation) else []
    if not messages:
        _checks.refuse("messages", "a list of at least one message", conversation)
    return [_check_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _check_message(name: str, message: object) -> dict[str, Any]:
    """A copy whose content is a string, without the fields that are None.

    Given anything else, templates print "None" or a list's repr, or leave the content out.
    """
    fields = message if isinstance(message, Mapping) else {}
    fields = {key: value for key, value in fields.items() if value is not None}
    if not fields.get("role") or fields.keys().isdisjoint({"content", "tool_calls"}):
        _checks.refuse(name, "a dict with a 'role' and its 'content'", message)
    return fields | {"content": _content_text(f"the content of {name}", fields.get("content", ""))}


def _content_text(name: str, content: object) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        _checks.refuse(name, "a string or a list of {'type': 'text', 'text': ...}", content)
    return _checks.text(name, content)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def render_unfinished(render: Render, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """Up to the end of the last message's content, so that the model goes on from there."""
    marked = messages[-1] | {"content": f"{messages[-1]['content']}{_END_MARK} "}
    head, mark, tail = render([*messages[:-1], marked], variables).rpartition(_END_MARK)
    if not mark:
        raise ValueError("continue_final_message is set, but the chat template leaves the last message out")
    template_trims = not tail.startswith(" ")
    return head.rstrip() if template_trims else head
