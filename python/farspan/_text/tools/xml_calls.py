"""Reads arguments that are an element each, as in Qwen's XML and in DSML, and types them by their schema."""

import re

from farspan._text.tools.formats import ReplyFormat, words_of
from farspan._text.tools.json_values import INTEGER, copy_value, escape, mended
from farspan._text.tools.pieces import CallWriter
from farspan._text.tools.schemas import argument_of
from farspan._text.tools.source import Malformed, Reading, Source

_TYPE_BY_START = {'"': "string", "[": "array", "{": "object", "n": "null", "t": "boolean", "f": "boolean"}
_NOT_OF_A_SCALAR = re.compile(r"[^\w.+-]")


class ElementReader:
    def __init__(self, source: Source, writer: CallWriter, form: ReplyFormat) -> None:
        assert form.elements is not None
        self._source, self._writer, self._tags = source, writer, form.elements
        mark = source.control.mark
        self._head = [mark(word) for word in words_of(self._tags.before_key)]
        self._end_value = mark(self._tags.after_value.strip())
        self._end_call, self._closer = mark(form.after_arguments), mark(form.closer)
        self._is_on_own_lines = self._tags.after_value.startswith("\n")

    def read(self, parameters: object) -> Reading[None]:
        """`parameters` is the tool's schema. The end of the call is left to be taken."""
        source, tags = self._source, self._tags
        as_string, as_json = tags.before_string.rstrip(), tags.before_json.rstrip()
        while (yield from source.after_space()) or not source.is_whole:
            if (yield from source.sees(self._end_call, self._closer)):
                return
            if not (yield from source.take(self._head[0], self._end_call, self._closer)):
                raise Malformed
            yield from source.expect(self._head[1:])
            key = source.control.unmark((yield from source.until(as_string[0], "\n")))
            if not (flag := (yield from source.take(as_string, as_json))):
                raise Malformed
            argument = argument_of(parameters, key)
            types, is_quoted = argument.types, argument.is_quoted
            # The model's word on whether it is a string counts wherever the schema allows both.
            if as_string != as_json and flag == as_json:
                types, is_quoted = (types - {"string"}) or types, True
            elif as_string != as_json and "string" in types:
                types, is_quoted = frozenset({"string"}), False
            self._writer.key(key)
            if self._is_on_own_lines:
                yield from source.take("\n")
            yield from self._read_value(types, is_quoted=is_quoted)

    def _read_value(self, types: frozenset[str], *, is_quoted: bool) -> Reading[None]:
        source, write = self._source, self._writer.write
        if "string" not in types:
            yield from source.span()
        first = _TYPE_BY_START.get((yield from source.peek()))
        if first in types & {"array", "object"} and "string" not in types:
            yield from copy_value(source, write)
            yield from source.span()
            yield from source.take(self._end_value)
            return
        may_be_long = first in types & {"array", "object"} or (first == "string" and is_quoted)
        value = _Value(self._writer, types, is_quoted=is_quoted, may_be_long=may_be_long)
        is_closed = yield from self._read_text(value)
        if not is_closed and not source.is_whole:
            value.cut()
            raise Malformed
        value.end()
        if not is_closed:
            raise Malformed

    def _read_text(self, value: "_Value") -> Reading[bool]:
        """A value may quote a closing tag, so one counts only before what may follow it in a call.

        Returns whether the value ended before the reply did.
        """
        source = self._source
        followers = {
            self._end_value: (self._head[0], self._end_call, self._closer),
            self._end_call: (self._closer,),
        }
        markers = (*followers, self._head[0])
        line_end = ""  # The last one is held, since that before the closing tag is no part of the value.
        while True:
            if not (text := (yield from source.before(*markers))):
                if not (marker := (yield from source.sees(*markers))):
                    yield from source.take(*markers)
                    return False
                if marker == self._head[0] and (line_end or not self._is_on_own_lines):
                    return True
                text = source.advance(len(marker))
                if marker in followers:
                    text += yield from source.span()
                    if (yield from source.sees(*followers[marker])) or (
                        yield from source.ends_within(*followers[marker])
                    ):
                        return True
            text = line_end + text
            line_end = "\n" if self._is_on_own_lines and text.endswith("\n") else ""
            value.add(source.control.unmark(text.removesuffix(line_end)))


class _Value:
    """A bare text. It is held while it may be of another type, and then streams as a string."""

    def __init__(
        self, writer: CallWriter, types: frozenset[str], *, is_quoted: bool, may_be_long: bool
    ) -> None:
        self._write, self._types, self._is_quoted = writer.write, types, is_quoted
        self._waits_for_end = may_be_long or "string" not in types
        self._held: list[str] | None = []
        if types == {"string"} and not may_be_long:
            self._begin_string()

    def add(self, text: str) -> None:
        if self._held is None:
            self._write(escape(text))
            return
        self._held.append(text)
        if not self._waits_for_end and _NOT_OF_A_SCALAR.search(text):
            self._begin_string()

    def end(self) -> None:
        """A text that is of none of the types stays a string, so that the tool can say what is wrong."""
        if self._held is not None and (value := mended("".join(self._held))) and self._allows(value):
            self._write(value)
        else:
            self._begin_string()
            self._write('"')

    def cut(self) -> None:
        if self._held is not None and self._waits_for_end:
            self._write("".join(self._held))
        elif self._held and any(self._held):
            self._begin_string()

    def _begin_string(self) -> None:
        if self._held is not None:
            self._write('"' + escape("".join(self._held)))
            self._held = None

    def _allows(self, value: str) -> bool:
        kind = _TYPE_BY_START.get(value[0], "number")
        if kind == "string":
            return self._is_quoted
        is_integer = "integer" in self._types and re.fullmatch(INTEGER, value) is not None
        return kind in self._types or is_integer or "string" not in self._types
