"""Fits a conversation to a model's format, so that all of it is either written or refused by name."""

import dataclasses
import difflib
import json
from collections.abc import Callable, Iterator
from typing import Any

from farspan._text.chat import omissions
from farspan._text.chat.messages import (
    REASONING_FIELDS,
    Chat,
    Format,
    Messages,
    Unsupported,
    function_of,
    in_call_order,
    reasoning_of,
    with_function,
)
from farspan._text.chat.thinking import EFFORTS, SWITCHES, efforts_near, switches, wants_thinking
from farspan._text.chat.values import DecodedArguments, arguments_as_dict
from farspan._text.tokens.markers import END_THINK, THINK

_ROLES = ("system", "user", "assistant", "tool", "function", "ipython")
# These fields carry something for the model. Others, such as ids and dates, are labels.
_PAYLOADS = (
    *("files", "attachments", "documents"),
    *("function_call", "tool_call", "functions", "tools", "response_format", "prefix", "partial"),
)
# A template need not read these: they are checked elsewhere, or ask for nothing by themselves.
_NOT_VARIABLES = ("tools", "documents", "add_generation_prompt", "bos_token", "eos_token", *SWITCHES)
# Front ends send these to every model. They say whether past replies keep their reasoning.
_ABOUT_PAST_REASONING = ("preserve_thinking", "clear_thinking", "drop_thinking", "truncate_history_thinking")


def fit(chat: Chat) -> Chat:
    if chat.continues and "tool_calls" in chat.messages[-1]:
        raise Unsupported(
            "continue_final_message cannot go on from a message with tool_calls", "continue_final_message"
        )
    chat = _with_thinking(chat.with_messages(_in_known_fields(chat.format, chat.messages)))
    chat = _with_names(_with_reasoning_apart(chat))
    _check_variables(chat)
    problems = []
    for messages in _rewordings(chat.messages):
        try:
            omissions.check(chat.with_messages(messages))
        except ValueError as error:
            problems.append(error)
        else:
            _check_roles(chat)  # A template's own refusal says more, so it comes first.
            return _with_thinking_closed(chat.with_messages(messages))
    raise problems[0]


def _in_known_fields(format: Format, messages: Messages) -> Messages:
    fitted = []
    for index, given in enumerate(messages):
        message = dict(given)
        for field in _PAYLOADS:
            if message.get(field) and field not in format.words:
                raise Unsupported(
                    f"messages[{index}] has {field!r}, which the chat template has no place for"
                )
        if message["role"] == "developer" and "developer" not in format.words:
            message["role"] = "system"
        if reasoning := reasoning_of(message):
            message |= {
                name: message.get(name) or reasoning for name in REASONING_FIELDS if name in format.words
            }
        fitted.append(message)
    return fitted if "tool_call_id" in format.words else in_call_order(fitted)


def _with_reasoning_apart(chat: Chat) -> Chat:
    """A reply may be passed back whole. Most templates take its reasoning out, but Qwen3.8's does not."""

    def is_whole(message: dict[str, Any]) -> bool:
        return (
            message["role"] == "assistant" and END_THINK in message["content"] and not reasoning_of(message)
        )

    def apart(message: dict[str, Any]) -> dict[str, Any]:
        reasoning, _, answer = message["content"].partition(END_THINK)
        reasoning = reasoning.lstrip().removeprefix(THINK).strip("\n")
        return message | {"reasoning_content": reasoning, "content": answer.lstrip("\n")}

    if not (any(map(is_whole, chat.messages)) and omissions.closes_reasoning_twice(chat)):
        return chat
    return chat.with_messages([apart(one) if is_whole(one) else one for one in chat.messages])


def _with_names(chat: Chat) -> Chat:
    """Where the format does not write a speaker's name, the name goes before the content."""
    names: dict[str, set[str]] = {"system": set(), "user": set(), "assistant": set()}
    for message in chat.messages:
        if message.get("name") and message["role"] in names:  # A result's name only repeats its call's.
            names[message["role"]].add(str(message["name"]))
    if len(names["assistant"]) == 1:  # A single name tells nobody apart, and the model would copy it.
        del names["assistant"]
    roles = [role for role, own in names.items() if own and not omissions.shows_name(chat, role)]
    messages = [
        one | {"content": f"{one['name']}: {one['content']}"}
        if one["role"] in roles and one.get("name")
        else one
        for one in chat.messages
    ]
    return chat.with_messages(messages)


def _check_roles(chat: Chat) -> None:
    for index, message in enumerate(chat.messages):
        if (role := message["role"]) not in _ROLES and role not in chat.format.words:
            raise Unsupported(
                f"the role of messages[{index}] must be 'system', 'user', 'assistant', 'tool' or one that "
                f"the chat template names, got {role[:100]!r}"
            )


def _with_thinking(chat: Chat) -> Chat:
    """Sets each switch that the format reads to what any of them asks for."""
    reads, variables = chat.format.variables, dict(chat.variables)
    # A template's own modes may be others than DeepSeek's.
    wish = wants_thinking(variables | ({"thinking_mode": None} if "thinking_mode" in reads else {}))
    effort = variables.pop("reasoning_effort", None)
    if wish is None and effort is not None and not reads.isdisjoint(SWITCHES):
        wish = True
    if wish is not None:
        variables |= {name: on for name, on in switches(wish).items() if variables.get(name) is None}
    chat = dataclasses.replace(chat, variables=variables)
    return chat if effort is None else _with_effort(chat, effort)


def _with_effort(chat: Chat, effort: Any) -> Chat:
    """Agents send an effort to every model. Where the template has no such level, it is only the switch."""
    if "reasoning_effort" not in chat.format.variables:
        if effort not in EFFORTS:
            raise Unsupported(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, got {str(effort)[:100]!r}",
                "reasoning_effort",
            )
        return chat
    levels = efforts_near(effort) if effort in EFFORTS[1:] else [effort]
    for level in levels:
        if omissions.cue_of(leveled := chat.with_variables(reasoning_effort=level)):
            return leveled
    return chat if effort == "none" else chat.with_variables(reasoning_effort=effort)


def _with_thinking_closed(chat: Chat) -> Chat:
    """A format without a switch either always opens the reasoning, or never does."""
    wish = chat.variables.get("enable_thinking")
    if wish is None or not chat.format.variables.isdisjoint(SWITCHES):
        return chat
    always_thinks = omissions.cue_of(chat).rstrip().endswith(THINK)
    if wish and not always_thinks:
        raise Unsupported(
            "enable_thinking is on, but this model's chat template has no way to turn thinking on",
            "enable_thinking",
        )
    closes = always_thinks and not wish and chat.variables["add_generation_prompt"]
    return dataclasses.replace(chat, closes_thinking=closes)


def _check_variables(chat: Chat) -> None:
    """Clients turn off what any model may have, so an unread variable may be off unless it is misspelt."""
    reads = chat.format.variables
    has_reasoning = any(
        one["role"] == "assistant" and (reasoning_of(one) or END_THINK in one["content"])
        for one in chat.messages
    )
    for name, value in chat.variables.items():
        if name in reads or name in _NOT_VARIABLES or value is None:
            continue
        if (name in _ABOUT_PAST_REASONING and not has_reasoning) or (name, value) == ("thinking_budget", -1):
            continue
        alike = difflib.get_close_matches(name[:100], reads, n=1, cutoff=0.85)
        if value or alike:
            advice = f"; it reads {alike[0]}" if alike else ""
            raise Unsupported(f"{name[:100]} is not a variable of this model's chat template{advice}", name)


def _rewordings(messages: Messages) -> Iterator[Messages]:
    """The same conversation in the forms that templates expect, the given one first."""
    yield messages
    if not any("tool_calls" in message for message in messages):
        return
    forms = [messages, *(_with_arguments(messages, form) for form in (arguments_as_dict, _as_json))]
    yield from forms[1:]
    yield from map(_words_before_calls, forms)
    if any(len(message.get("tool_calls", ())) > 1 for message in messages):
        yield from (_words_before_calls(_one_call_each(form)) for form in forms)


def _as_json(arguments: object) -> str:
    if isinstance(arguments, str | DecodedArguments):
        return str(arguments)
    return json.dumps({} if arguments is None else arguments, ensure_ascii=False)


def _with_arguments(messages: Messages, form: Callable[[Any], object]) -> Messages:
    def convert(call: dict[str, Any]) -> dict[str, Any]:
        return with_function(call, arguments=form(function_of(call).get("arguments")))

    return [
        one | {"tool_calls": list(map(convert, one["tool_calls"]))} if "tool_calls" in one else one
        for one in messages
    ]


def _words_before_calls(messages: Messages) -> Messages:
    """Some templates write either a reply's content or its calls, so each gets a message."""
    split = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            split += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            split.append(message)
    return split


def _one_call_each(messages: Messages) -> Messages:
    """Llama 3's templates take one call in a message. Each further one follows the result of the last."""
    split: Messages = []
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if waiting and message["role"] != "tool":
            break
        if waiting and split[-1]["role"] == "tool":
            split.append(waiting.pop(0))
        first, *others = message.get("tool_calls") or [None]
        split.append(message | {"tool_calls": [first]} if others else message)
        waiting += [{"role": message["role"], "content": "", "tool_calls": [call]} for call in others]
    return messages if waiting else split  # Without its result a call has no place.
