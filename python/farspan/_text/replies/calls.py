"""Reads the calls of a reply as they are written, in any format of the table."""

from collections.abc import Iterable

from farspan._text.tools import json_calls
from farspan._text.tools.formats import ReplyFormat, words_of
from farspan._text.tools.json_values import escape
from farspan._text.tools.pieces import CallWriter
from farspan._text.tools.source import Malformed, Reading, Source
from farspan._text.tools.use import ToolUse
from farspan._text.tools.xml_calls import ElementReader

# The argument that holds what could not be read of a call whose name has been sent.
MALFORMED_KEY = "_malformed"

_FENCES = ("```json", "```")


class CallReader:
    """A block is what stands from an opener to its closer, and may hold several calls."""

    def __init__(self, source: Source, form: ReplyFormat, use: ToolUse) -> None:
        self._source, self._form = source, form
        self._schemas = {name: function.get("parameters") for name, function in use.functions.items()}
        self._stops_at_one = not use.parallel
        self.writer = CallWriter(source)
        self.is_done = False

        self.openers = self._marked(form.openers if self._schemas else ())
        self.closer = source.control.mark(form.closer)
        self._head, self._neck, self._tail = (
            self._marked(words_of(text)) for text in (form.before_name, form.after_name, form.after_arguments)
        )
        # Between calls there may be a code fence, a brace too many, or another opener.
        self._filler = (*self.openers[:1], *self._tail, *_FENCES, ",", ";", "}", "]")
        self._elements = ElementReader(source, self.writer, form) if form.elements else None

    def _marked(self, texts: Iterable[str]) -> tuple[str, ...]:
        return tuple(map(self._source.control.mark, texts))

    def read_block(self) -> Reading[bool]:
        """Returns whether it took the closer. What it took that is no call is left unsettled."""
        source, before = self._source, self.writer.count
        is_announced = bool((yield from source.sees(self.openers[0])))
        while not self.is_done:
            yield from source.span()
            if has_called := self.writer.count > before:
                source.settle()
            taken = yield from source.take(self.closer, *self._filler, "" if has_called else "[")
            if has_called and taken != self.openers[0]:
                source.settle()
            if taken and taken == self.closer:
                return True
            if not (taken or (yield from self._read_call(is_announced=is_announced))):
                break
        return False

    def _read_call(self, *, is_announced: bool) -> Reading[bool]:
        """Returns whether there was one, which there is once its name has been written."""
        source, writer = self._source, self.writer
        writer.begin()
        is_object = (yield from source.peek()) == "{"
        try:
            if is_object:
                yield from json_calls.read_call(
                    source, writer, self.closer, None if is_announced else self._schemas
                )
            elif not self._form.is_json:
                yield from self._read_tagged(is_announced=is_announced)
        except Malformed as error:
            ends = (self.closer,) if is_object else (self.closer, self._tail[-1])
            if writer.is_named and not (yield from self._keep_rest(error.closing, ends)):
                source.settle()
                return True
        if writer.is_named:
            writer.end()
            self.is_done = self._stops_at_one
        return writer.is_named

    def _read_tagged(self, *, is_announced: bool) -> Reading[None]:
        source = self._source
        yield from source.expect(self._head)
        name = source.control.unmark((yield from source.until(self._neck[0][0], "\n"))).strip()
        if not (name and (yield from source.peek()) and (is_announced or name in self._schemas)):
            raise Malformed
        self.writer.name(name)
        yield from source.span()
        yield from source.take(*self._neck, *_FENCES)
        source.settle()
        ends = (*self._tail, self.closer)
        if self._elements:
            yield from self._elements.read(self._schemas.get(name))
        elif ((yield from source.after_space()) or not source.is_whole) and not (
            yield from source.sees(*ends)
        ):
            yield from json_calls.read_arguments(source, self.writer, ends)

    def _keep_rest(self, closing: str, ends: tuple[str, ...]) -> Reading[bool]:
        """Makes valid arguments of malformed ones, in a way that shows. Returns False if they are cut off."""
        source, writer = self._source, self.writer
        if (yield from source.ends_within(*ends)) and not source.is_whole:
            yield from source.take(*ends)
            return False
        text = source.settle()
        writer.write(closing)
        writer.key(MALFORMED_KEY)
        writer.write('"' + escape(source.control.unmark(text)))
        while text := (yield from source.before(*ends)):
            writer.write(escape(source.control.unmark(text)))
        if not (yield from source.sees(*ends)) and not source.is_whole:
            yield from source.take(*ends)
            return False
        writer.write('"')
        return True
