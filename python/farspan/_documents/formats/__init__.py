"""The formats whose text a library extracts. Each module has `extract`, which runs in a child process."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class FileFormat:
    module: str
    title: str
    suffixes: tuple[str, ...]
    media_types: tuple[str, ...]
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class Extracted:
    text: str
    pages: list[int] = field(default_factory=list)  # the offset in `text` of each page's start
    notes: list[str] = field(default_factory=list)  # Each continues a sentence that begins with the name.


_FOR_HTML = ("bs4", "lxml", "markdownify")
_DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"

PDF = FileFormat("pdf", "PDF", (".pdf",), ("application/pdf",), ("pypdfium2",))
_FORMATS = (
    PDF,
    FileFormat("word", "Word", (".docx", ".docm", ".dotx"), (_DOCX,), ("mammoth", *_FOR_HTML)),
    FileFormat("epub", "EPUB", (".epub",), ("application/epub+zip",), _FOR_HTML),
    FileFormat(
        "html", "HTML", (".html", ".htm", ".xhtml"), ("text/html", "application/xhtml+xml"), _FOR_HTML
    ),
)
# What to save the formats as that people bring, and that no library here reads.
_REMEDIES = {
    **dict.fromkeys((".doc", ".rtf", ".odt", ".pages"), ".docx or PDF"),
    **dict.fromkeys((".xls", ".xlsx", ".ods", ".numbers"), "CSV"),
    **dict.fromkeys((".ppt", ".pptx", ".odp"), "PDF"),
    **dict.fromkeys((".mobi", ".azw3"), "EPUB"),
}


def format_of(name: str, content: bytes, media_type: str = "") -> FileFormat | None:
    """None for plain text. A PDF is known by its first bytes too, since downloads often have no suffix."""
    if content.startswith(b"%PDF-"):
        return PDF
    named = (one for one in _FORMATS if suffix_of(name) in one.suffixes)
    return next(named, None) or next((one for one in _FORMATS if media_type in one.media_types), None)


def remedy_for(name: str) -> str | None:
    return _REMEDIES.get(suffix_of(name))


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()
