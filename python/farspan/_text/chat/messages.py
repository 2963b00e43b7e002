"""The messages of a conversation, whichever format writes them out."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farspan import _checks
from farspan._documents.document import Document, render
from farspan._documents.uploads import read_file_part
from farspan._text.chat.values import plain_data
from farspan._text.tokens.markers import END_THINK, NO_TOKENS, ControlTokens
from farspan._text.tools.formats import HERMES, ReplyFormat

Message = Mapping[str, Any]  # as a caller gives it
Messages = list[dict[str, Any]]

# Clients and templates have these names for a reply's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# This stands after a message that is to be continued, to show where the template puts its end.
_END_MARK = "FARSPAN_END_OF_MESSAGE"
# The types of a content's parts that are text, and the key of that text.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# A part of a content has one of these as its type or as a key, and a message as a field.
_MEDIA = {
    **dict.fromkeys(("image", "images", "image_url", "input_image", "image_pil", "image_embeds"), "an image"),
    **dict.fromkeys(("video", "videos", "video_url", "input_video"), "a video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}


class Unsupported(ValueError):
    """The model's format has no place for what was given as `param`."""

    def __init__(self, message: str, param: str = "messages") -> None:
        super().__init__(message)
        self.param = param


@dataclass(frozen=True)
class Format:
    """A chat template, or a format that is built in."""

    # `render` writes the messages with the variables, and marks the format's own control tokens.
    render: Callable[[Messages, Mapping[str, Any], ControlTokens], str]
    variables: frozenset[str]  # the variables that the format reads
    words: frozenset[str]  # the roles and fields that the format may know by name
    shows_all_messages: bool = True
    is_for_tools: bool = False
    reply_format: ReplyFormat = HERMES  # how the model writes its calls
    needs_grammar: bool = (
        False  # The tools are listed in words of ours, so only a grammar ensures valid calls.
    )


@dataclass(frozen=True)
class Chat:
    """A conversation that is ready to be written."""

    format: Format
    messages: Messages
    variables: Mapping[str, Any]
    continues: bool = False  # The reply goes on from the last message, in place of a new turn.
    closes_thinking: bool = False  # The format always opens <think>, and the prompt closes it again.
    documents: Sequence[Document] = ()  # those that are written out in the messages, in order

    def with_messages(self, messages: Messages) -> "Chat":
        return dataclasses.replace(self, messages=messages)

    def with_variables(self, **variables: Any) -> "Chat":
        return dataclasses.replace(self, variables={**self.variables, **variables})

    def render(self, control: ControlTokens = NO_TOKENS) -> str:
        if self.continues:
            return self._render_unfinished(control)
        text = self.format.render(self.messages, self.variables, control)
        return f"{text}\n{control.spell(END_THINK)}\n\n" if self.closes_thinking else text

    def _render_unfinished(self, control: ControlTokens) -> str:
        """Renders up to the end of the last message's content, so that the model goes on from there."""
        *earlier, last = self.messages
        messages = [*earlier, last | {"content": f"{last['content']}{_END_MARK} "}]
        head, mark, rest = self.format.render(messages, self.variables, control).rpartition(_END_MARK)
        if not mark:
            raise Unsupported(
                "continue_final_message is set, but the chat template leaves the last message out",
                "continue_final_message",
            )
        template_trims = not rest.startswith(" ")
        return head.rstrip() if template_trims else head


def check_messages(conversation: Sequence[Message]) -> Messages:
    return check_conversation(conversation)[0]


def check_conversation(conversation: Sequence[Message]) -> tuple[Messages, list[Document]]:
    """The messages, and the documents that are written out in them."""
    messages = list(conversation) if _checks.is_list(conversation) else []
    if not messages:
        _checks.refuse("messages", "a list of at least one message", conversation)
    checked, documents = [], []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        _refuse_media(name, message)
        written, own = _write_documents(name, message)
        checked.append(_check_message(name, written))
        documents += own
    return checked, documents


def _write_documents(name: str, message: object) -> tuple[object, list[Document]]:
    """A content that has documents or files becomes text, with a blank line around each of them."""
    if not isinstance(message, Mapping):
        return message, []
    content = message.get("content")
    given = content if isinstance(content, list | tuple) else [content] * isinstance(content, Document)
    parts: list[Any] = [
        read_file_part(f"{name}.content[{index}].file", part.get("file"))
        if isinstance(part, Mapping) and part.get("type") == "file"
        else part
        for index, part in enumerate(given)
    ]
    if not (documents := [part for part in parts if isinstance(part, Document)]):
        return message, []
    paragraphs: list[str] = []
    for are_documents, run in itertools.groupby(parts, lambda part: isinstance(part, Document)):
        if are_documents:
            paragraphs += map(render, run)
        else:
            paragraphs.append(_content_text(f"the content of {name}", plain_data(name, list(run))))
    return {**message, "content": "\n\n".join(filter(None, paragraphs))}, documents


def _check_message(name: str, message: object) -> dict[str, Any]:
    """A copy whose content is a string, without the fields that are None or an empty list of calls.

    Given anything else, templates print "None" or a list's repr, or leave the content out.
    """
    copy = plain_data(name, message)
    fields = {key: value for key, value in copy.items() if value is not None} if type(copy) is dict else {}
    has_body = not fields.keys().isdisjoint({"content", "tool_calls", "refusal", *REASONING_FIELDS})
    if not (has_body and fields.get("role") and isinstance(fields["role"], str)):
        _checks.refuse(name, "a dict with a 'role' and its 'content'", message)
    for key in fields.keys() & REASONING_FIELDS:
        _checks.text(f"the reasoning of {name}", fields[key])
    if fields.get("tool_calls"):
        fields["tool_calls"] = list(check_functions(f"{name}.tool_calls", fields["tool_calls"]))
    else:
        fields.pop("tool_calls", None)
    texts = [_content_text(f"the {key} of {name}", fields.get(key, "")) for key in ("content", "refusal")]
    return fields | {"content": "\n".join(filter(None, texts))}


def _refuse_media(name: str, message: object) -> None:
    """A vision model's template would write a placeholder for each, with nothing behind it."""
    if not isinstance(message, Mapping):
        return
    content = message.get("content")
    parts = [
        part
        for part in (content if isinstance(content, list | tuple) else [content])
        if isinstance(part, Mapping)
    ]
    for place, fields in [(name, message), *((f"the content of {name}", part) for part in parts)]:
        for kind, what in _MEDIA.items():
            if str(fields.get("type")) == kind or not _is_empty(fields.get(kind)):
                raise Unsupported(f"{place} has {kind!r}, which is {what}, but Farspan reads only text")


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def _content_text(name: str, content: object) -> str:
    if isinstance(content, list):
        texts = list(map(_part_text, content))
        content = content if None in texts else "\n".join(map(str, texts))
    if not isinstance(content, str):
        _checks.refuse(name, "a string or a list of {'type': 'text', 'text': ...}", content)
    return content


def _part_text(part: object) -> str | None:
    text = part.get(_TEXT_PARTS.get(str(part.get("type")))) if isinstance(part, dict) else None
    return text if isinstance(text, str) else None


def check_functions(name: str, items: Any) -> Sequence[dict[str, Any]]:
    """Checks that each of some tool calls or tools has a function with a name."""
    if not isinstance(items, list | tuple):
        _checks.refuse(name, "a list", items)
    for index, item in enumerate(items):
        function = function_of(item) if isinstance(item, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            _checks.refuse(f"{name}[{index}]", "a dict whose 'function' has a 'name'", item)
    return items


def function_of(item: dict[str, Any]) -> Any:
    """OpenAI's form wraps the function of a call or a tool, and others give it bare."""
    return item.get("function", item)


def with_function(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return call | {"function": call["function"] | fields} if "function" in call else call | fields


def reasoning_of(message: Mapping[str, Any]) -> str:
    return next(filter(None, map(message.get, REASONING_FIELDS)), "")


def is_answered(role: str) -> bool:
    """Whether the assistant replies to messages of this role."""
    return role in ("user", "tool")


def joined(messages: Messages) -> dict[str, Any]:
    """The first message, with the contents of all as paragraphs."""
    return messages[0] | {"content": "\n\n".join(filter(None, (one["content"] for one in messages)))}


def in_call_order(messages: Messages) -> Messages:
    """Sorts tool results into the order of their calls, for a format that writes them without ids."""
    ordered: Messages = []
    places: dict[str, int] = {}
    for _, neighbours in itertools.groupby(messages, lambda message: is_answered(message["role"])):
        group = list(neighbours)
        results = [message for message in group if message["role"] == "tool"]
        in_order = iter(sorted(results, key=lambda result: places.get(str(result.get("tool_call_id")), 0)))
        for message in group:
            ordered.append(next(in_order) if message["role"] == "tool" else message)
            if calls := message.get("tool_calls"):
                places = {str(call["id"]): place for place, call in enumerate(calls) if call.get("id")}
    return ordered
