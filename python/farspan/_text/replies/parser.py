"""Parses a reply into reasoning, content and tool calls, with the same result however the text is chunked."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from farspan._text.chat import dsml
from farspan._text.chat.values import valid_text
from farspan._text.replies.calls import Calls, is_outside_strings, read_dsml_calls, read_json_calls
from farspan._text.tokens.markers import CALL, DSML, END_CALL, END_THINK, NO_TOKENS, THINK, ControlTokens

_SPACE = " \t\r\n"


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
    read: Callable[[str], Calls]  # It raises ValueError for a malformed body.
    may_end_after: Callable[[str], bool] = lambda body: True


@functools.lru_cache(maxsize=8)
def _syntaxes(control: ControlTokens, one_call: bool) -> dict[str, _CallSyntax]:
    """The syntaxes of tool calls, by their opening markers as those stand in a marked text."""

    def read_json(body: str) -> Calls:
        return read_json_calls(control.unmark(body))

    def read_dsml(body: str) -> Calls:
        return read_dsml_calls(body + end_invoke if one_call else body, control.spell(DSML), control)

    end_invoke = control.mark(f"</{DSML}invoke>")
    syntaxes = {control.spell(CALL): _CallSyntax(control.spell(END_CALL), read_json, is_outside_strings)}
    for tag in (dsml.V32.calls_tag, dsml.V4.calls_tag):
        end = end_invoke if one_call else control.mark(f"</{DSML}{tag}>")
        syntaxes[control.mark(f"<{DSML}{tag}>")] = _CallSyntax(end, read_dsml)
    return syntaxes


class ReplyParser:
    """Line ends around the reasoning are dropped, as is white space around calls. A call is given once it is
    whole. One that is cut off or malformed stays content, so that nothing is lost.

    The text is marked, so a marker that the vocabulary has as a token counts only as that token.
    """

    def __init__(
        self, before: str, *, with_tools: bool, control: ControlTokens = NO_TOKENS, one_call: bool = False
    ) -> None:
        """`before` is the last marker of reasoning in the reply's own turn of the prompt, if there is one."""
        self._control = control
        self._think, self._end_think = control.spell(THINK), control.spell(END_THINK)
        self._syntaxes = _syntaxes(control, one_call) if with_tools else {}
        self._one_call, self._has_called = one_call, False
        self._held = ""
        self._to_skip = ""  # characters that are dropped until another comes
        self._block = ("", "")  # the white space before the calls being read, and their opening marker
        self._searched = 0  # how far `_held` has been searched for a closing marker
        self._read: Callable[[Parts], bool] = self._read_start
        if before == THINK:
            self._enter(self._read_reasoning, skipping="\n")
        elif before == END_THINK:
            self._read = self._read_content

    def add(self, text: str, *, last: bool, is_whole: bool = False) -> Parts:
        """`is_whole` says that the reply ended by itself, and was not cut off."""
        self._held += text
        parts = Parts()
        self._read_all(parts)
        if last:
            self._finish(parts, is_whole=is_whole)
        return Parts(self._control.unmark(parts.reasoning), self._control.unmark(parts.content), parts.calls)

    def _read_all(self, parts: Parts) -> None:
        """A state returns whether it has changed to another, which may read more."""
        while True:
            self._held = self._held.lstrip(self._to_skip)
            if self._held:
                self._to_skip = ""
            if not self._read(parts):
                return

    def _finish(self, parts: Parts, *, is_whole: bool) -> None:
        if self._read == self._read_draft:
            self._finish_draft(parts, is_whole=is_whole)
        elif self._read == self._read_reasoning:
            parts.reasoning += self._held
        elif not (is_whole and self._read == self._read_calls and self._take_calls(self._held, parts)):
            parts.content += "".join(self._block) + self._held

    def _enter(self, state: Callable[[Parts], bool], *, skipping: str = "", after: int = 0) -> bool:
        self._read, self._to_skip, self._held, self._searched = state, skipping, self._held[after:], 0
        return True

    def _read_start(self, parts: Parts) -> bool:
        words = self._held.lstrip()
        if words.startswith(self._think):
            after = self._held.index(self._think) + len(self._think)
            return self._enter(self._read_reasoning, skipping="\n", after=after)
        return not self._think.startswith(words) and self._enter(self._read_content)

    def _read_reasoning(self, parts: Parts) -> bool:
        text, marker = self._text_before([self._end_think, *self._syntaxes], space="\n")
        parts.reasoning += text
        if marker == self._end_think:
            return self._enter(
                self._read_content, skipping="\n", after=self._held.index(marker) + len(marker)
            )
        return bool(marker) and self._enter(self._read_draft)

    def _read_draft(self, parts: Parts) -> bool:
        """A call within the reasoning is only a draft if an answer follows. Until then it is held."""
        end = self._find(self._end_think)
        after = end + len(self._end_think)
        if end < 0 or not self._held[after:].strip():
            return False
        parts.reasoning += self._held[:end].rstrip("\n")
        return self._enter(self._read_content, skipping="\n", after=after)

    def _finish_draft(self, parts: Parts, *, is_whole: bool) -> None:
        """Without an answer, the model meant its calls, unless it went on to reason and then closed."""
        draft, end, rest = self._held.partition(self._end_think)
        answer = Parts()
        if is_whole:
            self._held = draft
            self._enter(self._read_content)
            self._read_all(answer)
            self._finish(answer, is_whole=True)
        if answer.calls and not (end and answer.content.strip()):
            parts.content += answer.content
            parts.calls += answer.calls
        else:
            parts.reasoning += draft.rstrip("\n") if end else draft
            parts.content += rest.lstrip("\n")

    def _read_content(self, parts: Parts) -> bool:
        openers = [] if self._one_call and self._has_called else list(self._syntaxes)
        text, opener = self._text_before(openers, space=_SPACE if openers else "")
        parts.content += text
        if not opener:
            return False
        start = self._held.index(opener)
        self._block = (self._held[:start], opener)
        return self._enter(self._read_calls, after=start + len(opener))

    def _read_calls(self, parts: Parts) -> bool:
        syntax = self._syntaxes[self._block[1]]
        if (end := self._find(syntax.end)) < 0:
            return False
        body = self._held[:end]
        if not syntax.may_end_after(body):
            self._searched = end + 1
            return True
        if not (has_calls := self._take_calls(body, parts)):
            parts.content += "".join(self._block) + body + syntax.end
        self._block = ("", "")
        return self._enter(
            self._read_content, skipping=_SPACE if has_calls else "", after=end + len(syntax.end)
        )

    def _take_calls(self, body: str, parts: Parts) -> bool:
        try:
            calls = self._syntaxes[self._block[1]].read(body)
            written = [ToolCall(name, _to_json(arguments)) for name, arguments in calls]
        except (ValueError, RecursionError):
            return False
        allowed = 1 if self._one_call else len(calls)
        parts.calls += written[:allowed]
        parts.content += "\n".join(
            _to_json({"name": name, "arguments": given}) for name, given in calls[allowed:]
        )
        self._has_called |= bool(calls)
        return bool(calls)

    def _find(self, marker: str) -> int:
        """Searches each part of the held text once."""
        start = self._held.find(marker, self._searched)
        self._searched = max(self._searched, len(self._held) - len(marker) if start < 0 else start)
        return start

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


def _to_json(value: object) -> str:
    """A model may escape half of an emoji, which a client could not encode again."""
    return valid_text(json.dumps(value, ensure_ascii=False, allow_nan=False))
