"""Control tokens, and how a text tells the tokens themselves from characters that spell them.

In a *marked* text, the first character of each real control token is replaced by a stand-in. Stand-ins are
lone surrogates, which no valid text holds, so nobody's text can bring one. Lengths stay as they are.
"""

import functools
import re
from collections.abc import Iterable, Mapping

import tokenizers

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
RESULT, END_RESULT = "<tool_response>", "</tool_response>"
DSML = "｜DSML｜"
PYTHON_TAG = "<|python_tag|>"
# DeepSeek-V3, R1 and V3.1 have these.
BEGIN_CALLS, END_OF_CALLS = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
BEGIN_CALL, CALL_SEPARATOR, END_OF_CALL = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
# A tokenizer may call these special, which would hide them from the parser of replies.
MARKUP_TOKENS = (
    *(THINK, END_THINK, CALL, END_CALL, DSML, PYTHON_TAG),
    *(BEGIN_CALLS, END_OF_CALLS, BEGIN_CALL, CALL_SEPARATOR, END_OF_CALL),
)

# Two ranges of stand-ins mark the start of a whole token, and the start of what may become one.
_WHOLE, _OPEN, _MAX_FIRSTS = 0xD800, 0xDA00, 0x200
# The other surrogates are free for a reply's own use.
SPARE_STAND_INS = range(0xDC00, 0xE000)

# A tag is one name between brackets or bars.
_TAG = re.compile(r"(?=.*[^\W\d_])[<\[|｜◁]{1,2}[^<>\[\]{}\n]+[>\]|｜▷]{1,2}")
# Some vocabularies have these as added tokens, for the documents that they were trained on.
_HTML = re.compile(
    r"</?(a|b|blockquote|body|br|caption|code|div|em|footer|h[1-6]|head|hr|html|i|iframe|img|li|ol|p|pre|s"
    r"|span|strong|su[bp]|table|tbody|td|tfoot|th|thead|title|tr|u|ul) ?/?>"
)
_REASONING = re.compile(r"think|thought|reason", re.IGNORECASE)
_CALLS = re.compile(r"(tool|function).?(call|sep)|DSML|python_tag|\[ARGS|arg_(key|value)", re.IGNORECASE)


def is_control(token: tokenizers.AddedToken) -> bool:
    """Whether an added token gives a prompt structure, as opposed to being a word or white space."""
    if token.special:
        return bool(token.content.strip())
    return bool(_TAG.fullmatch(token.content)) and not _HTML.fullmatch(token.content)


class ControlTokens:
    def __init__(self, added: Mapping[int, tokenizers.AddedToken]) -> None:
        self.by_id = {token_id: token.content for token_id, token in added.items() if is_control(token)}
        self.ids = {content: token_id for token_id, content in self.by_id.items()}
        firsts = sorted({content[0] for content in self.ids})
        if len(firsts) > _MAX_FIRSTS:
            raise ValueError(f"the special tokens begin with more than {_MAX_FIRSTS} different characters")
        self._whole = {first: chr(_WHOLE + index) for index, first in enumerate(firsts)}
        self._open = {first: chr(_OPEN + index) for index, first in enumerate(firsts)}
        self._firsts = {mark: first for table in (self._whole, self._open) for first, mark in table.items()}

    def spell(self, marker: str) -> str:
        """How a marker stands in a marked text: as its token if there is one, and else as text."""
        return self._whole[marker[0]] + marker[1:] if marker in self.ids else marker

    def mark(self, text: str) -> str:
        """Marks every spelling of a control token as that token."""
        return self._mark(self._any, text)

    def mark_calls(self, text: str) -> str:
        return self._mark(self._calls, text)

    def mark_reply(self, text: str) -> str:
        """A reply has markers of reasoning and of calls. Those of turns, roles and results stay text."""
        return self._mark(self._reasoning, self.mark_calls(text))

    def mark_open_ends(self, text: str) -> str:
        """Also marks the start of a token that is cut off by the end of the text, or by a placeholder."""

        def mark(match: re.Match[str]) -> str:
            is_open = any(content.startswith(match[1]) for content in self.ids)
            return self._open[match[0]] if is_open else match[0]

        return self._open_end.sub(mark, self.mark(text))

    def unmark(self, text: str) -> str:
        for mark, first in self._firsts.items():
            text = text.replace(mark, first)
        return text

    def is_spelled_in(self, text: str) -> bool:
        """Whether characters that are not marked spell a control token."""
        return self._any.search(text) is not None

    def find_marked(self, text: str) -> list[tuple[int, str, bool]]:
        """The position of each marked token, the token, and whether it had an open end."""
        plain, found = self.unmark(text), []
        for mark in re.finditer(f"[{chr(_WHOLE)}-{chr(_OPEN + _MAX_FIRSTS - 1)}]", text):
            if token := self._any.match(plain, mark.start()):
                found.append((mark.start(), token[0], ord(mark[0]) >= _OPEN))
        return found

    def _mark(self, tokens: re.Pattern[str], text: str) -> str:
        return tokens.sub(lambda match: self.spell(match[0]), text) if self.ids else text

    # Some vocabularies have thousands of control tokens, and a plain prompt needs none of these.
    @functools.cached_property
    def _any(self) -> re.Pattern[str]:
        return re.compile(_one_of(self.ids))

    @functools.cached_property
    def _reasoning(self) -> re.Pattern[str]:
        return re.compile(_one_of(filter(_REASONING.search, self.ids)))

    @functools.cached_property
    def _calls(self) -> re.Pattern[str]:
        return re.compile(_one_of(filter(_CALLS.search, self.ids)))

    @functools.cached_property
    def _open_end(self) -> re.Pattern[str]:
        first = _one_of(self._open)
        return re.compile(rf"(?=({first}[^{{%\n]*)(?:\Z|[{{%])).")


def _one_of(words: Iterable[str]) -> str:
    """A pattern that prefers the longest word. It is a trie, so a text full of "<" is searched quickly."""
    rests: dict[str, list[str]] = {}
    for word in words:
        rests.setdefault(word[:1], []).append(word[1:])
    branches = [
        re.escape(first) + (_one_of(rest) if len(rest) > 1 else re.escape(rest[0]))
        for first, rest in rests.items()
        if first
    ]
    return f"(?:{'|'.join([*branches, ''] if '' in rests else branches or ['(?!)'])})"


NO_TOKENS = ControlTokens({})
