"""A conversation with its documents, and the file that `/save` writes."""

import contextlib
import dataclasses
import json
import os
import stat
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from farspan._documents.document import Document
from farspan._sizes import format_size
from farspan._text.chat.messages import Message
from farspan.cli._prompt import user_turn

MAX_FILE_BYTES = 256 * 2**20

_FORMAT = "farspan chat"
_VERSION = 1
_LAST_TIME = 2**36  # Python can write any earlier one as a date.

T = TypeVar("T")


@dataclass(frozen=True)
class Exchange:
    documents: tuple[Document, ...]
    question: str
    answer: str


@dataclass(frozen=True)
class Transcript:
    system: str | None = None
    exchanges: tuple[Exchange, ...] = ()
    documents: tuple[Document, ...] = ()  # These go before the next question.

    @property
    def all_documents(self) -> list[Document]:
        return [*(one for exchange in self.exchanges for one in exchange.documents), *self.documents]

    def asking(self, question: str) -> list[Message]:
        """The turns, without the system message."""
        turns: list[Message] = []
        for exchange in self.exchanges:
            turns.append(user_turn(exchange.documents, exchange.question))
            turns.append({"role": "assistant", "content": exchange.answer})
        return [*turns, user_turn(self.documents, question)]

    def adding(self, documents: Sequence[Document]) -> "Transcript":
        return dataclasses.replace(self, documents=(*self.documents, *documents))

    def answered(self, question: str, answer: str) -> "Transcript":
        return Transcript(self.system, (*self.exchanges, Exchange(self.documents, question, answer)))


def save(transcript: Transcript, path: str) -> None:
    """The file appears whole or not at all, and only its owner may read it."""
    target = os.path.realpath(path)
    if os.path.exists(target) and not (os.path.isfile(target) and os.path.getsize(target) == 0):
        try:
            _read(path)
        except _NotAChat:
            raise OSError(f"{path} is there already and is not a saved chat; choose another name") from None
    fields = {"format": _FORMAT, "version": _VERSION, **dataclasses.asdict(transcript)}
    # A file's name may hold surrogates, and their escapes are JSON's too.
    content = json.dumps(fields, ensure_ascii=False, indent=1).encode(errors="backslashreplace")
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"the chat is over the limit of {format_size(MAX_FILE_BYTES)} for a saved one")
    try:
        _replace(target, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None


def load(path: str) -> Transcript:
    fields = _read(path)
    if fields.get("version") != _VERSION:
        raise OSError(
            f"{path} is a saved chat of version {fields.get('version')!r:.20}; this reads {_VERSION}"
        )
    try:
        exchanges = (
            Exchange(_documents(one), _field(one, "question", str), _field(one, "answer", str))
            for one in _field(fields, "exchanges", list)
        )
        return Transcript(_optional(fields, "system", str), tuple(exchanges), _documents(fields))
    except ValueError as error:
        raise OSError(f"{path} is a damaged saved chat: {error}") from None


class _NotAChat(OSError):
    pass


def _read(path: str) -> dict[str, Any]:
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise _NotAChat(f"{path} is not a saved chat, nor a regular file")
    if status.st_size > MAX_FILE_BYTES:
        raise _NotAChat(f"{path} is over the limit of {format_size(MAX_FILE_BYTES)} for a saved chat")
    with open(path, "rb") as file:
        try:
            fields = json.load(file)
        except (ValueError, RecursionError):
            raise _NotAChat(f"{path} is not a saved chat, nor whole JSON") from None
    if not isinstance(fields, dict) or fields.get("format") != _FORMAT:
        raise _NotAChat(f"{path} is not a saved chat; /file reads a document")
    return fields


def _replace(target: str, content: bytes) -> None:
    descriptor, temporary = tempfile.mkstemp(dir=os.path.dirname(target), prefix=".farspan-chat-")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary)


def _field(fields: object, name: str, kind: type[T]) -> T:
    value = fields.get(name) if isinstance(fields, dict) else None
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}")
    return value


def _optional(fields: dict[str, Any], name: str, kind: type[T]) -> T | None:
    return None if fields.get(name) is None else _field(fields, name, kind)


def _documents(fields: object) -> tuple[Document, ...]:
    return tuple(map(_document, _field(fields, "documents", list)))


def _document(fields: Any) -> Document:
    text, pages = _field(fields, "text", str), _field(fields, "pages", list)
    if not all(type(start) is int and 0 <= start <= len(text) for start in pages) or pages != sorted(pages):
        raise ValueError("pages must be rising offsets in the text")
    name, has_lines = _field(fields, "name", str), _field(fields, "has_lines", bool)
    if not 0 <= ((stored_at := _optional(fields, "stored_at", int)) or 0) < _LAST_TIME:
        raise ValueError("stored_at must be a time in seconds since 1970")
    return Document(name, text, tuple(pages), has_lines, _optional(fields, "path", str), stored_at)
