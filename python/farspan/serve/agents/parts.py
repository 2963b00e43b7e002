"""Checks of the nested objects that both agents' APIs are made of."""

from collections.abc import Sequence

from farspan import _checks
from farspan.serve.chat_fields import template_variables
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping, objects
from farspan.serve.handler import Json

MAX_NAME_CHARACTERS = 256  # A namespace is repeated in the name of each of its tools.


class Part(Fields):
    """An object within the body, which knows its path."""

    def __init__(self, path: str, value: object) -> None:
        super().__init__(mapping(path, value), f"{path}.")
        self.path = path


def parts(name: str, value: object) -> list[Part]:
    return [Part(f"{name}[{index}]", item) for index, item in enumerate(objects(name, value))]


def text_or_parts(name: str, value: object) -> str | list[Part]:
    if not isinstance(value, str | list):
        _checks.refuse(name, "a string or a list", value)
    return value if isinstance(value, str) else parts(name, value)


def take_part(fields: Fields, name: str) -> Part:
    """An object of the body itself. One that is left out is empty."""
    return fields.take(name, Part, Part(name, {}))


def one_of(name: str, value: object, among: Sequence[str]) -> str:
    if value not in among:
        *others, last = map(repr, among)
        _checks.refuse(name, f"{', '.join(others)} or {last}" if others else last, value)
    return str(value)


def texts(name: str, value: object) -> list[str]:
    if not isinstance(value, list):
        _checks.refuse(name, "a list of strings", value)
    return [_checks.text(f"{name}[{index}]", item) for index, item in enumerate(value)]


def tool_name(name: str, value: object) -> str:
    if not 0 < len(_checks.text(name, value)) <= MAX_NAME_CHARACTERS:
        _checks.refuse(name, f"a name of 1 to {MAX_NAME_CHARACTERS} characters", value)
    return str(value)


def direct_callers(name: str, value: object) -> None:
    if "direct" not in texts(name, value):
        _checks.refuse(name, "a list with 'direct', since the server runs no code", value)


def take_variables(fields: Fields, own: Json) -> Json:
    """vLLM's chat_template_kwargs, with the variables that the API's own parameters give."""
    name = "chat_template_kwargs"
    variables: Json = fields.take(name, template_variables, {})
    for key, value in own.items():
        if value is not None and variables.setdefault(key, value) != value:
            raise ApiError(400, f"{name}.{key} disagrees with another parameter; give only one", param=name)
    return variables


def skip(fields: Fields, *names: str) -> None:
    """Accepts parameters that cannot change an answer."""
    for name in names:
        fields.take(name, lambda name, value: None, None)
