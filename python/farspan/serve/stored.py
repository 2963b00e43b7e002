"""The documents that `farspan read` has stored, as the files of OpenAI's API."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from farspan import LLM, Document
from farspan._documents.records import BadRecord, Record, Records, id_of
from farspan._documents.stored import find_conflict
from farspan.serve.errors import ApiError
from farspan.serve.keys import engine_salt

_READ_OTHERWISE = (
    "{name} was stored with another {setting} than this server's, so it must be computed again. "
    "A server that is started with --doc and its name finds it ready."
)


@dataclass(frozen=True)
class _OwnedDocument(Document):
    key_id: str = ""


class StoredFiles:
    """A key sees what was stored for it. The one tenant of a server also sees what was stored for no key."""

    def __init__(self, llm: LLM) -> None:
        self.sole_key_id = ""  # It is set if the server has exactly one key.
        self._opening = llm.opening
        self._records = None if llm.opening.kv_dir is None else Records(llm.opening.kv_dir)

    def cards(self, key_id: str) -> list[dict[str, Any]]:
        salts = [engine_salt(owner, "") for owner in self._owners(key_id)]
        records = [] if self._records is None else self._records.all()
        seen: dict[str, Record] = {}
        for salt in salts:
            for record in records:
                if record.cache_salt == salt and self._is_served(record):
                    seen.setdefault(record.name, record)
        return list(map(self._card, seen.values()))

    def card(self, name: str, key_id: str) -> dict[str, Any]:
        return self._card(self._find(name, key_id)[0])

    def documents(self, name: str, key_id: str) -> list[Document]:
        record, owner = self._find(name, key_id)
        assert self._records is not None
        try:
            documents = self._records.documents(record)
            # A client is told a file's name, and not its path on this machine.
            return [_OwnedDocument(**vars(replace(one, path=None)), key_id=owner) for one in documents]
        except FileNotFoundError:
            raise _not_found(name) from None
        except BadRecord:
            raise ApiError(
                500, f"the stored file {record.name!r} is damaged, and must be read again"
            ) from None

    def _card(self, record: Record) -> dict[str, Any]:
        conflict = find_conflict(record, self._opening.settings)
        return {
            "id": record.name,
            "object": "file",
            "filename": record.files[0] if len(record.files) == 1 else record.name,
            "bytes": record.text_bytes,
            "created_at": record.created,
            "purpose": "user_data",
            "status": "processed",
            "status_details": conflict and _READ_OTHERWISE.format(name=record.name, setting=conflict),
            "tokens": record.tokens,
            "first_words": record.first_words,
            "system": record.system,
        }

    def _owners(self, key_id: str) -> list[str]:
        return [key_id] if key_id or not self.sole_key_id else [self.sole_key_id, ""]

    def _is_served(self, record: Record) -> bool:
        return record.is_for(self._opening.model, self._opening.path)

    def _find(self, name: str, key_id: str) -> tuple[Record, str]:
        """Only the key's own records are opened, so the answer says nothing about another's."""
        for owner in self._owners(key_id):
            try:
                record = self._records and self._records.find(id_of(name, engine_salt(owner, "")))
            except BadRecord:
                continue
            if record and self._is_served(record):
                return record, owner
        raise _not_found(name)


def key_id_for(documents: Sequence[Document], key_id: str) -> str:
    """A server's only key has no salt, except in prompts that begin with what was stored for it."""
    first = documents[0] if documents else None
    return first.key_id if isinstance(first, _OwnedDocument) else key_id


def _not_found(name: str) -> ApiError:
    message = f"there is no file {name[:200]!r}; GET /v1/files lists those that `farspan read` has stored"
    return ApiError(404, message, param="file_id", code="file_not_found")
