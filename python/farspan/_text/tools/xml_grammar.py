"""The grammar of arguments that are an element each. It allows only what `xml_calls` reads as valid."""

import json
import re
from typing import Any

from farspan._text.constraints.grammar import Grammar, literal
from farspan._text.constraints.schema import Schema
from farspan._text.tools.formats import ReplyFormat, words_of
from farspan._text.tools.json_values import INTEGER, NUMBER
from farspan._text.tools.lark import ANY, Lark, Unenforceable, check, schema_grammar
from farspan._text.tools.schemas import alternatives

_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
# Templates write past calls with Python's constants, so models do too.
_SCALARS = {
    "null": '"null" | "None"',
    "boolean": '"true" | "false" | "True" | "False"',
    "integer": f"/{INTEGER}/",
    "number": f"/{NUMBER}/",
}
_BRACKETS = {"array": "[", "object": "{"}


class ElementGrammar:
    def __init__(self, lark: Lark, form: ReplyFormat) -> None:
        assert form.elements is not None
        self._lark, self._tags = lark, form.elements
        self._markers = [
            words_of(self._tags.before_key)[0],
            self._tags.after_value.strip(),
            form.after_arguments,
        ]
        self._shows_type = self._tags.before_string != self._tags.before_json

    def arguments(self, parameters: Schema) -> str:
        """They come in the schema's order. Where it lists any, there are no others."""
        whole = alternatives(parameters, parameters)
        if not whole.is_exact or len(whole.branches) != 1:
            raise Unenforceable("this model's format cannot combine schemas at the top of the parameters")
        [schema] = whole.branches
        if others := sorted(schema.keys() - _KEYWORDS):
            raise Unenforceable(f"this model's format cannot apply {others[0]} to the parameters as a whole")
        required, additional = schema.get("required", []), schema.get("additionalProperties", True)
        listed = schema.get("properties", {})
        listed = listed | {key: additional for key in required if key not in listed}
        end_of_key = self._tags.before_string[0]
        if not listed and additional is not False:
            return self._element(f"/[^{end_of_key}<\\n]+/", additional, parameters) + "*"
        elements = []
        for key, own in listed.items():
            if not key or end_of_key in key or "\n" in key:
                raise Unenforceable(f"this model's format cannot write the name {key[:100]!r}")
            if own is not False:
                elements.append(
                    self._element(literal(key), own, parameters) + ("" if key in required else "?")
                )
        return " ".join(elements)

    def _element(self, key: str, schema: object, root: Schema) -> str:
        lark, tags = self._lark, self._tags
        argument = alternatives(schema, root)
        if argument.is_quoted or not argument.branches:
            values = [self._json(schema, root)]
        else:
            is_bare = {"string"} if self._shows_type else {"string", *_SCALARS}
            bare = [one for one in argument.branches if one["type"] in is_bare]
            others = [one for one in argument.branches if one["type"] not in is_bare]
            values = [self._json({"anyOf": others}, root)] if others else []
            if bare:
                starts = [] if self._shows_type else [_BRACKETS[one["type"]] for one in others]
                text = " | ".join(_SCALARS.get(one["type"]) or self._string(one, starts) for one in bare)
                values.append(f"{lark.markup(tags.before_string)} {lark.text_before(text, tags.after_value)}")
        return lark.rule(f"{lark.markup(tags.before_key)} {key} ({' | '.join(values)})")

    def _string(self, schema: Schema, starts: list[str]) -> str:
        """A string cannot hold the format's tags, nor begin with one of `starts` as other values do."""
        parts = [self._lark.without(self._markers), *(f"~({literal(start)} {ANY})" for start in starts)]
        if "enum" in schema:
            if any(
                one.startswith(tuple(starts)) or any(tag in one for tag in self._markers)
                for one in schema["enum"]
            ):
                raise Unenforceable("this model's format cannot write each string of an enum")
            return " | ".join(map(literal, schema["enum"]))
        if schema.keys() & {"minLength", "maxLength"}:
            parts.append(f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/")
            check(Grammar.of_lark("its schema", f"start: {parts[-1]}"))
        return f"({' & '.join(parts)})"

    def _json(self, schema: Any, root: Schema) -> str:
        """The schema is compiled apart from its root, so the root goes with it and references are moved."""
        whole = {"anyOf": [schema]}
        if '"$ref"' in json.dumps(schema):
            inner = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
            text = json.dumps(whole | {"$defs": {"root": inner}})
            whole = json.loads(re.sub(r'"\$ref": "#(?=[/"])', '"$ref": "#/$defs/root', text))
        lark, tags = self._lark, self._tags
        value = lark.subgrammar(schema_grammar(whole))
        return f"{lark.markup(tags.before_json)} {value} {lark.markup(tags.after_value)}"
