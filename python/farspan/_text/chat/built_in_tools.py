"""For a template that has no place for tools: they, their calls and their results go into plain turns."""

import dataclasses
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from farspan._text.chat.messages import Format, Messages, check_functions, function_of, is_answered, joined
from farspan._text.chat.probes import tool_support
from farspan._text.chat.system_messages import with_system_anywhere
from farspan._text.chat.values import arguments_as_dict
from farspan._text.tokens.markers import END_RESULT, RESULT, ControlTokens
from farspan._text.tools.formats import HERMES, HERMES_LIST, ReplyFormat

Mark = Callable[[str], str]

# Small models are sensitive to these words. With a shorter warning, SmolLM2-1.7B answers "Hello!" by a call.
_BEFORE_TOOLS = "You can call these tools:\n<tools>"
_AFTER_TOOLS = """</tools>

To use a tool, write {example}

Most messages need no tool. If no tool above fits the message, do not call one: answer it yourself, in plain \
words, as a helpful assistant."""
_EXAMPLE = ("tool_name", {"argument_name": "value"})
_AFTER_RESULTS = "Use this to answer my request in plain words, unless it needs a further step."


def with_tools(format: Format, *, has_tools: bool) -> Format:
    """Adds what the template lacks for a conversation that has tools, or only earlier calls."""
    support = tool_support(format)
    own, plain = support.reply_format, with_system_anywhere(format)
    if support.lists_tools and (support.writes_calls or own is None):
        return dataclasses.replace(plain, reply_format=own or HERMES)
    if not has_tools and support.writes_calls and own is None:
        return plain
    form = own or HERMES_LIST

    def render(messages: Messages, variables: Mapping[str, Any], control: ControlTokens) -> str:
        messages = [_with_calls_as_text(message, form, control.mark) for message in messages]
        if own is None:
            messages = _with_results_as_text(messages, control.mark)
        if variables["tools"] and not support.lists_tools:
            messages = _with_instructions(messages, _instructions(variables["tools"], form, control.mark))
            variables = {**variables, "tools": None}
        return plain.render(messages, variables, control)

    return dataclasses.replace(
        format,
        render=render,
        words=format.words - {"tool_call_id"},
        reply_format=form,
        needs_grammar=not support.lists_tools,
    )


def _instructions(tools: object, form: ReplyFormat, mark: Mark) -> str:
    """`strict` is for the grammar, and tells the model nothing."""
    functions = [
        {key: value for key, value in function_of(tool).items() if key != "strict"}
        for tool in check_functions("tools", tools)
    ]
    listed = json.dumps([{"type": "function", "function": one} for one in functions], ensure_ascii=False)
    return mark(_BEFORE_TOOLS) + listed + mark(_AFTER_TOOLS.format(example=form.write([_EXAMPLE])))


def _with_instructions(messages: Messages, instructions: str) -> Messages:
    system = {"role": "system", "content": instructions}
    if messages[0]["role"] != "system":
        return [system, *messages]
    return [joined([messages[0], system]), *messages[1:]]


def _with_calls_as_text(message: dict[str, Any], form: ReplyFormat, mark: Mark) -> dict[str, Any]:
    if "tool_calls" not in message:
        return message
    rest = dict(message)
    functions = map(function_of, rest.pop("tool_calls"))
    calls = form.write([(one["name"], arguments_as_dict(one.get("arguments"))) for one in functions], mark)
    return rest | {"content": rest["content"] + form.gap + calls if rest["content"].strip() else calls}


def _with_results_as_text(messages: Messages, mark: Mark) -> Messages:
    """Results and the user's words beside them are one turn, since many templates want roles to alternate."""
    turns: Messages = []
    start, end = mark(f"{RESULT}\n"), mark(f"\n{END_RESULT}")
    for _, neighbours in itertools.groupby(messages, lambda message: is_answered(message["role"])):
        group = list(neighbours)
        if all(message["role"] != "tool" for message in group):
            turns += group
            continue
        texts = [start + one["content"] + end if one["role"] == "tool" else one["content"] for one in group]
        texts += [_AFTER_RESULTS] if group[-1]["role"] == "tool" else []
        turns.append({"role": "user", "content": "\n".join(texts)})
    return turns
