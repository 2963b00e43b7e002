"""What a caller gives a template, as plain data with valid text."""

import dataclasses
import json
import numbers
import re
from collections.abc import Mapping
from typing import Any

from farspan import _checks

_SURROGATE = re.compile("[\ud800-\udfff]")


class DecodedArguments(dict[str, Any]):
    """A call's arguments that came as JSON. A template that prints them gets that JSON and not a repr."""

    def __init__(self, arguments: Mapping[str, Any], source: str) -> None:
        super().__init__(arguments)
        self._source = source

    def __str__(self) -> str:
        return self._source


def decode_arguments(source: str) -> DecodedArguments | None:
    """None unless the text is a JSON object."""
    try:
        decoded = json.loads(source.strip() or "{}")
        return DecodedArguments(_copy("arguments", decoded), source) if isinstance(decoded, dict) else None
    except (ValueError, RecursionError):
        return None


def arguments_as_dict(arguments: object) -> dict[str, Any]:
    """A model may have written a malformed call, which must not make its conversation unusable."""
    if isinstance(arguments, dict | None):
        return {} if arguments is None else arguments
    if not isinstance(arguments, str):
        _checks.refuse("the arguments of a call in messages", "a dict or its JSON", arguments)
    decoded = decode_arguments(arguments)
    return {"arguments": arguments} if decoded is None else decoded


def valid_text(text: str) -> str:
    """Half of a surrogate pair, as a client leaves it by cutting an emoji, becomes U+FFFD."""
    if text.isascii() or not _SURROGATE.search(text):
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def plain_data(name: str, value: object) -> Any:
    """A copy made of JSON's types. The methods of other objects would be open to the template."""
    try:
        return _copy(name, value)
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply") from None


def _copy(name: str, value: Any) -> Any:
    if isinstance(value, str):
        return valid_text(str.__str__(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        copy = {_copy(name, key): _copy(name, item) for key, item in value.items()}
        return DecodedArguments(copy, valid_text(str(value))) if type(value) is DecodedArguments else copy
    if isinstance(value, tuple):
        return tuple(_copy(name, item) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _copy(name, dataclasses.asdict(value))
    for method in ("model_dump", "tolist"):  # OpenAI's client and NumPy have these.
        if hasattr(value, method) and not isinstance(value, type):
            return _copy(name, getattr(value, method)())
    if not _checks.is_list(value):
        _checks.refuse(name, "made of values that JSON can hold", value)
    return [_copy(name, item) for item in value]
