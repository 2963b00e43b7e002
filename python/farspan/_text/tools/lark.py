"""Builds a grammar in llguidance's Lark from a format's own text.

llguidance's lexer takes the longest lexeme and does not go back. So markup is a lexeme for each character,
and free text is one lexeme with the start of the markup that ends it.
"""

import functools
import json
import re
from collections.abc import Iterable

from farspan._text.constraints.grammar import MAX_GRAMMAR_BYTES, Grammar, literal
from farspan._text.tokens.vocabulary import Vocabulary

ANY = "/(?s:.*)/"

_MAX_KEPT_SIZE = 2**16  # of a grammar whose check is remembered


class Unenforceable(ValueError):
    """It says what in a schema no grammar can ensure."""


class Lark:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._control, self._special_ids = vocabulary.control, vocabulary.special_ids
        self._names: dict[str, str] = {}  # of rules and terminals, by what they match
        self._subgrammars: dict[Grammar, str] = {}
        self._subgrammar_size = 0
        self._tokens: set[int] = set()

    def grammar(self, param: str, start: str) -> Grammar:
        rules = [f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())]
        rules += [f"token{token}: <[{token}]>" for token in sorted(self._tokens)]
        named = {name: grammar for grammar, name in self._subgrammars.items()}
        return Grammar.of_lark(param, "\n".join(rules), **named)

    def rule(self, body: str) -> str:
        return self._names.setdefault(f"({body})", f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(f"( {body} )", f"T{len(self._names)}")

    def subgrammar(self, grammar: Grammar) -> str:
        """Raises Unenforceable early, since each argument's grammar may hold a copy of a large schema."""
        self._subgrammar_size += 0 if grammar in self._subgrammars else len(grammar.definition)
        if self._subgrammar_size > MAX_GRAMMAR_BYTES:
            raise Unenforceable(f"the schemas together are over the limit of {MAX_GRAMMAR_BYTES} bytes")
        return "@" + self._subgrammars.setdefault(grammar, f"g{len(self._subgrammars)}")

    def markup(self, text: str) -> str:
        """A control token in it matches only that token."""
        parts: list[str] = []
        for words, token in self._split(text):
            parts += map(literal, words)
            if token is not None:
                self._tokens.add(token)
                parts.append(f"token{token}")
        return self.rule(" ".join(parts)) if parts else ""

    def json_markup(self, text: str) -> str:
        """It has the lexemes of a schema's grammar, so that the lexer can follow both."""
        return " ".join(map(literal, re.findall(r'"(?:[^"\\]|\\.)*"|[:,] |.', text)))

    def text_before(self, text: str, markup: str) -> str:
        """`text` is a terminal's expression, which cannot match the markup."""
        words = self._split(markup)[0][0]
        lexeme = self.terminal(f"({text}) {literal(words)}" if words else text)
        return f"{lexeme} {self.markup(markup[len(words) :])}"

    def without(self, markers: Iterable[str]) -> str:
        """The expression of a terminal for any text in which a reader finds none of the markers."""
        banned = []
        for marker in markers:
            tokens = [token for _, token in self._split(marker) if token is not None]
            if not any(map(self._is_never_text, tokens)):
                banned.append(self._control.by_id[tokens[0]] if tokens else marker)
        return f"({ANY} & ~({ANY} ({' | '.join(map(literal, banned))}) {ANY}))" if banned else ANY

    def begins_with_token(self, markup: str) -> bool:
        return not self._split(markup)[0][0]

    def _is_never_text(self, token: int) -> bool:
        spelling = self._control.by_id[token]
        return token in self._special_ids or (spelling.startswith("<") and spelling.endswith(">"))

    def _split(self, text: str) -> list[tuple[str, int | None]]:
        """Each control token with the text before it, and then the rest."""
        parts: list[tuple[str, int | None]] = []
        end = 0
        for start, token, _ in self._control.find_marked(self._control.mark(text)):
            parts.append((text[end:start], self._control.ids[token]))
            end = start + len(token)
        return [*parts, (text[end:], None)]


def schema_grammar(schema: object) -> Grammar:
    """Raises Unenforceable unless llguidance applies all of the schema."""
    try:
        grammar = Grammar.of_schema("its schema", json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise Unenforceable(str(error)) from None
    check(grammar)
    return grammar


def check(grammar: Grammar) -> None:
    is_small = len(grammar.definition) <= _MAX_KEPT_SIZE
    if fault := (_kept_fault if is_small else _fault)(grammar.definition):
        raise Unenforceable(fault)


def _fault(definition: str) -> str:
    import llguidance  # Most programs never need it.

    from farspan._text.constraints.compiler import try_to_compile

    return try_to_compile(llguidance.LLTokenizer("byte"), definition)[1]


# An agent sends the same tools with each turn.
_kept_fault = functools.lru_cache(maxsize=512)(_fault)
