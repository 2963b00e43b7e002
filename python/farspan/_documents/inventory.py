"""Lists and removes the documents of a kv_dir, with or without a name. No model is loaded."""

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from farspan import _core
from farspan._documents.prefix import describe_prompt, text_tokens
from farspan._documents.records import BadRecord, Record, Records, id_of
from farspan._text.tokenizer import Tokenizer
from farspan._text.tokens.vocabulary import NoTokenizer

Row = dict[str, Any]  # docs/cli.md lists the keys.

_ID_DIGITS = 12  # that are shown
_ID = re.compile(rf"[0-9a-f]{{{_ID_DIGITS}}}")


def list_documents(kv_dir: Path) -> list[Row]:
    """Those with a name come first, and then the latest. Ranks and other keys of one document share a row."""
    records = Records(kv_dir)
    parts: dict[str, list[Row]] = {document_id: [] for document_id in records.ids()}
    for part in _core.list_documents(kv_dir):
        parts.setdefault(part["id"], []).append(part)
    named = {record.id: record for record in records.all()}
    tokenizer_at = functools.cache(_tokenizer_at)
    rows = []
    for document_id, own in parts.items():
        row = {
            "name": None,
            "id": document_id[:_ID_DIGITS],
            "kept": len(document_id) > _ID_DIGITS,
            "for_api_key": False,
            "model": next((str(part["model_path"]) for part in own if part["model_path"]), None),
            "files": [],
            "first_words": "",
            "tokens": max((part["tokens"] for part in own), default=0),
            "missing_tokens": max((part["tokens"] - part["stored_tokens"] for part in own), default=0),
            "bytes": sum(part["bytes"] for part in own),
            "last_used": max((part["last_used"] for part in own), default=0),
            "keys": sorted({part["key"] for part in own}),
        }
        record = named.get(document_id)
        rows.append(row | (_of_record(record, row) if record else _of_tokens(own, tokenizer_at)))
    return sorted(rows, key=lambda row: (not row["kept"], -row["last_used"]))


def remove_document(kv_dir: Path, name: str) -> dict[str, Any]:
    """Takes a name, or an id as it is listed. `also_in` names the documents that keep one of its files."""
    records, parts = Records(kv_dir), _core.list_documents(kv_dir)
    document_id = _find_id(records, parts, name)
    texts: list[list[int]] = []
    # Without a record that can be read, the kept pages go with what follows them.
    with contextlib.suppress(BadRecord, FileNotFoundError):
        texts += records.token_ids(document_id)
        if record := records.find(document_id):
            documents = records.documents(record)
            # Other models may have been asked about the same files.
            for tokenizer in filter(None, map(_tokenizer_at, {part["model_path"] for part in parts})):
                texts += [ids for ids in text_tokens(tokenizer, documents) if ids not in texts]
    also_in = [
        other.name for other in records.all() if other.id != document_id and _has_any(records, other, texts)
    ]
    return {**_core.remove_document(kv_dir, document_id, texts), "also_in": also_in}


def _has_any(records: Records, record: Record, texts: list[list[int]]) -> bool:
    try:
        return any(ids in texts for ids in records.token_ids(record.id))
    except (BadRecord, FileNotFoundError):
        return False


def _find_id(records: Records, parts: list[Row], name: str) -> str:
    known, ids = records.all(), records.ids()
    if _ID.fullmatch(name) and id_of(name, "") not in ids:
        kept = (one for one in [*ids, *(part["id"] for part in parts)] if one.startswith(name))
        if found := next(kept, None):
            return found
    salts = {"", *(record.cache_salt for record in known)}
    same = sorted({id_of(name, salt) for salt in salts}.intersection(ids))
    if len(same) > 1:
        shown = ", ".join(one[:_ID_DIGITS] for one in same)
        raise ValueError(
            f"{len(same)} documents are named {name!r}, for different API keys; give an id: {shown}"
        )
    if not same and not _ID.fullmatch(name):
        raise records.unknown(name, list(dict.fromkeys(record.name for record in known)))
    # After a removal that could not finish, an id may be that of a branch, which has no row.
    return same[0] if same else name


def _of_record(record: Record, row: Row) -> Row:
    return {
        "name": record.name,
        "for_api_key": bool(record.cache_salt),
        "model": record.model,
        "files": record.files,
        "first_words": record.first_words,
        "tokens": record.tokens,
        "missing_tokens": row["missing_tokens"] if row["keys"] else record.tokens,
        "last_used": row["last_used"] or record.created,
    }


def _of_tokens(parts: list[Row], tokenizer_at: Callable[[Path | None], Tokenizer | None]) -> Row:
    for part in parts:
        if part["first_tokens"] and (tokenizer := tokenizer_at(part["model_path"])):
            files, words = describe_prompt(tokenizer, part["first_tokens"])
            return {"files": files, "first_words": words}
    return {}


def _tokenizer_at(path: Path | None) -> Tokenizer | None:
    """The model may be gone, or have no tokenizer."""
    try:
        return None if path is None else Tokenizer(path)
    except (OSError, ValueError, NoTokenizer):
        return None
