"""A file's text, and how it is written into a prompt."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Document:
    """The text of one file. A message's content may hold it as a part."""

    name: str  # what the model is told
    text: str = field(repr=False)
    pages: tuple[int, ...] = field(default=(), repr=False)  # the offset in `text` of each page's start
    has_lines: bool = True  # The lines of `text` are those of the file.
    path: str | None = None  # as the user gave it
    stored_at: int | None = field(default=None, repr=False, compare=False)  # by `read`, in Unix time


@dataclass(frozen=True)
class Section:
    """A page, or all of a document that has none. In a prompt its text follows its heading."""

    heading: str
    text: str
    page: int | None = None


def sections(document: Document) -> Iterator[Section]:
    # A line break in a name would let it pass for the file's text, or for another heading.
    heading = f"==> {' '.join(document.name.splitlines())} <==\n"
    if not document.pages:
        yield Section(heading, document.text)
    for page, (start, end) in enumerate(itertools.pairwise([*document.pages, len(document.text)]), 1):
        if text := document.text[start:end].strip():
            yield Section(f"{heading}[page {page}]\n", text, page)
            heading = "\n\n"


def render(document: Document) -> str:
    return "".join(section.heading + section.text for section in sections(document))


def with_documents(documents: Sequence[Document], question: str) -> str:
    """The documents come first, so that every question about them has the same prefix."""
    return "\n\n".join(filter(None, [*map(render, documents), question]))


def as_plain_text(documents: Sequence[Document], question: str) -> str:
    """The same, but a lone document has no heading, as suits a text that is to be continued."""
    if len(documents) != 1:
        return with_documents(documents, question)
    return "\n\n".join(filter(None, [documents[0].text, question]))
