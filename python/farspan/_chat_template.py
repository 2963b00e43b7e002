"""Chat templates, in transformers' dialect of Jinja. They come with a model, so they run in a sandbox."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from farspan import _checks

# Stands after a message that is to be continued, to show where the template puts its end.
_END_MARK = "FARSPAN_END_OF_MESSAGE"


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it just renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, it neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@functools.lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return sandbox.from_string(source)


def _check_messages(conversation: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    messages = list(conversation) if _checks.is_list(conversation) else []
    if not messages:
        _checks.refuse("messages", "a list of at least one message", conversation)
    return [_check_message(f"messages[{index}]", message) for index, message in enumerate(messages)]


def _check_message(name: str, message: object) -> dict[str, Any]:
    """A copy whose content is a string, without the fields that are None.

    Given anything else, templates print "None" or a list's repr, or leave the content out.
    """
    fields = message if isinstance(message, Mapping) else {}
    fields = {key: value for key, value in fields.items() if value is not None}
    if not fields.get("role") or fields.keys().isdisjoint({"content", "tool_calls"}):
        _checks.refuse(name, "a dict with a 'role' and its 'content'", message)
    return fields | {"content": _content_text(f"the content of {name}", fields.get("content", ""))}


def _content_text(name: str, content: object) -> str:
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        _checks.refuse(name, "a string or a list of {'type': 'text', 'text': ...}", content)
    return _checks.text(name, content)


def _is_text_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _render(source: str, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    try:
        return _compile(source).render(variables, messages=messages)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is not valid at line {error.lineno}: {error.message}") from None
    except Exception as error:  # a template is a program, and can fail in every way
        raise ValueError(f"the chat template failed on these messages: {error}") from error


def render(source: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    return _render(source, _check_messages(conversation), variables)


def render_unfinished(
    source: str, conversation: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """Up to the end of the last message's content, so that the model goes on from there."""
    messages = _check_messages(conversation)
    messages[-1]["content"] += f"{_END_MARK} "
    head, mark, tail = _render(source, messages, variables).rpartition(_END_MARK)
    if not mark:
        raise ValueError("continue_final_message is set, but the chat template leaves the last message out")
    template_trims = not tail.startswith(" ")
    return head.rstrip() if template_trims else head
