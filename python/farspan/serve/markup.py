"""Parts a reply into reasoning, content and tool calls. The result does not depend on how the text is cut."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from farspan import _dsml

THINK, END_THINK = "<think>", "</think>"
# A tokenizer may call these special, which would hide them.
MARKUP_TOKENS = (THINK, END_THINK, "<tool_call>", "</tool_call>", "｜DSML｜")


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = field(default_factory=list)


@dataclass(frozen=True)
class _CallSyntax:
    end: str
    read: Callable[[str], list[tuple[str, Any]]]  # names and arguments, or ValueError
    may_end_after: Callable[[str], bool] = lambda body: True


def _read_json_call(body: str) -> list[tuple[str, Any]]:
    call = json.loads(body, strict=False)  # models leave line ends in strings unescaped
    if not isinstance(call, dict):
        raise ValueError("not a call")
    arguments = call.get("arguments") or {}
    return [(call.get("name", ""), json.loads(arguments) if isinstance(arguments, str) else arguments)]


def _is_outside_strings(body: str) -> bool:
    return re.sub(r"\\.", "", body).count('"') % 2 == 0


_SYNTAXES = {
    "<tool_call>": _CallSyntax("</tool_call>", _read_json_call, _is_outside_strings),
    **{
        f"<｜DSML｜{dialect.calls_tag}>": _CallSyntax(
            f"</｜DSML｜{dialect.calls_tag}>", _dsml.read_invocations
        )
        for dialect in (_dsml.V32, _dsml.V4)
    },
}


class ReplyParser:
    """Line ends around the reasoning are dropped, as is white space around calls. A call is given once it is
    whole. One that is cut off or malformed stays content, so that nothing is lost.
    """

    def __init__(self, before: str, *, with_tools: bool) -> None:
        """`before` is the prompt from the start of the reply's turn, or as much of that as is known."""
        self._openers = list(_SYNTAXES) if with_tools else []
        self._held = ""
        self._to_skip = ""  # characters that are dropped until another comes
        self._block = ("", "")  # of the calls being read: the space before them, and their opener
        self._searched = 0  # of `_held`, for the end of those calls
        self._read: Callable[[Parts], bool] = self._read_start
        if before.rfind(THINK) > before.rfind(END_THINK):
            self._enter(self._read_reasoning, skipping="\n")
        elif END_THINK in before:
            self._read = self._read_content

    def add(self, text: str, *, last: bool) -> Parts:
        self._held += text
        parts = Parts()
        while self._step(parts):
            pass
        if last and self._read == self._read_reasoning:
            parts.reasoning += self._held
        elif last:
            parts.content += "".join(self._block) + self._held
        return parts

    def _step(self, parts: Parts) -> bool:
        """Returns whether the state has changed, and so may read more."""
        self._held = self._held.lstrip(self._to_skip)
        if self._held:
            self._to_skip = ""
        return self._read(parts)

    def _enter(self, state: Callable[[Parts], bool], *, skipping: str = "", after: int = 0) -> bool:
        self._read, self._to_skip, self._held = state, skipping, self._held[after:]
        return True

    def _read_start(self, parts: Parts) -> bool:
        words = self._held.lstrip()
        if words.startswith(THINK):
            return self._enter(
                self._read_reasoning, skipping="\n", after=self._held.index(THINK) + len(THINK)
            )
        return not THINK.startswith(words) and self._enter(self._read_content)

    def _read_reasoning(self, parts: Parts) -> bool:
        text, marker = self._text_before([END_THINK], space="\n")
        parts.reasoning += text
        return bool(marker) and self._enter(
            self._read_content, skipping="\n", after=self._held.index(marker) + len(marker)
        )

    def _read_content(self, parts: Parts) -> bool:
        text, opener = self._text_before(self._openers, space=" \t\r\n" if self._openers else "")
        parts.content += text
        if not opener:
            return False
        start = self._held.index(opener)
        self._block, self._searched = (self._held[:start], opener), 0
        return self._enter(self._read_calls, after=start + len(opener))

    def _read_calls(self, parts: Parts) -> bool:
        syntax = _SYNTAXES[self._block[1]]
        end = self._held.find(syntax.end, self._searched)
        if end < 0:
            self._searched = max(self._searched, len(self._held) - len(syntax.end))
            return False
        body = self._held[:end]
        if not syntax.may_end_after(body):
            self._searched = end + 1
            return True
        calls = _valid_calls(syntax, body)
        parts.calls += calls
        if not calls:
            parts.content += "".join(self._block) + body + syntax.end
        self._block = ("", "")
        return self._enter(
            self._read_content, skipping=" \t\r\n" if calls else "", after=end + len(syntax.end)
        )

    def _text_before(self, markers: list[str], *, space: str) -> tuple[str, str]:
        """Takes the text that neither is nor may begin a marker, or the space before one. Also returns
        the first marker, if one is there."""
        held = self._held
        start, marker = min(
            ((held.index(marker), marker) for marker in markers if marker in held), default=(len(held), "")
        )
        if (
            not marker
            and (last := held.rfind("<")) >= 0
            and any(one.startswith(held[last:]) for one in markers)
        ):
            start = last
        text = held[:start].rstrip(space)
        self._held = held[len(text) :]
        return text, marker


def _valid_calls(syntax: _CallSyntax, body: str) -> list[ToolCall]:
    try:
        calls = syntax.read(body)
        if not all(
            name and isinstance(name, str) and isinstance(arguments, dict) for name, arguments in calls
        ):
            return []
        return [
            ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
            for name, arguments in calls
        ]
    except (ValueError, RecursionError):
        return []
