"""Cuts a document into the passages that an answer can point to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from farspan._documents.document import Document, Section

# In characters. A passage is long enough to be read alone, and short enough to be checked at a glance.
MIN_PASSAGE, MAX_PASSAGE = 200, 800

_WORD = re.compile(r"\S")
_PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n")
_SENTENCE_END = r"""[.!?]["'”’)\]]*"""
# Where a long paragraph may be cut, the best first.
_CUTS = tuple(map(re.compile, (rf"{_SENTENCE_END}\n", rf"{_SENTENCE_END}\s|[。！？]", r"\n", r"\s")))


@dataclass(frozen=True)
class Passage:
    file: str
    text: str
    page: int | None = None
    line: int | None = None  # on which it begins


def passages_of(document: Document, section: Section) -> Iterator[Passage]:
    """They are in order, and only white space lies between them."""
    text, end = section.text, 0
    line, counted = 1, 0
    has_lines = document.has_lines and section.page is None
    while word := _WORD.search(text, end):
        start = word.start()
        end = _passage_end(text, start)
        line, counted = line + text.count("\n", counted, start), start
        yield Passage(
            document.path or document.name,
            text[start:end].rstrip(),
            section.page,
            line if has_lines else None,
        )


def _passage_end(text: str, start: int) -> int:
    earliest, latest = start + MIN_PASSAGE, start + MAX_PASSAGE
    if paragraph := _PARAGRAPH_END.search(text, earliest, latest):
        return paragraph.end()
    if latest >= len(text):
        return len(text)
    for cut in _CUTS:
        if places := list(cut.finditer(text, earliest, latest)):
            return places[-1].end()
    return latest
