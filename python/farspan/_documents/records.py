"""The records of the documents that a kv_dir keeps. docs/tiers.md describes the format."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farspan import _checks
from farspan._documents.document import Document
from farspan._documents.opening import Settings, config_digest
from farspan._user_cache import user_cache

MAX_NAME_LENGTH = 255  # characters

_VERSION = 1
_FILE = re.compile(r"([0-9a-f]{32})\.jsonl")
_NAMES_SHOWN = 10


class BadRecord(OSError):
    """A record is damaged, or of another version."""


@dataclass(frozen=True)
class Record:
    """All about a stored document but its text."""

    name: str
    cache_salt: str
    model: str
    model_path: str
    config: str  # the digest of the model's config
    settings: Settings
    system: str | None
    is_chat: bool  # If not, the model has no chat template, and the prompt is the plain text.
    digest: str  # of the documents
    files: list[str]
    text_bytes: int
    tokens: int
    first_words: str
    created: int  # seconds since 1970

    @property
    def id(self) -> str:
        return id_of(self.name, self.cache_salt)

    @property
    def options(self) -> Settings:
        """The keywords of LLM that it was read with."""
        return {name: value for name, value in self.settings.items() if value is not None}

    def is_for(self, model: str, path: Path) -> bool:
        """A model that has been moved is known by its config."""
        if model == self.model or path.resolve() == Path(self.model_path).resolve():
            return True
        return not os.path.exists(self.model_path) and config_digest(path) == self.config


def default_kv_dir() -> Path:
    return user_cache() / "kv"


def check_name(argument: str, name: object) -> str:
    """Systems differ in how they compose accents, so a name is normalised."""
    text = unicodedata.normalize("NFC", _checks.text(argument, name))
    if (
        not text.strip()
        or len(text) > MAX_NAME_LENGTH
        or any(unicodedata.category(one) == "Cc" for one in text)
    ):
        _checks.refuse(argument, f"1 to {MAX_NAME_LENGTH} characters, without control characters", name)
    return text


def id_of(name: str, cache_salt: str) -> str:
    """Files are named by this, so that a name is never a path."""
    named = json.dumps([unicodedata.normalize("NFC", name), cache_salt])
    return hashlib.sha256(named.encode()).hexdigest()[:32]


def digest_of(documents: Sequence[Document]) -> str:
    """It covers what a prompt shows of them."""
    shown = [[document.name, document.text, document.pages] for document in documents]
    return hashlib.sha256(json.dumps(shown).encode()).hexdigest()


class Records:
    """A file has three lines of JSON: the Record, the documents, and the token ids of their texts."""

    def __init__(self, kv_dir: Path) -> None:
        self.kv_dir = kv_dir
        self._folder = kv_dir / "farspan-kv" / "documents"

    def ids(self) -> list[str]:
        try:
            return sorted(found[1] for name in os.listdir(self._folder) if (found := _FILE.fullmatch(name)))
        except FileNotFoundError:
            return []

    def all(self) -> list[Record]:
        """Those that can be read, the latest first."""
        records = []
        for document_id in self.ids():
            with contextlib.suppress(BadRecord):
                records.append(self.find(document_id))
        return sorted(filter(None, records), key=lambda record: (-record.created, record.name))

    def find(self, document_id: str) -> Record | None:
        try:
            with self._line(document_id, 0) as fields:
                if (version := fields.pop("version")) != _VERSION:
                    path = self._path(document_id)
                    raise BadRecord(f"{path} is of version {version!r}, and this release reads {_VERSION}")
                return Record(**fields)
        except FileNotFoundError:
            return None

    def require(self, name: str, cache_salts: Sequence[str] = ("",)) -> Record:
        """The record under the first of these salts that has one."""
        for cache_salt in cache_salts:
            if record := self.find(id_of(name, cache_salt)):
                return record
        records = self.all()
        if any(record.id == id_of(name, record.cache_salt) for record in records):
            owner = "for an API key" if "" in cache_salts else "for none of these API keys"
            raise ValueError(f"{name!r} is stored {owner}; `farspan read --api-key` says whose a document is")
        raise self.unknown(name, [record.name for record in records if record.cache_salt in cache_salts])

    def unknown(self, name: str, names: Sequence[str]) -> ValueError:
        shown = ", ".join(map(repr, names[:_NAMES_SHOWN])) + (", ..." if len(names) > _NAMES_SHOWN else "")
        has = f"it has {shown}" if names else "`farspan read` stores one"
        return ValueError(f"{self.kv_dir} has no document named {name[:MAX_NAME_LENGTH]!r}; {has}")

    def documents(self, record: Record) -> list[Document]:
        with self._line(record.id, 1) as stored:
            documents = [Document(**fields | {"pages": tuple(fields["pages"])}) for fields in stored]
            if digest_of(documents) != record.digest:
                raise ValueError("a checksum is wrong")
            return documents

    def token_ids(self, document_id: str) -> list[list[int]]:
        with self._line(document_id, 2) as stored:
            return [_checks.token_ids("the ids", ids) for ids in stored]

    def add(self, record: Record, documents: Sequence[Document], token_ids: list[list[int]]) -> bool:
        """Returns False, and changes nothing, if the name is in use."""
        fields = [field.name for field in dataclasses.fields(Document)]
        stored = [{name: getattr(document, name) for name in fields} for document in documents]
        lines = [{"version": _VERSION, **dataclasses.asdict(record)}, stored, token_ids]
        path = self._path(record.id)
        part = path.with_suffix(".part")
        for folder in (self.kv_dir, self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, exist_ok=True)
        with self._locked() as descriptor:
            if path.exists():
                return False
            try:
                with open(part, "w", encoding="ascii", opener=_open_private) as file:
                    file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
                    file.flush()
                    os.fsync(file.fileno())
                part.replace(path)
            finally:
                part.unlink(missing_ok=True)
            os.fsync(descriptor)
        return True

    def discard(self, record: Record) -> None:
        self._path(record.id).unlink(missing_ok=True)

    def _path(self, document_id: str) -> Path:
        return self._folder / f"{document_id}.jsonl"

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """Locks out other writers, and gives a descriptor of the folder."""
        descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _line(self, document_id: str, index: int) -> Iterator[Any]:
        """Gives a line's JSON. A value of the wrong shape counts as damage, also within the block."""
        path = self._path(document_id)
        with open(path, "rb") as file:
            line = [file.readline() for _ in range(index + 1)][-1]
        try:
            yield json.loads(line)
        except (ValueError, TypeError, KeyError, AttributeError):
            raise BadRecord(
                f"{path} is damaged; remove the document with `farspan cache remove`, and read it again"
            ) from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
