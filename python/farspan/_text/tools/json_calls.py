"""Reads a call that is a JSON object, and arguments that are one. A slip is forgiven if it loses nothing."""

import json
from collections.abc import Container

from farspan._text.tools.json_values import QUOTES, copy_value, mended, read_key, read_value
from farspan._text.tools.pieces import CallWriter
from farspan._text.tools.source import Malformed, Reading, Source

_ARGUMENT_KEYS = ("arguments", "parameters")
_LIKELY_ARGUMENT_KEYS = ("args", "params", "input")  # These hold the arguments only if they hold an object.


def read_call(source: Source, writer: CallWriter, closer: str, known: Container[str] | None) -> Reading[None]:
    """Arguments may stand under another key than the usual, or beside the name.

    With `known` the object may as well be an answer, and is a call only if it has such a name and arguments.
    """
    ends = ("]", closer)
    name, has_holder, depth = "", False, 1
    labels: list[str] = []  # of OpenAI's form. Where no key holds the arguments, these are arguments.
    source.advance(1)
    while depth:
        if (key := (yield from _next_key(source, ends))) is None:
            depth -= 1
            continue
        first = yield from source.after_space()
        if key == "name" and not name and first in QUOTES:
            name = json.loads((yield from read_value(source)))
            if not name or (known is not None and name not in known):
                raise Malformed
        elif key == "function" and not name and first == "{":
            source.advance(1)
            has_holder, depth = True, depth + 1
        elif key in _ARGUMENT_KEYS or (key in _LIKELY_ARGUMENT_KEYS and first == "{"):
            has_holder = True
            if name and not writer.is_named:
                writer.name(name)
            yield from read_arguments(source, writer, ends)
        elif key in ("type", "id") and first in QUOTES:
            member = f'"{key}": {(yield from read_value(source))}'
            if member == '"type": "function"' or member.startswith('"id": "call_'):
                labels.append(member)
            else:
                writer.members(member)
        else:
            writer.key(key)
            yield from copy_value(source, writer.write)
        if name and not writer.is_named and (known is None or has_holder):
            writer.name(name)
    if not writer.is_named:
        raise Malformed
    for member in () if has_holder else labels:
        writer.members(member)


def read_arguments(source: Source, writer: CallWriter, ends: tuple[str, ...]) -> Reading[None]:
    """They may also be JSON within a string. Any other value becomes one argument, named `arguments`."""
    if (yield from source.peek()) == "{":
        source.advance(1)
        while (key := (yield from _next_key(source, ends))) is not None:
            writer.key(key)
            yield from copy_value(source, writer.write)
        return
    value = yield from read_value(source)
    inner = (mended(json.loads(value)) if value.startswith('"') else None) or value
    if inner not in ("null", '""', "[]", "{}"):
        writer.members(inner[1:-1] if inner.startswith("{") else f'"arguments": {value}')


def _next_key(source: Source, ends: tuple[str, ...]) -> Reading[str | None]:
    """None at the end of the object, whose brace may be missing before one of `ends`."""
    yield from source.span()
    yield from source.take(",")
    if (char := (yield from source.after_space())) == "}":
        source.advance(1)
        return None
    if (not char and source.is_whole) or (yield from source.sees(*ends)):
        return None
    return (yield from read_key(source))
