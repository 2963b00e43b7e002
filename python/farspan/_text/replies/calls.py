"""Reads the calls that a model wrote. A slip is forgiven if all that was written can still be kept."""

import json
import re
from typing import Any

from farspan._text.tokens.markers import CALL, ControlTokens

Calls = list[tuple[str, dict[str, Any]]]  # names and arguments

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input")
_STRING = r'"(?:[^"\\]|\\.)*(?:"|\\?\Z)'
# This matches a JSON string, which stays, or a slip: Python's strings and constants, and a trailing comma.
_SLIP = re.compile(
    rf"{_STRING}|'(?:[^'\\]|\\.)*(?:'|\\?\Z)|\b(?:True|False|None)\b|,(?=\s*[}}\]])", re.DOTALL
)
_MENDED = {"True": "true", "False": "false", "None": "null", ",": ""}
_QUOTES = {"'": '"', '"': '\\"', "\\'": "'"}  # from a string in single quotes to JSON
# Between the objects of one block there may be a code fence, a brace too many, or another opening marker.
_FILLER = re.compile(rf"(?:[\s,}}]|```(?:json)?|{CALL})*")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and repr(fields[key]) != repr(value):  # 1 == True
            raise ValueError(f"{key} has two values")
    return fields


# Models leave line ends in strings unescaped.
_decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeats)


def read_json_calls(body: str) -> Calls:
    """Raises ValueError if any of the text is no call."""
    body = _SLIP.sub(_mend, body) + "}"  # The last brace may be missing.
    calls: Calls = []
    end = 0
    while (filler := _FILLER.match(body, end)) and filler.end() < len(body):
        value, end = _decoder.raw_decode(body, filler.end())
        calls += map(_json_call, value if isinstance(value, list) else [value])
    return calls


def _mend(slip: re.Match[str]) -> str:
    if slip[0].startswith("'"):
        return re.sub(r"\\.|['\"]", lambda match: _QUOTES.get(match[0], match[0]), slip[0])
    return _MENDED.get(slip[0], slip[0])


def _json_call(fields: object) -> tuple[str, dict[str, Any]]:
    """Arguments may stand under another key than the usual, or beside the name."""
    if not isinstance(fields, dict):
        raise ValueError("not a call")
    pairs = list(fields.items())
    # A model may imitate OpenAI's form. Where no key holds the arguments, a type or an id is one of them.
    if not fields.keys().isdisjoint(("function", *_ARGUMENT_KEYS)):
        pairs = [pair for pair in pairs if not _is_label(*pair)]
    if "name" not in fields and isinstance(fields.get("function"), dict):
        pairs = [pair for pair in pairs if pair[0] != "function"] + list(fields["function"].items())
    rest = _without_repeats(pairs)
    name = rest.pop("name", None)
    if not name or not isinstance(name, str):
        raise ValueError("a call needs a name")
    inner: list[tuple[str, Any]] = []
    for key in _ARGUMENT_KEYS:
        if key in rest and (key in ("arguments", "parameters") or isinstance(rest[key], dict)):
            inner += _json_arguments(rest.pop(key)).items()
    return name, _without_repeats([*inner, *rest.items()])


def _is_label(key: str, value: object) -> bool:
    return (key, value) == ("type", "function") or (key == "id" and str(value).startswith("call_"))


def _json_arguments(arguments: object) -> dict[str, Any]:
    if arguments in (None, "", []):
        return {}
    decoded = _decoder.decode(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(decoded, dict):
        raise ValueError("the arguments are no object")
    return decoded


def is_outside_strings(body: str) -> bool:
    return re.sub(r"\\.", "", body).count('"') % 2 == 0


def read_dsml_calls(body: str, sign: str, control: ControlTokens) -> Calls:
    """`body` is marked, and `sign` is how ｜DSML｜ stands in it. Raises ValueError if it is malformed."""
    invoke = rf'\s*<{sign}invoke\s+name="([^"]+)"\s*>(.*?)</{sign}invoke>'
    parameter = rf'\s*<{sign}parameter\s+name="([^"]*)"\s+string="(true|false)"\s*>(.*?)</{sign}parameter>'
    calls = []
    for name, inner in _elements(invoke, body):
        pairs = []
        for key, is_string, marked in _elements(parameter, inner):
            if f"<{sign}parameter" in marked:  # Its end is missing, so it would swallow the next one.
                raise ValueError(f"{key} has no end")
            text = control.unmark(marked)
            pairs.append((control.unmark(key), text if is_string == "true" else _decoder.decode(text)))
        calls.append((control.unmark(name), _without_repeats(pairs)))
    return calls


def _elements(pattern: str, text: str) -> list[tuple[str, ...]]:
    element, found, end = re.compile(pattern, re.DOTALL), [], 0
    while match := element.match(text, end):
        found.append(match.groups())
        end = match.end()
    if text[end:].strip():
        raise ValueError("not DSML")
    return found
