"""A call's arguments as an object, also where the reply was cut within them."""

import json
import math
import re

from farspan.serve.handler import Json

# A string that is not closed takes the rest of the text.
_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*(?P<closed>")?|[\[\]{},:]|[^\s"\[\]{},:]+', re.DOTALL)
_SCALAR = re.compile(r"true|false|null|-?\d+(\.\d+)?([eE][+-]?\d+)?")
_CLOSERS = {"{": "}", "[": "]"}


def arguments_so_far(text: str) -> Json:
    """`text` begins a JSON object. An unfinished value is left out, as Anthropic's SDK does in a stream."""
    closers: list[str] = []
    end, before = 0, ""  # Up to `end` the text lacks only its closers.
    for match in _TOKEN.finditer(text):
        token = match[0]
        is_key = closers[-1:] == ["}"] and before != ":"
        if token in _CLOSERS:
            closers.append(_CLOSERS[token])
        elif token in _CLOSERS.values():
            closers.pop()
        elif is_key or not (match["closed"] or _SCALAR.fullmatch(token)):
            before = token
            continue
        end, before = match.end(), token
    closed = text[:end] + "".join(reversed(closers))
    arguments: Json = json.loads(closed or "{}", parse_int=_number, parse_float=_number)
    return arguments


def _number(digits: str) -> object:
    """One that is too large for a float stays text, since neither Python nor a client could take it."""
    return json.loads(digits) if math.isfinite(float(digits)) else digits
