"""Finds what a format would leave out of a conversation, by rendering a probe with tags for its parts."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from farspan._text.chat.messages import (
    REASONING_FIELDS,
    Chat,
    Unsupported,
    function_of,
    reasoning_of,
    with_function,
)
from farspan._text.chat.values import DecodedArguments
from farspan._text.tokens.markers import END_THINK


class _Part(NamedTuple):
    message: int
    field: str  # "content", "reasoning", or a call's "name" or "arguments"
    call: int = 0


def check(chat: Chat) -> None:
    """Raises ValueError if the format fails on the conversation, or leaves out a part of it."""
    parts = list(_parts(chat))
    chat = dataclasses.replace(chat, continues=False)
    probe = _tagged(chat, parts)
    if (text := _try_render(probe)) is None:  # The template may test what a message says.
        probe, text, parts = chat, chat.render(), []
    for name in ("tools", "documents"):
        is_trusted = name == "tools" and chat.format.is_for_tools
        if (
            chat.variables[name]
            and not is_trusted
            and _try_render(probe.with_variables(**{name: None})) == text
        ):
            raise Unsupported(f"{name} is not supported by this model's chat template", name)
    if chat.format.shows_all_messages:
        _check_parts(chat, parts, text)
        _check_cue(probe, text)


def cue_of(chat: Chat) -> str:
    """A text that ends with the format's generation prompt, which is called the cue here."""
    question = [{"role": "user", "content": "?"}]
    return _try_render(Chat(chat.format, question, {**chat.variables, "add_generation_prompt": True})) or ""


def shows_name(chat: Chat, role: str) -> bool:
    roles = ["system", "user"] if role == "system" else ["user", "assistant"]
    messages = [{"role": one, "content": "?", **({"name": _tag(0)} if one == role else {})} for one in roles]
    return _tag(0) in (_try_render(Chat(chat.format, messages, chat.variables)) or "")


def closes_reasoning_twice(chat: Chat) -> bool:
    """Whether the format writes an empty reasoning_content before a content that has its own reasoning."""
    whole = f"{_tag(0)}{END_THINK}{_tag(1)}"
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": whole}]
    before, found, _ = (_try_render(Chat(chat.format, messages, chat.variables)) or "").partition(whole)
    return bool(found) and before.rstrip().endswith(END_THINK) and "reasoning_content" in chat.format.words


def _check_parts(chat: Chat, parts: list[_Part], text: str) -> None:
    shown = set(re.findall(r"@\d+@", text))
    # A tag is also lost where a template shortens what it writes, so one part of each kind is tried itself.
    missing = {
        (chat.messages[part.message]["role"], part.field): part
        for number, part in reversed(list(enumerate(parts)))
        if _tag(number) not in shown
    }
    for (role, _), part in missing.items():
        if _try_render(_tagged(chat, [part])) == chat.render():
            field = f"tool_calls[{part.call}]" if part.field in ("name", "arguments") else part.field
            raise Unsupported(
                f"the chat template has no place for the {field} of messages[{part.message}], "
                f"whose role is {role[:100]!r}"
            )


def _check_cue(chat: Chat, text: str) -> None:
    """Some templates cue the assistant only after the user. The model would then write anyone's turn."""
    is_asked = chat.variables["add_generation_prompt"] and "add_generation_prompt" in chat.format.variables
    if (
        is_asked
        and chat.messages[-1]["role"] == "assistant"
        and _try_render(chat.with_variables(add_generation_prompt=False)) == text
    ):
        raise Unsupported(
            "messages end with the assistant's, after which the chat template starts no reply; "
            "to go on from it, set continue_final_message"
        )


def _parts(chat: Chat) -> Iterator[_Part]:
    """Formats drop the reasoning of finished replies on purpose, as the models were trained."""
    for index, message in enumerate(chat.messages):
        if message["content"] and not message["content"].isspace():
            yield _Part(index, "content")
        for place, call in enumerate(message.get("tool_calls", [])):
            yield _Part(index, "name", place)
            if function_of(call).get("arguments") not in (None, "", "{}", {}):
                yield _Part(index, "arguments", place)
    if chat.continues and reasoning_of(chat.messages[-1]).strip():
        yield _Part(len(chat.messages) - 1, "reasoning")


def _tag(number: int) -> str:
    return f"@{number}@"


def _tagged(chat: Chat, parts: list[_Part]) -> Chat:
    """Each part is replaced by a tag with its number."""
    messages = [
        one | {"tool_calls": list(one["tool_calls"])} if "tool_calls" in one else dict(one)
        for one in chat.messages
    ]
    for number, part in enumerate(parts):
        message, tag = messages[part.message], _tag(number)
        if part.field == "content":
            message["content"] = tag
        elif part.field == "reasoning":
            message |= dict.fromkeys(message.keys() & REASONING_FIELDS, tag)
        else:
            call = message["tool_calls"][part.call]
            value = tag if part.field == "name" else _arguments_like(function_of(call)["arguments"], tag)
            message["tool_calls"][part.call] = with_function(call, **{part.field: value})
    return chat.with_messages(messages)


def _arguments_like(arguments: object, tag: str) -> Any:
    source = f'{{"x": "{tag}"}}'
    if isinstance(arguments, dict):
        return DecodedArguments({"x": tag}, source)
    return source if isinstance(arguments, str) else [tag]


def _try_render(chat: Chat) -> str | None:
    try:
        return chat.render()
    except ValueError:
        return None
