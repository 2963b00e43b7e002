"""The grammar of a reply that may, must or must not call tools."""

import contextlib
import dataclasses
from typing import Any

from farspan._text.chat.messages import function_of
from farspan._text.chat.prompts import ChatPrompt
from farspan._text.constraints.grammar import Grammar, literal
from farspan._text.constraints.schema import ANY_OBJECT, Schema, lists_required_keys
from farspan._text.tokens.markers import END_THINK, RESULT
from farspan._text.tokens.vocabulary import Vocabulary
from farspan._text.tools.formats import ReplyFormat
from farspan._text.tools.json_values import escape
from farspan._text.tools.lark import ANY, Lark, Unenforceable, schema_grammar
from farspan._text.tools.schemas import rules_of
from farspan._text.tools.use import ToolUse
from farspan._text.tools.xml_grammar import ElementGrammar

MAX_TOOLS = 512  # llguidance follows each as an alternative, and has a limit on those.


def reply_grammar(
    prompt: ChatPrompt,
    vocabulary: Vocabulary,
    use: ToolUse,
    answer: Grammar | None,
    *,
    ignores_eos: bool = False,
) -> Grammar | None:
    """The reply is calls, or else of the `answer`'s shape. None if it is free. Raises ValueError."""
    if not use.tools or (use.choice == "none" and answer is not None):
        return answer
    is_strict = any(function.get("strict") for function in use.functions.values())
    if ignores_eos and not (is_strict or answer or use.choice == "required"):
        return None  # A grammar ends with the token that a benchmark wants ignored.
    if use.choice == "auto" and not (is_strict or prompt.needs_grammar or answer):
        return None
    if len(use.functions) > MAX_TOOLS:
        raise ValueError(
            f"tools has {len(use.functions)} tools, and the limit under a grammar is {MAX_TOOLS}"
        )

    def build(*, applies_all: bool = False) -> Grammar:
        return _Builder(prompt, vocabulary, use, applies_all=applies_all).reply(answer)

    # Schemas that pass one by one may be too large together, for our limit or for the compiler's.
    with contextlib.suppress(ValueError):
        return dataclasses.replace(build(applies_all=True), fallback=build)
    return build()


def default_grammar(
    prompt: ChatPrompt, vocabulary: Vocabulary, answer: Grammar | None, *, ignores_eos: bool = False
) -> Grammar | None:
    """For a caller that has no tool_choice. A template may take tools of any form, and those pass."""
    functions = [function_of(tool) for tool in prompt.tools if isinstance(tool, dict)]
    tools = [
        {"function": one} for one in functions if isinstance(one, dict) and isinstance(one.get("name"), str)
    ]
    return reply_grammar(prompt, vocabulary, ToolUse(tools), answer, ignores_eos=ignores_eos)


class _Builder:
    def __init__(
        self, prompt: ChatPrompt, vocabulary: Vocabulary, use: ToolUse, *, applies_all: bool
    ) -> None:
        """Unless `applies_all`, a tool that is not strict takes any object."""
        self._lark, self._use, self._applies_all = Lark(vocabulary), use, applies_all
        self._form: ReplyFormat = prompt.reply_format
        self._may_reason = prompt.last_marker != END_THINK
        self._is_built_in = prompt.needs_grammar
        self._elements = ElementGrammar(self._lark, self._form) if self._form.elements else None

    def reply(self, answer: Grammar | None) -> Grammar:
        lark, form, opener = self._lark, self._form, self._form.openers[0]
        # Calls that were drafted in the reasoning would count if no answer followed.
        words = self._text() + (r" & ~/\s*/" if self._may_reason else "")
        if self._use.choice == "none":
            return lark.grammar("tool_choice", lark.terminal(words))
        calls = self._calls()
        rest = lark.rule(f"{lark.markup(form.begin.removeprefix(opener))} {calls}")
        options = [rest] if form.is_bare else []
        if self._use.choice == "auto" and answer is None:
            options.append(f"{lark.text_before(self._text(), opener)} {rest}")
            return lark.grammar("tools", " | ".join([*options, lark.terminal(words)]))
        options.append(f"{lark.markup(form.gap) + '?' if form.gap else ''} {lark.markup(opener)} {rest}")
        if self._use.choice == "auto" and answer is not None:
            return lark.grammar(answer.param, " | ".join([*options, lark.subgrammar(answer)]))
        return lark.grammar("tools", " | ".join(options))

    def _text(self) -> str:
        """The expression of a terminal for words that open no call."""
        lark, form, opener = self._lark, self._form, self._form.openers[0]
        # A small model that has seen a result may make one up in place of its next call.
        text = lark.without([*form.openers, *([RESULT[:-1]] if self._is_built_in else [])])
        first = "{" if form.is_bare else ""
        # Stopped only at the end of an opener, a model misspells it and calls all the same.
        if self._use.choice == "none" and not first and not lark.begins_with_token(opener):
            first = opener[0]
        return f"{text} & ~(/\\s*/ {literal(first)} {ANY})" if first else text

    def _calls(self) -> str:
        lark, form, use = self._lark, self._form, self._use
        named = " | ".join(self._call(name, function) for name, function in use.functions.items())
        head = lark.json_markup(form.before_name[:-1]) if form.is_json else lark.markup(form.before_name)
        call = lark.rule(f"{head} ({named}) {lark.markup(form.after_arguments)}")
        if form.between is None or not use.parallel or use.name is not None:
            return f"{call} {lark.markup(form.end)}"
        return f"{call} ({lark.markup(form.between)} {call})* {lark.markup(form.end)}"

    def _call(self, name: str, function: dict[str, Any]) -> str:
        """From the name to the end of the arguments."""
        lark, form = self._lark, self._form
        if not name or (
            not form.is_json and (name != name.strip() or {"\n", form.after_name[0]} & set(name))
        ):
            raise ValueError(f"tools has the name {name[:100]!r}, which {form.name} cannot write")
        if form.is_json:
            head = lark.json_markup(f'"{escape(name)}{form.after_name}')
        else:
            head = f"{literal(name)} {lark.markup(form.after_name)}"
        if function.get("strict") or self._applies_all:
            try:
                return f"{head} {self._arguments(_object_schema(function.get('parameters')))}"
            except Unenforceable as error:
                if function.get("strict"):
                    raise ValueError(
                        f"tools has the strict tool {name[:100]!r}, whose schema cannot be enforced: {error}"
                    ) from None
        return f"{head} {self._arguments(ANY_OBJECT)}"

    def _arguments(self, schema: Schema) -> str:
        grammar = schema_grammar(schema)  # This also finds what is invalid in it.
        return self._elements.arguments(schema) if self._elements else self._lark.subgrammar(grammar)


def _object_schema(parameters: object) -> Schema:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    schema = {"properties": {}} if parameters is None else parameters
    if not isinstance(schema, dict):
        raise Unenforceable("the parameters are no JSON Schema")
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise Unenforceable("the parameters are not of the type object")
    is_closed = rules_of(schema).keys() <= {"type", "properties", "required"} and lists_required_keys(schema)
    return schema | ANY_OBJECT | ({"additionalProperties": False} if is_closed else {})
