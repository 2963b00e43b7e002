"""The chat formats of DeepSeek-V3.2 and V4, which ship no template.

Both write the start token and then the turns, with nothing between them. A reply comes after a cue
(the generation prompt), and then `<think>` if it shows its reasoning or `</think>` if not.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from farspan import _checks
from farspan._text.chat import dsml
from farspan._text.chat.messages import Format, Messages, is_answered, reasoning_of
from farspan._text.chat.thinking import SWITCHES, wants_thinking
from farspan._text.tokens.markers import END_THINK, THINK, ControlTokens
from farspan._text.tools.formats import DEEPSEEK_V4, DEEPSEEK_V32

_BOS = "<｜begin▁of▁sentence｜>"
_EOS = "<｜end▁of▁sentence｜>"
_USER = "<｜User｜>"
_ASSISTANT = "<｜Assistant｜>"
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
    calls: int = 0


def _render_v32(messages: Messages, variables: Mapping[str, Any], control: ControlTokens) -> str:
    """Tool results carry on the assistant's turn, so its reasoning stays until the user speaks again."""
    turns: list[_Turn] = []
    given = _read_turns(messages, variables, dataclasses.replace(dsml.V32, mark=control.mark))
    for role, group in itertools.groupby(given, lambda turn: turn.role):
        if role == "tool":
            turns.append(_v32_results(list(group), control, calls=turns[-1].calls if turns else 0))
        elif role == "user":
            turns += [_Turn(role, control.spell(_USER) + turn.text, _ASSISTANT) for turn in group]
        else:
            turns += group
    return _write(turns, variables, control, keeps_all_reasoning=False)


def _v32_results(results: list[_Turn], control: ControlTokens, *, calls: int) -> _Turn:
    if len(results) != calls:  # Only its position ties a result to its call
        raise ValueError(
            f"messages must have one tool message after each tool call, got {len(results)} after {calls}"
        )
    lines = "".join(_tagged("result", result.text, control) + "\n" for result in results)
    return _Turn("tool", "\n\n" + _tagged("function_results", f"\n{lines}", control), "\n\n")


def _render_v4(messages: Messages, variables: Mapping[str, Any], control: ControlTokens) -> str:
    """Tool results are part of a user's turn, and a conversation with tools keeps all its reasoning."""
    turns: list[_Turn] = []
    given = _read_turns(messages, variables, dataclasses.replace(dsml.V4, mark=control.mark))
    for asks, group in itertools.groupby(given, lambda turn: is_answered(turn.role)):
        if asks:
            parts = [
                _tagged("tool_result", one.text, control) if one.role == "tool" else one.text for one in group
            ]
            turns.append(_Turn("user", control.spell(_USER) + "\n\n".join(parts), _ASSISTANT))
        else:
            turns += group
    for turn, following in itertools.pairwise(turns):
        if following.role == "system":
            turn.cue = ""
    has_tools = any(holder.get("tools") for holder in [variables, *messages])
    drops = _checks.optional(_checks.boolean, "drop_thinking", variables.get("drop_thinking")) is not False
    return _write(turns, variables, control, keeps_all_reasoning=has_tools or not drops)


# reasoning_effort is not read, since V4's releases give the same effort different words, and config.json
# does not name the release.
_VARIABLES = frozenset({"tools", "add_generation_prompt", "drop_thinking", *SWITCHES})
# DeepSeek's `developer` is not OpenAI's, so it is refused and not taken for `system`.
_WORDS = frozenset({"tools", "response_format", "developer"})
FORMATS = {
    "deepseek_v32": Format(_render_v32, _VARIABLES, _WORDS, reply_format=DEEPSEEK_V32),
    "deepseek_v4": Format(_render_v4, _VARIABLES, _WORDS, reply_format=DEEPSEEK_V4),
}


def _tagged(tag: str, text: str, control: ControlTokens) -> str:
    return control.spell(f"<{tag}>") + text + control.spell(f"</{tag}>")


def _write(
    turns: list[_Turn], variables: Mapping[str, Any], control: ControlTokens, *, keeps_all_reasoning: bool
) -> str:
    turns = [_Turn("start", control.spell(_BOS)), *turns]
    _cue_every_reply(turns)
    last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    thinking = wants_thinking(variables)
    parts = []
    for index, turn in enumerate(turns):
        reasons = thinking and (keeps_all_reasoning or index >= last_user)
        if turn.role == "assistant" and reasons:
            parts += [turn.reasoning, control.spell(END_THINK)]
        parts.append(turn.text)
        if turn.cue and (turn is not turns[-1] or variables["add_generation_prompt"]):
            parts += [control.spell(turn.cue), control.spell(THINK if reasons else END_THINK)]
    return "".join(parts)


def _cue_every_reply(turns: list[_Turn]) -> None:
    """DeepSeek's encoders cue only after the user or a tool. Here the cue stands right before each reply."""
    for index, turn in enumerate(turns):
        if not turn.cue and (turn is turns[-1] or turns[index + 1].role == "assistant"):
            turn.cue = _ASSISTANT
            while turns[index].role == "system":
                index -= 1
                turns[index].cue = ""


def _read_turns(messages: Messages, variables: Mapping[str, Any], dialect: dsml.Dialect) -> list[_Turn]:
    """A turn for each message, after a system turn for the tools if there is none."""
    tools = variables["tools"]
    if tools and messages[0].get("tools"):
        raise ValueError("tools are given twice, as an argument and in messages[0]")
    turns = [_read_turn(f"messages[{index}]", one, dialect) for index, one in enumerate(messages)]
    if tools and turns[0].role == "system":
        turns[0] = _system_turn(messages[0] | {"tools": tools}, dialect)
    elif tools:
        turns.insert(0, _system_turn({"content": "", "tools": tools}, dialect))
    return turns


def _read_turn(name: str, message: dict[str, Any], dialect: dsml.Dialect) -> _Turn:
    role = message["role"]
    if role not in _ROLES:
        _checks.refuse(f"the role of {name}", "'system', 'user', 'assistant' or 'tool'", role)
    for key in (
        _UNSUPPORTED_FIELDS if role == "system" else (*_UNSUPPORTED_FIELDS, "tools", "response_format")
    ):
        if message.get(key):
            raise ValueError(f"{name} has {key!r}, which the built-in DeepSeek format does not take there")
    if role == "system":
        return _system_turn(message, dialect)
    if role == "assistant":
        return _assistant_turn(message, dialect)
    return _Turn(role, message["content"])


def _system_turn(message: dict[str, Any], dialect: dsml.Dialect) -> _Turn:
    parts = [message["content"]]
    if tools := message.get("tools"):
        parts.append(dialect.write_tools("tools", tools))
    if schema := message.get("response_format"):
        parts.append(_RESPONSE_FORMAT + dsml.to_json(schema))
    return _Turn("system", "\n\n".join(parts))


def _assistant_turn(message: dict[str, Any], dialect: dsml.Dialect) -> _Turn:
    text, reasoning = message["content"], reasoning_of(message)
    think, end_think = dialect.mark(THINK), dialect.mark(END_THINK)
    if not reasoning and (end_think in text or text.startswith(think)):  # as the model wrote it
        reasoning, _, text = text.removeprefix(think).partition(end_think)
    calls = list(map(dsml.read_call, message.get("tool_calls", [])))
    if calls:
        text += "\n\n" + dialect.write_calls(calls)
    return _Turn("assistant", text + dialect.mark(_EOS), reasoning=reasoning, calls=len(calls))
