"""Copies JSON as it is written, in the spacing of `json.dumps`, and mends the slips that models make.

Those are Python's quotes and constants, a comma too many, and a line end or a lone backslash in a string.
"""

import json
import re
from collections.abc import Callable

from farspan._text.tools.source import Malformed, Reading, Source

Write = Callable[[str], object]

MAX_DEPTH = 200  # Clients' parsers recurse.
CONSTANTS = {
    "true": "true",
    "True": "true",
    "false": "false",
    "False": "false",
    "null": "null",
    "None": "null",
}
INTEGER = r"-?(0|[1-9][0-9]*)"
NUMBER = INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
QUOTES = ('"', "'")

_WORD = re.compile(r"[\w.+-]*")
_CLOSERS = {"[": "]", "{": "}"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_CODE = re.compile(r"\\u[0-9a-fA-F]{4}")
_PAIR = re.compile(r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}")


def escape(text: str) -> str:
    """A text as it stands between JSON's quotes."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def copy_value(source: Source, write: Write) -> Reading[None]:
    closers: list[str] = []
    try:
        while True:
            is_first = (char := (yield from source.after_space())) in _CLOSERS and len(closers) < MAX_DEPTH
            if is_first:
                closers.append(_CLOSERS[char])
                write(source.advance(1))
            else:
                yield from _copy_scalar(source, write)
            while closers and not (yield from _begin_item(source, write, closers[-1], is_first=is_first)):
                write(closers.pop())
                is_first = False
            if not closers:
                return
    except Malformed as error:
        raise Malformed(error.closing + "".join(reversed(closers))) from None


def read_value(source: Source) -> Reading[str]:
    """A whole value, as valid JSON."""
    parts: list[str] = []
    try:
        yield from copy_value(source, parts.append)
    except Malformed:
        raise Malformed from None  # Nothing was written, so nothing is to be closed.
    return "".join(parts)


def mended(text: str) -> str | None:
    """A text as valid JSON, or None if it is not one value."""
    source, parts = Source(), list[str]()
    source.feed(text.strip(), last=True, is_whole=True)
    try:
        next(copy_value(source, parts.append), None)  # It has all its text, so it does not wait.
    except Malformed:
        return None
    return None if source.advance(1) else "".join(parts)


def read_key(source: Source) -> Reading[str]:
    """Also takes the colon."""
    parts: list[str] = []
    if (yield from source.peek()) not in QUOTES or not (yield from _decode_string(source, parts.append)):
        raise Malformed
    if (yield from source.after_space()) != ":":
        raise Malformed
    source.advance(1)
    return "".join(parts)


def _begin_item(source: Source, write: Write, closer: str, *, is_first: bool) -> Reading[bool]:
    """Copies all that stands before the next value of a list or an object, or else takes the closer."""
    yield from source.span()
    has_comma = yield from source.take(",")
    if (char := (yield from source.after_space())) == closer:
        source.advance(1)
        return False
    if not char or not (is_first or has_comma):
        raise Malformed
    key = f'"{escape((yield from read_key(source)))}": ' if closer == "}" else ""
    write(key if is_first else f", {key}")
    return True


def _copy_scalar(source: Source, write: Write) -> Reading[None]:
    if (yield from source.peek()) in QUOTES:
        write('"')
        if not (yield from _decode_string(source, lambda text: write(escape(text)))):
            raise Malformed('"')
        write('"')
    elif (word := (yield from source.span(_WORD))) in CONSTANTS or re.fullmatch(NUMBER, word):
        write(CONSTANTS.get(word, word))
    else:
        raise Malformed("null")


def _decode_string(source: Source, write: Write) -> Reading[bool]:
    """Writes the characters of the string that comes next. Returns whether it was closed."""
    quote = source.advance(1)
    while True:
        while text := (yield from source.before(quote, "\\")):
            write(source.control.unmark(text))
        if (yield from source.peek()) != "\\":
            return bool(source.advance(1))
        write((yield from _read_escape(source)))


def _read_escape(source: Source) -> Reading[str]:
    """A model may escape half of an emoji, which a client could not encode again."""
    if (letter := (yield from source.peek(2))[1:]) in _ESCAPES:
        source.advance(2)
        return _ESCAPES[letter]
    size = 6 if letter in ("u", "") else 2
    if len(code := (yield from source.peek(size))) < size and not source.is_whole:
        source.advance(size)
        return ""
    if not _CODE.match(code):
        return source.advance(1)
    if not 0xD800 <= int(code[2:], 16) < 0xE000:
        return chr(int(source.advance(6)[2:], 16))
    if _PAIR.match((yield from source.peek(12))):
        return str(json.loads(f'"{source.advance(12)}"'))
    source.advance(6)
    return "\ufffd"
