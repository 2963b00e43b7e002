"""The chat formats of DeepSeek-V3.2 and V4, which ship no template.

Both write the start token and then the turns, with nothing between them. A turn that asks for a reply is
followed by a cue, and then by `<think>` if that reply shows its reasoning or by `</think>` if not.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from farspan import _checks, _dsml
from farspan._messages import Render

_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"
_THINK = "<think>"
_END_THINK = "</think>"
_RESPONSE_FORMAT = "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"

_ROLES = ("system", "user", "assistant", "tool")
# DeepSeek's own encoders act on these, so they may not be passed over.
_UNSUPPORTED_FIELDS = ("task", "wo_eos", "content_blocks")


@dataclass
class _Turn:
    role: str
    text: str
    cue: str = ""
    reasoning: str = ""
    calls: list[_dsml.Call] = field(default_factory=list)
    call_id: str = ""  # that a tool's result answers


def _render_v32(messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """Tool results carry on the assistant's turn, so its reasoning stays until the user speaks again."""
    turns: list[_Turn] = []
    for role, group in itertools.groupby(_read_turns(messages, variables, _dsml.V32), lambda turn: turn.role):
        if role == "tool":
            turns.append(_v32_results(list(group), calls=len(turns[-1].calls) if turns else 0))
        elif role == "user":
            turns += [_Turn(role, _USER + turn.text, _ASSISTANT) for turn in group]
        else:
            turns += group
    return _write(turns, variables, reasons_from=_last_user_turn(turns))


def _v32_results(results: list[_Turn], *, calls: int) -> _Turn:
    if len(results) != calls:  # only its place ties a result to its call
        raise ValueError(
            f"messages must have one tool message after each tool call, got {len(results)} after {calls}"
        )
    lines = "".join(f"<result>{result.text}</result>\n" for result in results)
    return _Turn("tool", f"\n\n<function_results>\n{lines}</function_results>", "\n\n")


def _render_v4(messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    """Tool results are part of a user's turn, and a conversation with tools keeps all its reasoning."""
    turns: list[_Turn] = []
    given = _read_turns(messages, variables, _dsml.V4)
    for asks, group in itertools.groupby(given, _asks):
        if asks:
            parts = [
                f"<tool_result>{one.text}</tool_result>" if one.role == "tool" else one.text for one in group
            ]
            turns.append(_Turn("user", _USER + "\n\n".join(parts), _ASSISTANT))
        else:
            turns += group
    for turn, following in itertools.pairwise(turns):
        if following.role == "system":
            turn.cue = ""
    has_tools = any(holder.get("tools") for holder in [variables, *messages])
    drops = _switch(variables, "drop_thinking") is not False and not has_tools
    return _write(turns, variables, reasons_from=_last_user_turn(turns) if drops else 0)


FORMATS: dict[str, Render] = {"deepseek_v32": _render_v32, "deepseek_v4": _render_v4}


def _last_user_turn(turns: list[_Turn]) -> int:
    return max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)


def _write(turns: list[_Turn], variables: Mapping[str, Any], *, reasons_from: int) -> str:
    thinking = _is_thinking(variables)
    parts = [_BOS]
    for index, turn in enumerate(turns):
        reasons = thinking and index >= reasons_from
        if turn.role == "assistant" and reasons:
            parts += [turn.reasoning, _END_THINK]
        parts.append(turn.text)
        if turn.cue and (turn is not turns[-1] or variables["add_generation_prompt"]):
            parts += [turn.cue, _THINK if reasons else _END_THINK]
    return "".join(parts)


def _switch(variables: Mapping[str, Any], name: str) -> bool | None:
    return _checks.optional(_checks.boolean, name, variables.get(name))


def _is_thinking(variables: Mapping[str, Any]) -> bool:
    """As Qwen, vLLM or DeepSeek spells it."""
    mode = variables.get("thinking_mode")
    if mode not in (None, "chat", "thinking"):
        _checks.refuse("thinking_mode", "'chat' or 'thinking'", mode)
    wishes = {_switch(variables, "enable_thinking"), _switch(variables, "thinking"), mode and mode != "chat"}
    if wishes >= {True, False}:
        raise ValueError("enable_thinking, thinking and thinking_mode disagree; give only one")
    return True in wishes


def _read_turns(
    messages: list[dict[str, Any]], variables: Mapping[str, Any], dialect: _dsml.Dialect
) -> list[_Turn]:
    """A turn for each message, after a system turn for the tools if there is none."""
    # V4's releases give the same reasoning_effort different words, and config.json does not name the release.
    for name in ("documents", "reasoning_effort"):
        if variables.get(name):
            _checks.refuse(name, "left out, since the built-in DeepSeek format lacks it", variables[name])
    tools = variables["tools"]
    if tools and messages[0].get("tools"):
        raise ValueError("tools are given twice, as an argument and in messages[0]")
    turns = [_read_turn(f"messages[{index}]", one, dialect) for index, one in enumerate(messages)]
    if tools and turns[0].role == "system":
        turns[0] = _system_turn(messages[0] | {"tools": tools}, dialect)
    elif tools:
        turns.insert(0, _system_turn({"content": "", "tools": tools}, dialect))
    return _in_call_order(turns)


def _in_call_order(turns: list[_Turn]) -> list[_Turn]:
    """Results are written without their ids, so those of one reply are put in the order of its calls."""
    ordered: list[_Turn] = []
    places: dict[str, int] = {}
    for _, run in itertools.groupby(turns, _asks):
        group = list(run)
        results = [turn for turn in group if turn.role == "tool"]
        in_order = iter(sorted(results, key=lambda result: places.get(result.call_id, 0)))
        for turn in group:
            ordered.append(next(in_order) if turn.role == "tool" else turn)
            if turn.calls:
                places = {call.id: place for place, call in enumerate(turn.calls) if call.id}
    return ordered


def _asks(turn: _Turn) -> bool:
    return turn.role in ("user", "tool")


def _read_turn(name: str, message: dict[str, Any], dialect: _dsml.Dialect) -> _Turn:
    role = message["role"]
    if role not in _ROLES:
        _checks.refuse(f"the role of {name}", "'system', 'user', 'assistant' or 'tool'", role)
    for key in _UNSUPPORTED_FIELDS if role == "system" else (*_UNSUPPORTED_FIELDS, "tools"):
        if message.get(key):
            raise ValueError(f"{name} has {key!r}, which the built-in DeepSeek format does not take there")
    if role == "system":
        return _system_turn(message, dialect)
    if role == "assistant":
        return _assistant_turn(name, message, dialect)
    return _Turn(role, message["content"], call_id=str(message.get("tool_call_id", "")))


def _system_turn(message: dict[str, Any], dialect: _dsml.Dialect) -> _Turn:
    parts = [message["content"]]
    if tools := message.get("tools"):
        parts.append(dialect.write_tools("tools", tools))
    if schema := message.get("response_format"):
        parts.append(_RESPONSE_FORMAT + _dsml.to_json("response_format", schema))
    return _Turn("system", "\n\n".join(parts))


def _assistant_turn(name: str, message: dict[str, Any], dialect: _dsml.Dialect) -> _Turn:
    text = message["content"]
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not reasoning and (_END_THINK in text or text.startswith(_THINK)):  # as the model wrote it
        reasoning, _, text = text.removeprefix(_THINK).partition(_END_THINK)
    calls = _dsml.read_calls(f"{name}.tool_calls", message.get("tool_calls", []))
    if calls:
        text += "\n\n" + dialect.write_calls(calls)
    return _Turn(
        "assistant", text + _EOS, reasoning=_checks.text(f"the reasoning of {name}", reasoning), calls=calls
    )
