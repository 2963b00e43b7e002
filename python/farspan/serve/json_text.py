"""Reads a client's JSON in bounded time and memory.

`json.loads` holds the GIL, and its objects may take 25 times the room of their text. So values are counted
before any is made.
"""

import json
from collections.abc import Iterator
from typing import Any

from farspan._text.chat.values import valid_text
from farspan.serve.errors import ApiError

MAX_VALUES = 2**22  # most of them token ids
MAX_OBJECTS = 2**18  # strings, lists and objects, which take far more memory than numbers

_SLICE = 2**18  # characters that are scanned without a chance for other threads to run


def load_json(text: str) -> Any:
    """Half a surrogate pair becomes U+FFFD. It raises as `json.loads` does, or a 413."""
    tally = _Tally()
    for syntax in tally.outside_strings(text):
        tally.add(values=syntax.count(","))
    # These hooks are Python code, during which other threads get their turn.
    value = json.loads(text, parse_int=lambda digits: int(digits), parse_float=lambda digits: float(digits))
    # Arguments are parsed later and without the hooks, so each character of their numbers counts.
    for arguments in _arguments_of_calls(value):
        for syntax in tally.outside_strings(arguments):
            tally.add(values=len(syntax))
    return value if text.isascii() and "\\u" not in text else _repaired(value)


class _Tally:
    def __init__(self) -> None:
        self._values, self._objects = 1, 0

    def add(self, *, values: int = 0, objects: int = 0) -> None:
        self._values += values
        self._objects += objects
        if self._values > MAX_VALUES or self._objects > MAX_OBJECTS:
            message = (
                f"the request's JSON is over the limit of {MAX_VALUES} values, "
                f"of which {MAX_OBJECTS} may be strings, lists and objects"
            )
            raise ApiError(413, message, code="request_too_large")

    def outside_strings(self, text: str) -> Iterator[str]:
        """Yields the text outside strings, a slice at a time. It counts strings, lists and objects."""
        in_string = 0
        escape = ""  # a backslash that ended the last slice
        for start in range(0, len(text), _SLICE):
            part = (escape + text[start : start + _SLICE]).replace("\\\\", "").replace('\\"', "")
            escape = "\\" if part.endswith("\\") else ""
            pieces = part.split('"')
            syntax = "".join(pieces[in_string::2])
            ended_strings, in_string = divmod(in_string + len(pieces) - 1, 2)
            self.add(objects=ended_strings + syntax.count("[") + syntax.count("{"))
            yield syntax


def _arguments_of_calls(body: object) -> Iterator[str]:
    """These strings hold JSON of their own."""

    def member(value: object, name: str, kind: type) -> Any:
        found = value.get(name) if isinstance(value, dict) else None
        return found if isinstance(found, kind) else kind()

    for message in member(body, "messages", list):
        for call in member(message, "tool_calls", list):
            yield member(member(call, "function", dict), "arguments", str)
    for item in member(body, "input", list):
        yield member(item, "arguments", str)


def _repaired(value: Any) -> Any:
    if isinstance(value, list):
        return [_repaired(item) for item in value]
    if isinstance(value, dict):
        return {_repaired(key): _repaired(item) for key, item in value.items()}
    return valid_text(value) if isinstance(value, str) else value
