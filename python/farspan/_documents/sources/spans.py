"""Finds which tokens of a prompt each passage has become, whatever the chat template put around it."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from farspan._documents.document import Document, sections
from farspan._documents.sources.passages import MIN_PASSAGE, Passage, passages_of
from farspan._text.token_texts import TokenTexts
from farspan._text.tokenizer import Tokenizer


class PromptText:
    """The bytes that a prompt's tokens spell. Each search goes on from where the last one ended."""

    def __init__(self, prompt: Sequence[int], tokenizer: Tokenizer, texts: TokenTexts) -> None:
        self._tokenizer = tokenizer
        tokens = list(map(texts.bytes_of, prompt))
        self._bytes = b"".join(tokens)
        self._ends = list(itertools.accumulate(map(len, tokens)))
        self._position = 0

    def find(self, text: str) -> range | None:
        """The tokens that hold the next occurrence of the text."""
        for spell in (str, self._as_normalised):
            wanted = spell(text).encode(errors="replace")
            if wanted and (start := self._bytes.find(wanted, self._position)) >= 0:
                self._position = start + len(wanted)
                return range(
                    bisect.bisect_right(self._ends, start), bisect.bisect_left(self._ends, self._position) + 1
                )
        return None

    def holds(self, text: str) -> bool:
        """Whether `find` would find the text. The search does not move."""
        position, tokens = self._position, self.find(text)
        self._position = position
        return tokens is not None

    def _as_normalised(self, text: str) -> str:
        """A tokenizer may compose accents, or lack a character."""
        return self._tokenizer.decode(self._tokenizer.encode(text, add_special_tokens=False)).strip()


@dataclass(frozen=True)
class Spans:
    """They divide a whole sequence. One with no passage holds a heading, a question or the answer."""

    starts: list[int]
    passages: list[Passage | None]


def spans_of(prompt: PromptText, length: int, documents: Sequence[Document]) -> Spans:
    """A passage that the prompt does not hold whole, as after a truncation, gets no span."""
    by_start: dict[int, Passage | None] = {0: None}
    for document in documents:
        for section in sections(document):
            # A system message before the heading may quote the document. If the heading was truncated away,
            # that of another document's page must not be taken for it.
            if prompt.holds((section.heading + section.text[:MIN_PASSAGE]).strip()):
                prompt.find(section.heading.strip())
            end = None
            for passage in passages_of(document, section):
                tokens = prompt.find(passage.text)
                if tokens is not None:
                    by_start[tokens.start], end = passage, tokens.stop
                elif end is not None:
                    by_start[end], end = None, None
            if end is not None:
                by_start[end] = None
    starts = sorted(start for start in by_start if start < length)
    return Spans(starts, [by_start[start] for start in starts])
