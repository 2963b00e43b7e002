"""The parameters that give an answer its shape, in OpenAI's, vLLM's and llama.cpp's spellings."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from farspan import StructuredOutputsParams, _checks
from farspan._text.constraints.grammar import Grammar
from farspan._text.constraints.schema import ANY_OBJECT
from farspan._text.constraints.structured import grammar_of
from farspan.serve.call import NewGrammar
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping

_MEMBERS = [one.name for one in dataclasses.fields(StructuredOutputsParams)]


def take_answer(fields: Fields) -> NewGrammar | None:
    spacing = fields.take("guided_whitespace_pattern", _checks.text, None)
    of_schema = functools.partial(_schema, whitespace_pattern=spacing)
    readers: dict[str, Callable[[str, Any], NewGrammar | None]] = {
        "response_format": response_format,
        "structured_outputs": _structured_outputs,
        "json_schema": of_schema,
        "guided_json": of_schema,
        "format": _ollama_format,
        **dict.fromkeys(("regex", "guided_regex"), functools.partial(_text, Grammar.of_regex)),
        **dict.fromkeys(("grammar", "guided_grammar", "ebnf"), functools.partial(_text, Grammar.of_text)),
        "guided_choice": _choices,
    }
    given = {name: shape for name, read in readers.items() if (shape := fields.take(name, read, None))}
    if len(given) > 1:
        first, second, *_ = given
        raise ApiError(400, f"{first} and {second} both give the answer a shape; give only one", param=second)
    if spacing is not None and given.keys().isdisjoint(("json_schema", "guided_json")):
        raise ApiError(400, "guided_whitespace_pattern needs guided_json", param="guided_whitespace_pattern")
    return next(iter(given.values()), None)


def response_format(name: str, value: object) -> NewGrammar | None:
    """A schema is enforced with or without `strict`. llama.cpp's clients put it beside the type."""
    if not (given := mapping(name, value)):
        return None
    options = Fields(given, f"{name}.")
    kind, shape = options.need("type", _checks.text), None
    if options.peek("json_schema") is not None and options.peek("schema") is not None:
        raise ValueError(f"{name} has both json_schema and schema; give only one")
    if kind == "json_schema" and options.peek("schema") is None:
        described = Fields(options.need("json_schema", mapping), f"{name}.json_schema.")
        for label in ("name", "description"):
            described.take(label, _checks.text, "")
        described.take("strict", _checks.boolean, False)
        shape = described.need("schema", _schema)
        described.finish()
    elif kind in ("json_object", "json_schema"):
        shape = options.take("schema", _schema, None) or _schema(name, ANY_OBJECT)
    elif kind != "text":
        _checks.refuse(f"{name}.type", "'text', 'json_object' or 'json_schema'", kind)
    options.finish()
    return shape


def _schema(name: str, value: object, whitespace_pattern: str | None = None) -> NewGrammar:
    if not isinstance(value, dict | str):
        _checks.refuse(name, "a JSON Schema, which is an object", value)
    return functools.partial(Grammar.of_schema, name, value, whitespace_pattern=whitespace_pattern)


def _structured_outputs(name: str, value: object) -> NewGrammar | None:
    options = Fields(mapping(name, value), f"{name}.")
    given = {
        member: options.need(member, _as_given) for member in _MEMBERS if options.peek(member) is not None
    }
    options.finish()
    return (lambda: grammar_of(StructuredOutputsParams(**given))) if given else None


def _as_given(name: str, value: Any) -> Any:
    return value


def _ollama_format(name: str, value: object) -> NewGrammar | None:
    return None if value == "" else _schema(name, ANY_OBJECT if value == "json" else value)


def _text(make: Callable[[str, str], Grammar], name: str, value: object) -> NewGrammar | None:
    """A form's empty field asks for nothing."""
    return functools.partial(make, name, text) if (text := _checks.text(name, value)) else None


def _choices(name: str, value: object) -> NewGrammar | None:
    if not isinstance(value, list):
        _checks.refuse(name, "a list of strings", value)
    choices = [_checks.text(f"{name}[{index}]", one) for index, one in enumerate(value)]
    return functools.partial(Grammar.of_choices, name, choices) if choices else None
