"""Reads files, folders and patterns as documents."""

import dataclasses
import logging
import os
from collections.abc import Iterable

from farspan import _checks
from farspan._documents.document import Document
from farspan._documents.folders import Finder, Found
from farspan._documents.names import distinct_names
from farspan._documents.text import HEAD_BYTES, NotText, check_encoding, decode, is_binary, printable
from farspan._sizes import format_size

MAX_TEXT_BYTES = 64 * 2**20  # of all that is read together

_NAMED_SKIPS = 3  # for each reason

_log = logging.getLogger("farspan")

PathLike = str | os.PathLike[str]


def read_documents(paths: PathLike | Iterable[PathLike], *, encoding: str | None = None) -> list[Document]:
    """The text of files, of the files in folders, and of those that patterns such as "**/*.md" match.

    `encoding` is that of text files without a byte order mark, and UTF-8 by default. A file that cannot be
    read raises OSError. What is skipped or left out is logged as a warning.
    """
    given: list[object] = list(paths) if isinstance(paths, Iterable) and _checks.is_list(paths) else [paths]
    if not given:
        _checks.refuse("paths", "at least one path", given)
    reader = Reader(_checks.optional(check_encoding, "encoding", encoding), "encoding")
    for path in given:
        _checks.path("paths", path)
        reader.add(os.fspath(path) if isinstance(path, os.PathLike) else str(path))
    documents = reader.finish()
    for note in reader.notes:
        _log.warning("farspan: %s", note)
    return documents


class Reader:
    """Gathers documents, and holds their sum to the limit."""

    def __init__(self, encoding: str | None, option: str) -> None:
        """`option` is how the user names an encoding."""
        self.notes: list[str] = []  # what was skipped or left out
        self._encoding, self._option = encoding, option
        self._finder = Finder()
        self._given: list[str] = []
        self._read: dict[str, tuple[Found, Document]] = {}  # by the real path
        self._bytes = 0

    def add(self, path: str) -> None:
        self._given.append(path)
        for file in self._finder.find(os.path.expanduser(path)):
            real = os.path.realpath(file.path)
            if real not in self._read and (document := self._read_file(file)):
                self._read[real] = file, document

    def add_piped(self, path: str, name: str, blocks: Iterable[bytes]) -> None:
        self._given.append(name)
        if path not in self._read:
            self._read[path] = Found(name), Document(name, self.read_text(name, blocks), path=path)

    def read_text(self, name: str, blocks: Iterable[bytes]) -> str:
        content = bytearray()
        for block in blocks:
            self._count(name, len(block))
            content += block
        try:
            return decode(bytes(content), self._encoding)
        except NotText as error:
            raise OSError(
                f"{printable(name)} {error}; name its encoding with {self._option}, such as cp1252"
            ) from None

    def finish(self) -> list[Document]:
        files, documents = [file for file, _ in self._read.values()], [one for _, one in self._read.values()]
        skipped = self._describe_skipped()
        if self._given and not any(document.text for document in documents):
            places = ", ".join(map(printable, self._given))
            raise ValueError("; ".join(filter(None, [f"there is no text in {places}", skipped])))
        self.notes[:0] = filter(None, [skipped])
        names = distinct_names(files)
        return [dataclasses.replace(one, name=name) for one, name in zip(documents, names, strict=True)]

    def _read_file(self, file: Found) -> Document | None:
        with open(file.path, "rb") as stream:
            head = stream.read(HEAD_BYTES)
            if not file.is_named and is_binary(head, self._encoding):
                self._finder.skipped["binary"].append(file.path)
                return None
            text = self.read_text(file.path, [head, stream.read(MAX_TEXT_BYTES)])
        return Document("", text, path=file.path)

    def _count(self, name: str, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_TEXT_BYTES:
            limit = format_size(MAX_TEXT_BYTES)
            raise ValueError(f"with {printable(name)} the text is over the limit of {limit}")

    def _describe_skipped(self) -> str:
        kinds = []
        for reason, paths in sorted(self._finder.skipped.items()):
            names = [printable(os.path.basename(path)) for path in paths[:_NAMED_SKIPS]]
            kinds.append(f"{len(paths)} {reason} ({', '.join(names + ['...'] * (len(paths) > len(names)))})")
        return f"skipped {', '.join(kinds)}" if kinds else ""
