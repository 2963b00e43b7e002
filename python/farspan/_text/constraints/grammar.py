"""Grammars in llguidance's form. They do not depend on a model, and are not yet known to be valid."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farspan import _checks

MAX_GRAMMAR_BYTES = 4 * 2**20

# With free white space nothing between two values is forced, and a model may write spaces for ever.
_ONE_LINE = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
}
# These would apply a part of a schema, so a schema cannot turn them on.
_WHOLE_OR_NOTHING = {"lenient": False, "coerce_one_of": False}

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


@dataclass(frozen=True)
class Grammar:
    param: str  # the argument that it came from, for messages
    definition: str  # JSON, whose "grammars" begin with the one to match

    @classmethod
    def of_schema(
        cls, param: str, schema: object, *, whitespace_pattern: str | None = None, is_closed: bool = False
    ) -> "Grammar":
        """`schema` is an object or its JSON.

        A small model invents properties for as long as it may. So objects get only the listed ones where that
        is sure to keep every answer valid and some answer possible, and everywhere if `is_closed`.
        """
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
            own = json.loads(_within_limit(param, text))
        except (TypeError, ValueError, RecursionError) as error:
            if str(error).startswith(param):
                raise
            raise ValueError(f"{param} must be a JSON Schema, but is not valid JSON: {error}") from None
        if not isinstance(own, dict):
            _checks.refuse(param, "a JSON Schema, which is an object", own)
        parts = list(_schemas_in(own))
        if is_closed or not any(map(_combines_objects, parts)):
            for part in parts:
                if _lists_all_it_needs(part) or (
                    is_closed and part.keys() & {"properties", "patternProperties"}
                ):
                    part.setdefault("additionalProperties", False)
        spacing = _ONE_LINE if whitespace_pattern is None else {"whitespace_pattern": whitespace_pattern}
        return cls._of(param, [{"json_schema": own | {"x-guidance": spacing | _WHOLE_OR_NOTHING}}])

    @classmethod
    def of_lark(cls, param: str, lark: str, **named: "Grammar") -> "Grammar":
        """The rules may refer to the other grammars as @name."""
        parts = [{"lark_grammar": lark}]
        for name, grammar in named.items():
            first, *rest = json.loads(grammar.definition)["grammars"]
            parts += [first | {"name": name}, *rest]
        return cls._of(param, parts)

    @classmethod
    def of_regex(cls, param: str, regex: str) -> "Grammar":
        import llguidance

        pattern = llguidance.regex_to_lark(_within_limit(param, regex), "d")
        return cls.of_lark(param, f"start: /{pattern}/" if regex else 'start: ""')

    @classmethod
    def of_choices(cls, param: str, choices: Sequence[str]) -> "Grammar":
        """They are one terminal, since a rule may have only 2,000 alternatives."""
        return cls.of_lark(param, "start: CHOICE\nCHOICE: " + " | ".join(map(literal, choices)))

    @classmethod
    def of_text(cls, param: str, grammar: str) -> "Grammar":
        """`grammar` is in Lark's syntax or in GBNF."""
        from llguidance.gbnf_to_lark import any_to_lark

        _within_limit(param, grammar)
        try:
            return cls.of_lark(param, any_to_lark(grammar))
        except Exception as error:  # The converter raises no narrower kind.
            raise ValueError(f"{param} is neither Lark nor GBNF: {str(error)[:300]}") from None

    @classmethod
    def _of(cls, param: str, parts: Sequence[Mapping[str, Any]]) -> "Grammar":
        definition = _checks.text(param, json.dumps({"grammars": parts}, ensure_ascii=False))
        return cls(param, _within_limit(param, definition))


def literal(text: str) -> str:
    """A text as a string in Lark's syntax."""
    return json.dumps(text, ensure_ascii=False)


def _within_limit(param: str, text: str) -> str:
    if (size := len(_checks.text(param, text).encode())) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"{param} has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
    return text


def _combines_objects(schema: dict[str, Any]) -> bool:
    """Whether a value may have to fit two lists of properties, or fit one and not another."""
    joins = schema.keys() & {"$ref", "anyOf"} and schema.keys() & {
        "properties",
        "required",
        "minProperties",
        "items",
        "enum",
        "const",
    }
    return bool(joins or schema.keys() & {"allOf", "oneOf"} or schema.keys() >= {"$ref", "anyOf"})


def _lists_all_it_needs(schema: dict[str, Any]) -> bool:
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return False
    others = schema.keys() & {"patternProperties", "minProperties", "enum", "const"}
    return not others and all(isinstance(key, str) and key in listed for key in required)


def _schemas_in(schema: dict[str, Any]) -> Iterator[dict[str, Any]]:
    waiting: list[object] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), list):
            waiting += part
        elif isinstance(part, dict):
            waiting += [part.get(key) for key in _HOLD_SCHEMAS]
            waiting += [list(part[key].values()) for key in _NAME_SCHEMAS if isinstance(part.get(key), dict)]
            yield part
