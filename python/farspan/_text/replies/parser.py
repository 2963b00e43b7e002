"""Parses a reply into reasoning, content and tool calls, with the same result however the text is chunked."""

import re
from dataclasses import dataclass, field

from farspan._text.chat.prompts import ChatPrompt
from farspan._text.replies.calls import CallReader
from farspan._text.tokens.markers import END_THINK, THINK, ControlTokens
from farspan._text.tools.pieces import CallPiece
from farspan._text.tools.source import SPACE, Reading, Source
from farspan._text.tools.use import ToolUse

__all__ = ["CallPiece", "Parts", "ReplyParser"]

_BLANKS, _LINE_ENDS = re.compile(r"\s*"), re.compile(r"\n*")


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """Line ends around the reasoning are dropped, as is white space around calls. A call begins once its name
    is whole, and its arguments follow as they are written. What gets no name stays content.

    The text is marked, so a marker that the vocabulary has as a token counts only as that token.
    """

    def __init__(self, prompt: ChatPrompt, control: ControlTokens, use: ToolUse) -> None:
        self._control, self._form, self._use = control, prompt.reply_format, use
        self._think, self._end_think = control.spell(THINK), control.spell(END_THINK)
        self._source = Source(control)
        self._calls = CallReader(self._source, self._form, use)
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._drafted: list[CallPiece] = []
        self._reading = self._read(prompt.last_marker)

    @property
    def is_done(self) -> bool:
        """Whether the reply has made the one call that it may. It ends there, and more text is not read."""
        return self._calls.is_done

    def add(self, text: str, *, last: bool, is_whole: bool = False) -> Parts:
        """`is_whole` says that the reply ended by itself, and was not cut off."""
        if not self.is_done:
            self._source.feed(text, last=last, is_whole=is_whole)
            next(self._reading, None)
        reasoning, content = (self._control.unmark("".join(one)) for one in (self._reasoning, self._content))
        parts = Parts(reasoning, content, self._drafted + self._calls.writer.take_pieces())
        self._reasoning.clear()
        self._content.clear()
        self._drafted = []
        return parts

    def _read(self, last_marker: str) -> Reading[None]:
        source, space = self._source, ""
        if not last_marker:
            space = yield from source.span(_BLANKS)
            if source.advance(len((yield from source.sees(self._think)))):
                last_marker = THINK
        if last_marker == THINK:
            space = yield from self._read_reasoning()
        yield from self._read_content(space)

    def _read_reasoning(self) -> Reading[str]:
        """Returns the white space that it has taken of the answer."""
        source = self._source
        yield from source.span(_LINE_ENDS)
        space, marker = yield from self._copy(
            self._reasoning, "", "\n", (self._end_think, *self._calls.openers)
        )
        if marker != self._end_think:
            return (yield from self._read_draft(space)) if marker else ""
        source.advance(len(marker))
        yield from source.span(_LINE_ENDS)
        return ""

    def _read_draft(self, space: str) -> Reading[str]:
        """A call within the reasoning is held. Without an answer the model meant it, unless it went on to
        reason and then closed."""
        source = self._source
        draft = space + (yield from source.until(self._end_think))
        end = source.advance(len((yield from source.sees(self._end_think))))
        draft += "" if end else source.advance(len(self._end_think))
        space = yield from source.span(_BLANKS)
        if not (yield from source.peek()) and source.is_whole:
            past_reasoning = ChatPrompt()
            past_reasoning.last_marker, past_reasoning.reply_format = END_THINK, self._form
            answer = ReplyParser(past_reasoning, self._control, self._use).add(
                draft, last=True, is_whole=True
            )
            if answer.calls and not (end and answer.content.strip()):
                self._content.append(answer.content)
                self._drafted = answer.calls
                return ""
        self._reasoning.append(draft.rstrip("\n") if end else draft)
        return space.lstrip("\n")

    def _read_content(self, space: str) -> Reading[None]:
        source, calls = self._source, self._calls
        at_block = False
        if calls.openers and self._form.is_bare:
            space += yield from source.span()
            at_block = (yield from source.peek()) == "{"
        owed = ""  # the closer of a block that words have interrupted
        while not self.is_done:
            if not at_block:
                markers = (*calls.openers, owed)
                space, marker = yield from self._copy(
                    self._content, space, SPACE if calls.openers else "", markers
                )
                if not marker:
                    return
                if marker == owed:
                    source.advance(len(owed))
                    owed = ""
                    continue
            source.settle()
            before = calls.writer.count
            is_closed = yield from calls.read_block()
            unread = source.settle()
            if calls.writer.count == before:
                self._content.append(space + unread)
            else:
                self._content.append(unread)
                owed = "" if is_closed else calls.closer
                if is_closed:
                    yield from source.span()
            space, at_block = "", False

    def _copy(
        self, parts: list[str], space: str, blanks: str, markers: tuple[str, ...]
    ) -> Reading[tuple[str, str]]:
        """Copies `space` and the text up to a marker, but for the `blanks` right before that.

        Returns those and the marker, which it has not taken. Both are "" at the end of the reply.
        """
        source, held = self._source, [space]
        while text := (yield from source.before(*markers)):
            source.settle()
            if words := text.rstrip(blanks):
                parts += [*held, words]
                held.clear()
            held.append(text[len(words) :])
        if marker := (yield from source.sees(*markers)):
            return "".join(held), marker
        parts += [*held, source.advance(max(map(len, markers)))]
        return "", ""
