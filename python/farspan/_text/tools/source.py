"""A marked text that arrives in pieces, and is read once from left to right.

A reader is a generator, which yields when it must wait for text. It cannot see where one piece ended, so
its result is the same however the text was chunked.
"""

import functools
import re
from collections.abc import Generator, Iterable
from typing import TypeVar

from farspan._text.tokens.markers import NO_TOKENS, ControlTokens

_T = TypeVar("_T")
Reading = Generator[None, None, _T]

SPACE = " \t\r\n"
_SPACES = re.compile(f"[{SPACE}]*")


class Malformed(Exception):
    """The text ended, or went on otherwise than it should."""

    def __init__(self, closing: str = "") -> None:
        self.closing = closing  # It completes the JSON value that was being written.


class Source:
    def __init__(self, control: ControlTokens = NO_TOKENS) -> None:
        self.control = control
        self.is_whole = False  # The text has ended by itself, and was not cut off.
        self._is_over = False
        self._text, self._at = "", 0
        self._taken: list[str] = []

    def feed(self, text: str, *, last: bool, is_whole: bool) -> None:
        self._text, self._at = self._text[self._at :] + text, 0
        self._is_over, self.is_whole = last, last and is_whole

    def settle(self) -> str:
        """The text that has been taken since this was last called."""
        taken, self._taken = "".join(self._taken), []
        return taken

    def advance(self, count: int) -> str:
        self._taken.append(taken := self._text[self._at : self._at + count])
        self._at += len(taken)
        return taken

    def peek(self, count: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while self._at + count > len(self._text) and not self._is_over:
            yield
        return self._text[self._at : self._at + count]

    def span(self, characters: re.Pattern[str] = _SPACES) -> Reading[str]:
        """Takes a run of characters. The pattern is a class with a star."""
        parts = []
        while (yield from self.peek()) and (run := characters.match(self._text, self._at)) and run[0]:
            parts.append(self.advance(len(run[0])))
        return "".join(parts)

    def after_space(self) -> Reading[str]:
        """Takes white space, and peeks at what follows."""
        yield from self.span()
        return (yield from self.peek())

    def sees(self, *markers: str) -> Reading[str]:
        """The longest of the markers that comes next, or ""."""
        whole, begun = _patterns(markers)
        while not self._is_over and (self._at == len(self._text) or begun.match(self._text, self._at)):
            yield
        return match[0] if (match := whole.match(self._text, self._at)) else ""

    def take(self, *markers: str) -> Reading[str]:
        """As `sees`, but takes the marker. It also takes one that is cut off, but returns "" then."""
        marker = yield from self.sees(*markers)
        if self._is_over and not self.is_whole and _patterns(markers)[1].match(self._text, self._at):
            self.advance(len(self._text))
            return ""
        return self.advance(len(marker))

    def ends_within(self, *markers: str) -> Reading[bool]:
        """Whether the text ends here, or is cut off in one of the markers."""
        yield from self.sees(*markers)
        is_begun = _patterns(markers)[1].match(self._text, self._at) is not None
        return self._at == len(self._text) or (is_begun and not self.is_whole)

    def expect(self, words: Iterable[str]) -> Reading[None]:
        """Takes each word, and the white space before it."""
        for word in words:
            yield from self.span()
            if not (yield from self.take(word)):
                raise Malformed

    def before(self, *markers: str) -> Reading[str]:
        """Takes some text before the markers. Returns "" at one of them, at a cut one, or at the end."""
        whole, begun = _patterns(markers)
        while True:
            end = match.start() if (match := whole.search(self._text, self._at)) else len(self._text)
            near_end = max(self._at, len(self._text) - max(map(len, markers), default=0))
            if not self.is_whole and (start := begun.search(self._text, near_end)) and start.start() <= end:
                end, match = start.start(), None
            if end > self._at or match or self._is_over:
                return self.advance(end - self._at)
            yield

    def until(self, *markers: str) -> Reading[str]:
        """Takes all the text up to where `before` stops."""
        parts = []
        while text := (yield from self.before(*markers)):
            parts.append(text)
        return "".join(parts)


@functools.lru_cache(maxsize=256)
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One matches a marker, and the other the start of a marker at the end of a text."""
    whole = sorted(filter(None, markers), key=len, reverse=True)
    starts = {marker[:size] for marker in markers for size in range(1, len(marker))}
    return (
        re.compile("|".join(map(re.escape, whole)) or "(?!)"),
        re.compile(rf"(?:{'|'.join(map(re.escape, starts)) or '(?!)'})\Z"),
    )
