"""The public way to say what shape an answer must have."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farspan import _checks
from farspan._text.constraints.grammar import Grammar
from farspan._text.constraints.schema import ANY_OBJECT

_KINDS = ("json", "json_object", "regex", "choice", "grammar", "structural_tag")


@dataclass(frozen=True)
class StructuredOutputsParams:
    """Give one of the first five. Names and meanings follow vLLM; docs/structured-output.md has them."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: None = None

    def __post_init__(self) -> None:
        if self.choice is not None and _checks.is_list(self.choice):
            object.__setattr__(self, "choice", list(self.choice))
        grammar_of(self)  # This checks the arguments, and a later change to a schema does not reach it.

    @functools.cached_property
    def _grammar(self) -> Grammar:
        return _new_grammar(self)


def grammar_of(shape: StructuredOutputsParams) -> Grammar:
    return shape._grammar


def _new_grammar(shape: StructuredOutputsParams) -> Grammar:
    name = "structured_outputs"
    _checks.optional(_checks.boolean, f"{name}.json_object", shape.json_object)
    given = [
        kind for kind in _KINDS if getattr(shape, kind) is not None and getattr(shape, kind) is not False
    ]
    if "structural_tag" in given:
        raise ValueError(f"{name}.structural_tag is not supported; give a grammar, or tools with strict")
    if len(given) != 1:
        raise ValueError(
            f"{name} needs exactly one of {', '.join(_KINDS[:-1])}, got {' and '.join(given) or 'none'}"
        )
    param, value = f"{name}.{given[0]}", getattr(shape, given[0])
    spacing = _checks.optional(_checks.text, f"{name}.whitespace_pattern", shape.whitespace_pattern)
    if (
        _checks.boolean(f"{name}.disable_any_whitespace", shape.disable_any_whitespace)
        and spacing is not None
    ):
        raise ValueError(f"{name} may not have both whitespace_pattern and disable_any_whitespace")
    is_closed = _checks.boolean(f"{name}.disable_additional_properties", shape.disable_additional_properties)

    if given[0] in ("json", "json_object"):
        schema = ANY_OBJECT if shape.json_object else dict(value) if isinstance(value, Mapping) else value
        return Grammar.of_schema(param, schema, whitespace_pattern=spacing, is_closed=is_closed)
    if spacing is not None or is_closed:
        raise ValueError(
            f"whitespace_pattern and disable_additional_properties are for JSON, not for {param}"
        )
    if given[0] == "choice":
        if not _checks.is_list(value) or not value:
            _checks.refuse(param, "a list of one or more strings", value)
        return Grammar.of_choices(
            param, [_checks.text(f"{param}[{at}]", one) for at, one in enumerate(value)]
        )
    if not _checks.text(param, value).strip() and given[0] == "grammar":
        _checks.refuse(param, "a grammar in Lark's syntax or in GBNF", value)
    return Grammar.of_regex(param, value) if given[0] == "regex" else Grammar.of_text(param, value)
