"""Reads files, folders and patterns as documents."""

import dataclasses
import logging
import os
from collections.abc import Iterable
from typing import Any, BinaryIO

from farspan import _checks
from farspan._documents.document import Document
from farspan._documents.extractor import MAX_TEXT_BYTES, Extractor, Reading
from farspan._documents.folders import Finder, Found
from farspan._documents.formats import format_of
from farspan._documents.names import distinct_names
from farspan._documents.refusals import is_unsupported, refusal, refuse_unsupported
from farspan._documents.text import HEAD_BYTES, Unreadable, check_encoding, decode, printable
from farspan._sizes import format_size

MAX_FILE_BYTES = 256 * 2**20  # of a file whose text is extracted

_ZIP = b"PK\3\4"  # Word and EPUB files begin so.
_NAMED_SKIPS = 3  # for each reason

_log = logging.getLogger("farspan")

PathLike = str | os.PathLike[str]


def read_documents(paths: PathLike | Iterable[PathLike], *, encoding: str | None = None) -> list[Document]:
    """The text of files, of the files in folders, and of those that patterns such as "**/*.md" match.

    `encoding` is that of text files without a byte order mark, and UTF-8 by default. A file that cannot be
    read raises OSError. What is skipped or left out is logged as a warning.
    """
    given: list[Any] = list(paths) if isinstance(paths, Iterable) and _checks.is_list(paths) else [paths]
    if not given:
        _checks.refuse("paths", "at least one path", given)
    encoding = _checks.optional(check_encoding, "encoding", encoding)
    with Extractor() as extractor:
        reader = Reader(extractor, encoding, "encoding='cp1252' or the like")
        for path in given:
            _checks.path("paths", path)
            reader.add(os.fspath(path))
    documents = reader.finish()
    for note in reader.notes:
        _log.warning("farspan: %s", note)
    return documents


class Reader:
    """Gathers documents, and holds their sum to the limit."""

    def __init__(self, extractor: Extractor, encoding: str | None, option: str) -> None:
        """`option` is how the user names an encoding."""
        self.notes: list[str] = []  # what was skipped or left out
        self._extractor, self._encoding, self._option = extractor, encoding, option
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
            if format_of("", head := bytes(content[:HEAD_BYTES])) or head.startswith(_ZIP):
                raise Unreadable("is not plain text; save it to a file, and name that")
            return decode(bytes(content), self._encoding)
        except Unreadable as error:
            raise refusal(name, error, self._option) from None

    def finish(self, earlier: Iterable[Document] = ()) -> list[Document]:
        """`earlier` are those that the prompt has already."""
        files, documents = [file for file, _ in self._read.values()], [one for _, one in self._read.values()]
        skipped = self._describe_skipped()
        if self._given and not any(document.text for document in documents):
            places = ", ".join(map(printable, self._given))
            raise ValueError("; ".join(filter(None, [f"there is no text in {places}", skipped])))
        self.notes[:0] = filter(None, [skipped])
        names = distinct_names(files, [document.name for document in earlier])
        return [dataclasses.replace(one, name=name) for one, name in zip(documents, names, strict=True)]

    def _read_file(self, file: Found) -> Document | None:
        with open(file.path, "rb") as stream:
            try:
                reading = self._read_stream(file, stream)
            except Unreadable as error:
                raise refusal(file.path, error, self._option) from None
        if reading is None:
            self._finder.skipped["binary"].append(file.path)
            return None
        self.notes += [f"{printable(file.path)} {note}" for note in reading.notes]
        return dataclasses.replace(reading.document, path=file.path)

    def _read_stream(self, file: Found, stream: BinaryIO) -> Reading | None:
        """None for a binary file that is skipped."""
        head = stream.read(HEAD_BYTES)
        if format := format_of(file.path, head):
            if len(content := head + stream.read(MAX_FILE_BYTES)) > MAX_FILE_BYTES:
                raise Unreadable(f"is larger than the limit of {format_size(MAX_FILE_BYTES)}")
            reading = self._extractor.read(format, content, self._encoding)
            self._count(file.path, len(reading.document.text.encode()))
            return reading
        if is_unsupported(file.path, head, self._encoding):
            if not file.is_named:
                return None
            refuse_unsupported(file.path, self._encoding)
        self._count(file.path, len(content := head + stream.read(MAX_TEXT_BYTES)))
        return Reading(Document("", decode(content, self._encoding)))

    def _count(self, name: str, size: int) -> None:
        self._bytes += size
        if self._bytes > MAX_TEXT_BYTES:
            limit = format_size(MAX_TEXT_BYTES)
            raise ValueError(f"with {printable(name)} the text is over the limit of {limit}")

    def _describe_skipped(self) -> str:
        """What is met twice counts once, and not at all if it was read by another name."""
        kinds = []
        for reason, met in sorted(self._finder.skipped.items()):
            distinct = dict.fromkeys(map(os.path.abspath, met))
            paths = [path for path in distinct if os.path.realpath(path) not in self._read]
            if names := [printable(os.path.basename(path)) for path in paths[:_NAMED_SKIPS]]:
                kinds.append(
                    f"{len(paths)} {reason} ({', '.join(names + ['...'] * (len(paths) > len(names)))})"
                )
        return f"skipped {', '.join(kinds)}" if kinds else ""
