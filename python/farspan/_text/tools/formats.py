"""The table of reply formats. A row is all that the reader, the grammar and the writer know of a family."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from farspan._text.tokens.markers import (
    BEGIN_CALL,
    BEGIN_CALLS,
    CALL,
    CALL_SEPARATOR,
    DSML,
    END_CALL,
    END_OF_CALL,
    END_OF_CALLS,
    PYTHON_TAG,
)

Call = tuple[str, Mapping[str, Any]]  # a name and the arguments

PROBE_NAME = "probe"  # the tool that is called in the conversation by which a template is recognised


@dataclass(frozen=True)
class Elements:
    """Arguments as an element each. Strings stand as they are, and other values are JSON."""

    before_key: str
    before_string: str  # from the key to the value
    before_json: str
    after_value: str


@dataclass(frozen=True, kw_only=True)
class ReplyFormat:
    """Calls are `begin call (between call)* end`, and each is its name and arguments within three texts."""

    name: str
    sign: str  # A template of this format writes this for the probe, white space aside.
    gap: str  # between a reply's words and its calls
    begin: str
    before_name: str
    after_name: str
    elements: Elements | None = None  # Without them the arguments are a JSON object.
    after_arguments: str
    between: str | None  # None if the model was trained on one call in a reply
    end: str
    # The first opener is the format's own. After another, only the name of a given tool makes a call.
    openers: tuple[str, ...]
    closer: str

    @property
    def is_json(self) -> bool:
        """Whether a whole call is a JSON object, with the name in it."""
        return self.before_name.startswith("{")

    @property
    def is_bare(self) -> bool:
        """Whether an answer that begins with such an object is a call, without any opener."""
        return not self.begin

    def write(self, calls: Sequence[Call], mark: Callable[[str], str] = str) -> str:
        """`mark` marks control tokens, and is given only the format's own text."""
        written = [
            mark(self.before_name)
            + (_to_json(name)[1:-1] if self.is_json else name)
            + mark(self.after_name)
            + self._write_arguments(arguments, mark)
            + mark(self.after_arguments)
            for name, arguments in calls
        ]
        return (
            mark(self.begin)
            + mark("\n" if self.between is None else self.between).join(written)
            + mark(self.end)
        )

    def _write_arguments(self, arguments: Mapping[str, Any], mark: Callable[[str], str]) -> str:
        if (tags := self.elements) is None:
            return _to_json(arguments)
        return "".join(
            f"{mark(tags.before_key)}{key}"
            + (tags.before_string + value if isinstance(value, str) else tags.before_json + _to_json(value))
            + mark(tags.after_value)
            for key, value in arguments.items()
        )


def words_of(markup: str) -> list[str]:
    """The parts of a format's text, between which a model may put any white space."""
    return re.findall(r"<[^\s<>]*>?|[^\s<]+", markup)


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


HERMES = ReplyFormat(
    name="Hermes",
    sign=f'{CALL}{{"name":',
    gap="\n",
    begin=f"{CALL}\n",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after_arguments="}",
    between=f"\n{END_CALL}\n{CALL}\n",
    end=f"\n{END_CALL}",
    openers=(CALL,),
    closer=END_CALL,
)
HERMES_LIST = dataclasses.replace(
    HERMES, name="Hermes' list", sign=f'{CALL}[{{"name":', begin=f"{CALL}[", between=", ", end=f"]{END_CALL}"
)
QWEN_XML = dataclasses.replace(
    HERMES,
    name="Qwen's XML",
    sign=f"{CALL}<function=",
    gap="\n\n",
    before_name="<function=",
    after_name=">\n",
    elements=Elements("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
    after_arguments="</function>",
    openers=(CALL, "<function="),  # Qwen3-Coder often leaves the outer tag out.
)
LLAMA_3 = ReplyFormat(
    name="Llama 3",
    sign=f'{{"name":"{PROBE_NAME}","parameters":',
    gap="",
    begin="",
    before_name='{"name": "',
    after_name='", "parameters": ',
    after_arguments="}",
    between=None,
    end="",
    openers=(PYTHON_TAG,),
    closer="",
)
DEEPSEEK_V3 = ReplyFormat(
    name="DeepSeek-V3",
    sign=f"{BEGIN_CALL}function{CALL_SEPARATOR}",
    gap="",
    begin=BEGIN_CALLS,
    before_name=f"{BEGIN_CALL}function{CALL_SEPARATOR}",
    after_name="\n```json\n",
    after_arguments=f"\n```{END_OF_CALL}",
    between="\n",
    end=END_OF_CALLS,
    openers=(BEGIN_CALLS,),
    closer=END_OF_CALLS,
)
DEEPSEEK_V31 = dataclasses.replace(
    DEEPSEEK_V3,
    name="DeepSeek-V3.1",
    sign=f"{BEGIN_CALL}{PROBE_NAME}{CALL_SEPARATOR}",
    before_name=BEGIN_CALL,
    after_name=CALL_SEPARATOR,
    after_arguments=END_OF_CALL,
    between="",
)


def _dsml(name: str, tag: str) -> ReplyFormat:
    opener, closer = f"<{DSML}{tag}>", f"</{DSML}{tag}>"
    return ReplyFormat(
        name=name,
        sign=opener,
        gap="\n\n",
        begin=f"{opener}\n",
        before_name=f'<{DSML}invoke name="',
        after_name='">\n',
        elements=Elements(
            f'<{DSML}parameter name="', '" string="true">', '" string="false">', f"</{DSML}parameter>\n"
        ),
        after_arguments=f"</{DSML}invoke>",
        between="\n",
        end=f"\n{closer}",
        openers=(opener,),
        closer=closer,
    )


DEEPSEEK_V32 = _dsml("DeepSeek-V3.2", "function_calls")
DEEPSEEK_V4 = _dsml("DeepSeek-V4", "tool_calls")

FORMATS = (QWEN_XML, HERMES, HERMES_LIST, DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V4, LLAMA_3)


def format_shown_in(probe: str) -> ReplyFormat | None:
    """`probe` is what a template writes for a conversation in which PROBE_NAME is offered and called."""
    text = "".join(probe.split())
    return next((one for one in FORMATS if one.sign in text), None)
