"""Grammars in llguidance's form. They do not depend on a model, and are not yet known to be valid."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from farspan import _checks
from farspan._text.constraints.schema import adapt

MAX_GRAMMAR_BYTES = 4 * 2**20
MAX_RULES = 50_000  # Groups count too, since each may take the compiler one level deeper.

# With free white space nothing between two values is forced, and a model may write spaces for ever.
_ONE_LINE = {
    "item_separator": ", ",
    "key_separator": ": ",
    "whitespace_flexible": False,
    "whitespace_pattern": None,
}
# These would apply a part of a schema, so a schema cannot turn them on.
_WHOLE_OR_NOTHING = {"lenient": False, "coerce_one_of": False}

_LARK_START = re.compile(r"(?m)^[ \t]*(%llguidance\b|[?!]?start[ \t]*:(?!:))")
_BLANK = r"(?:\\[stnr ]|\\x20|[ \t\n\r])"
# A pattern that is made of these can match nothing but white space.
_OF_SPACING = re.compile(rf"{_BLANK}|\[{_BLANK}+\]|\(\?:|[()|*+?]|\{{[0-9]+,?[0-9]*\}}")
_MAX_SPACING = 256


@dataclass(frozen=True)
class Grammar:
    param: str  # the argument that it came from, for messages
    definition: str  # JSON, whose "grammars" begin with the one to match
    # It makes a looser grammar, which stands in if this one does not compile.
    fallback: "Callable[[], Grammar] | None" = field(default=None, compare=False)

    @classmethod
    def of_schema(
        cls, param: str, schema: object, *, whitespace_pattern: str | None = None, is_closed: bool = False
    ) -> "Grammar":
        """`schema` is an object or its JSON. With `is_closed`, objects get only their listed properties."""
        try:
            text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
            own = json.loads(_within_limit(param, text))
        except (TypeError, ValueError, RecursionError) as error:
            if str(error).startswith(param):
                raise
            raise ValueError(f"{param} must be a JSON Schema, but is not valid JSON: {error}") from None
        if not isinstance(own, dict):
            _checks.refuse(param, "a JSON Schema, which is an object", own)
        adapt(param, own, is_closed=is_closed)
        spacing = _ONE_LINE if whitespace_pattern is None else _spacing(param, whitespace_pattern)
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
        is_lark = _LARK_START.search(_within_limit(param, grammar))
        lark = grammar if is_lark else _from_gbnf(param, grammar)
        if (size := sum(map(lark.count, ":(["))) > MAX_RULES:
            raise ValueError(f"{param} has {size} colons and opening brackets, and the limit is {MAX_RULES}")
        return cls.of_lark(param, lark)

    @classmethod
    def _of(cls, param: str, parts: Sequence[Mapping[str, Any]]) -> "Grammar":
        definition = _checks.text(param, json.dumps({"grammars": parts}, ensure_ascii=False))
        return cls(param, _within_limit(param, definition))


def literal(text: str) -> str:
    """A text as a string in Lark's syntax."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _within_limit(param: str, text: str) -> str:
    if (size := len(_checks.text(param, text).encode())) > MAX_GRAMMAR_BYTES:
        raise ValueError(f"{param} has {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}")
    return text


def _spacing(param: str, pattern: str) -> dict[str, str]:
    r"""In Rust `\s` also matches characters that JSON does not take for white space."""
    if len(pattern) > _MAX_SPACING or _OF_SPACING.sub("", pattern):
        expected = f"at most {_MAX_SPACING} characters that match only spaces, tabs and line ends"
        _checks.refuse(f"{param}: whitespace_pattern", expected, pattern)
    return {"whitespace_pattern": pattern.replace(r"\s", r"[ \t\n\r]")}


def _from_gbnf(param: str, gbnf: str) -> str:
    """The lexer takes the longest terminal and never goes back. So where it can, all is one terminal."""
    from llguidance.gbnf_to_lark import ASTNode, GrammarParser, RegexNode, resolve

    try:
        rules = GrammarParser().parse(gbnf)
        resolve(rules)
        nodes: list[ASTNode] = [rule.alternatives for rule in rules.values()]
        while nodes:
            node = nodes.pop()
            nodes += node.children()
            if isinstance(node, RegexNode) and node.rx == ".":  # In GBNF it matches a line end too.
                node.rx = "(?s:.)"
        lines = [f"{rule.name}: {rule.alternatives.top_str()}" for rule in rules.values()]
        start = rules["start"].alternatives
        if start.is_terminal():
            whole = next(name for name in map("ROOT{}".format, itertools.count()) if name not in rules)
            lines[list(rules).index("start")] = f"start: {whole}\n{whole}: {start.top_str()}"
    except Exception as error:  # The converter raises no narrower kind.
        raise ValueError(f"{param} is neither Lark nor GBNF: {str(error)[:300]}") from None
    return "\n".join(lines)
