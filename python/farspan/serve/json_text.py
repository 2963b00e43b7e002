"""Reads a client's JSON in bounded time and memory.

`json.loads` holds the GIL, and its objects may take 25 times the room of their text. So values are counted
before any is made.
"""

import json
import re
from typing import Any

from farspan.serve.errors import ApiError

MAX_VALUES = 2**22  # most of them token ids
MAX_OBJECTS = 2**18  # strings, lists and objects, which take far more memory than numbers

_SLICE = 2**18  # characters that are scanned without a chance for other threads to run
_SURROGATE = re.compile("[\ud800-\udfff]")


def load_json(text: str) -> Any:
    """Half a surrogate pair becomes U+FFFD. It raises as `json.loads` does, or a 413."""
    _require_few_values(text)
    # These hooks are Python code, during which other threads get their turn.
    value = json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))
    return value if text.isascii() and "\\u" not in text else _repaired(value)


def _require_few_values(text: str) -> None:
    commas = containers = quotes = 0
    escape = ""  # a backslash that ended the last slice
    for start in range(0, len(text), _SLICE):
        part = (escape + text[start : start + _SLICE]).replace("\\\\", "").replace('\\"', "")
        escape = "\\" if part.endswith("\\") else ""
        pieces = part.split('"')
        outside_strings = "".join(pieces[quotes % 2 :: 2])
        quotes += len(pieces) - 1
        commas += outside_strings.count(",")
        containers += outside_strings.count("[") + outside_strings.count("{")
        if commas >= MAX_VALUES or containers + quotes // 2 > MAX_OBJECTS:
            message = (
                f"the request's JSON is over the limit of {MAX_VALUES} values, "
                f"of which {MAX_OBJECTS} may be strings, lists and objects"
            )
            raise ApiError(413, message, code="request_too_large")


def _repaired(value: Any) -> Any:
    if isinstance(value, list):
        return [_repaired(item) for item in value]
    if isinstance(value, dict):
        return {_repaired(key): _repaired(item) for key, item in value.items()}
    if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
        return value.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    return value
