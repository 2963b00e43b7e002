"""Chat templates, in transformers' dialect of Jinja. They come with a model, so they run in a sandbox."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.exceptions
import jinja2.ext
import jinja2.meta
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes

from farspan._text.chat.messages import Format, Messages
from farspan._text.tokens.markers import NO_TOKENS, ControlTokens


class _GenerationBlock(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's words for training. Here it just renders them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Dict:
    """Stands for `dict`. The class itself would offer `dict.update`, which the sandbox allows on a type."""

    def __call__(self, /, *items: Any, **named: Any) -> dict[Any, Any]:
        return dict(*items, **named)

    def fromkeys(self, *arguments: Any) -> dict[Any, Any]:
        return dict.fromkeys(*arguments)


class _Namespace(jinja2.utils.Namespace):
    """Takes no private names, since Python and Jinja look some of those up and call them."""

    def __init__(self, /, *items: Any, **named: Any) -> None:
        jinja2.utils.Namespace.__init__(self)
        for name, value in dict(*items, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(name, str) and name.startswith("_"):
            raise jinja2.exceptions.SecurityError(f"{name!r} is unsafe as a name in a namespace")
        jinja2.utils.Namespace.__setitem__(self, name, value)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Unlike Jinja's own filter, it neither sorts keys nor escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, jinja2.ext.loopcontrols]
)
_sandbox.filters["tojson"] = _to_json
_sandbox.globals.update(
    raise_exception=_raise_exception,
    strftime_now=lambda pattern: datetime.now().strftime(pattern),
    dict=_Dict(),
    namespace=_Namespace,
)


@functools.lru_cache(maxsize=16)
def _compile(source: str, control: ControlTokens) -> jinja2.Template:
    """Compiles a template in whose own text the control tokens are marked."""
    tree = _sandbox.parse(source)
    _mark_literals(tree, control, is_searched_for=False)
    return _sandbox.from_string(tree)


def _mark_literals(node: nodes.Node, control: ControlTokens, *, is_searched_for: bool) -> None:
    """A string that is only searched for, such as '<', begins no token and must still match the content."""
    if isinstance(node, nodes.TemplateData):
        node.data = control.mark_open_ends(node.data)
    elif isinstance(node, nodes.Const) and isinstance(node.value, str):
        node.value = control.mark(node.value) if is_searched_for else control.mark_open_ends(node.value)
    is_method = isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr)
    is_replace = isinstance(node, nodes.Filter) and node.name == "replace"
    searches = is_method or is_replace or isinstance(node, nodes.Compare | nodes.Operand | nodes.Test)
    for child in node.iter_child_nodes():
        _mark_literals(child, control, is_searched_for=searches)


@functools.lru_cache(maxsize=8)
def read_template(
    source: str, special_tokens: tuple[tuple[str, str], ...], *, is_own: bool, is_for_tools: bool
) -> Format:
    """`is_own` says that the template came with the model, and not from the caller."""

    def render(messages: Messages, variables: Mapping[str, Any], control: ControlTokens) -> str:
        tokens = {name: control.mark(token) for name, token in special_tokens}
        try:
            return _compile(source, control).render({**tokens, **variables, "messages": messages})
        except Exception as error:  # a template is a program, and can fail in every way
            raise ValueError(f"the chat template failed on these messages: {error}") from error

    try:
        _compile(source, NO_TOKENS)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"the chat template is not valid at line {error.lineno}: {error.message}") from None
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"the chat template is not valid: {error}") from None
    tree = _sandbox.parse(source)
    words = {node.attr for node in tree.find_all(nodes.Getattr)}
    words |= {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    has_loop = tree.find(nodes.For) is not None
    # Jinja also lists a name that is set in a branch, even if nothing reads it.
    loaded = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    variables = jinja2.meta.find_undeclared_variables(tree) & loaded
    # A caller's template without a loop picks its messages on purpose.
    shows_all = has_loop or (is_own and "messages" in variables)
    return Format(render, frozenset(variables), frozenset(words), shows_all, is_for_tools)
