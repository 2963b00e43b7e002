"""Documents that are computed once, and kept in a kv_dir under a name."""

import dataclasses
import json
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Protocol

from farspan import _checks, _core
from farspan._documents.document import Document
from farspan._documents.opening import Opening, config_digest
from farspan._documents.prefix import first_words, messages_for, shared_prefix, text_tokens
from farspan._documents.records import Record, Records, check_name, default_kv_dir, digest_of, id_of
from farspan._generation import log_warnings
from farspan._prompts import TokensPrompt
from farspan._runner import Runner
from farspan._sampling import SamplingParams
from farspan._sources.ollama import Modelfile

_PAGE_TOKENS = 128  # of a kv_dir
_SHOWN_LENGTH = 80  # of a value in a message


class Reader(Protocol):
    """The parts of an `LLM` that storing needs."""

    runner: Runner
    opening: Opening
    modelfile: Modelfile


@dataclass(frozen=True)
class StoredDocument:
    """One or more files that a kv_dir keeps. `LLM(stored.model, **stored.options)` finds them computed."""

    name: str
    model: str
    options: dict[str, Any] = field(repr=False)
    documents: list[Document]
    system: str | None
    tokens: int

    def messages(self, question: str) -> list[dict[str, Any]]:
        """A conversation that starts with the stored prefix."""
        return messages_for([*self.documents, {"type": "text", "text": question}], self.system)


def stored_document(name: str, kv_dir: str | os.PathLike[str] | None = None) -> StoredDocument:
    """Looks a document up without loading its model. `kv_dir` defaults to that of `farspan read`."""
    records = Records(default_kv_dir() if kv_dir is None else _checks.path("kv_dir", kv_dir).absolute())
    record = records.require(_checks.text("name", name))
    return _as_stored(records, record)


def read(llm: Reader, documents: object, name: str, system: str | None, *, use_tqdm: bool) -> StoredDocument:
    given: list[Any] = list(documents) if isinstance(documents, Iterable) else [documents]
    if not given or not all(isinstance(one, Document) for one in given):
        _checks.refuse("documents", "a Document or a list of them, as from read_documents", documents)
    name, system = check_name("name", name), _checks.optional(_checks.text, "system", system)
    record, _ = store(llm, given, name, system, "", use_tqdm=use_tqdm)
    return _as_stored(_records_of(llm), record)


def load(llm: Reader, name: str, *, use_tqdm: bool) -> StoredDocument:
    records = _records_of(llm)
    record = records.require(_checks.text("name", name))
    _require_same_engine(llm, record)
    stored = _as_stored(records, record)
    restore(llm, record, stored.documents, use_tqdm=use_tqdm)
    return stored


def store(
    llm: Reader,
    documents: Sequence[Document],
    name: str,
    system: str | None,
    cache_salt: str,
    *,
    use_tqdm: bool,
) -> tuple[Record, int]:
    """Stores documents, or goes on with the same ones. Returns also how many tokens were computed."""
    records, opening, tokenizer = _records_of(llm), llm.opening, llm.runner.need_tokenizer("a document")
    is_chat = tokenizer.can_chat or llm.modelfile.has_template or system is not None
    now = int(time.time())
    documents = [dataclasses.replace(document, stored_at=now) for document in documents]
    prefix = shared_prefix(tokenizer, documents, system, is_chat=is_chat)
    record = Record(
        name=name,
        cache_salt=cache_salt,
        model=opening.model,
        model_path=str(opening.path),
        config=config_digest(opening.path),
        settings=opening.settings,
        system=system,
        is_chat=is_chat,
        digest=digest_of(documents),
        files=[document.name for document in documents],
        text_bytes=sum(len(document.text.encode(errors="replace")) for document in documents),
        tokens=len(prefix),
        first_words=next(filter(None, (first_words(document.text) for document in documents)), ""),
        created=now,
    )
    # The record comes first, so that nothing is ever kept without a name.
    if not records.add(record, documents, text_tokens(tokenizer, documents)):
        record = same_document(records, name, cache_salt, documents) or record
        _require_same_engine(llm, record)
        require_same(record, {"system": system})
        return record, refresh(llm, record, use_tqdm=use_tqdm)
    try:
        _keep(llm, record, prefix, sync=False)
    except (ValueError, OSError):
        records.discard(record)
        raise
    return record, _compute(llm, record, prefix, use_tqdm=use_tqdm)


def restore(llm: Reader, record: Record, documents: Sequence[Document], *, use_tqdm: bool) -> int:
    """Keeps a document under this engine's key, and computes what is missing. Returns how many tokens."""
    prefix = _prefix_of(llm, record, documents)
    return 0 if _keep(llm, record, prefix, sync=False) else _compute(llm, record, prefix, use_tqdm=use_tqdm)


def refresh(llm: Reader, record: Record, *, use_tqdm: bool) -> int:
    """Unlike `restore`, it reads every entry to check it."""
    documents = _records_of(llm).documents(record)
    prefix = _prefix_of(llm, record, documents)
    _keep(llm, record, prefix, sync=False)
    return _compute(llm, record, prefix, use_tqdm=use_tqdm)


def same_document(
    records: Records, name: str, cache_salt: str, documents: Sequence[Document]
) -> Record | None:
    """The record of an earlier reading of these documents. It refuses a name that others have."""
    record = records.find(id_of(name, cache_salt))
    if record is not None and record.digest != digest_of(documents):
        raise ValueError(
            f"the name {name!r} is in use for another document, or another version of this one; "
            "choose another name, or remove that one with `farspan cache remove`"
        )
    return record


def find_conflict(record: Record, given: Mapping[str, Any]) -> str | None:
    """The first of the settings, or `system`, whose value is not the document's."""
    stored = record.settings | {"system": record.system}
    is_open = {"device": "auto"}.items()
    differs = (
        name for name, value in given.items() if value != stored.get(name) and (name, value) not in is_open
    )
    return next(differs, None)


def require_same(record: Record, given: Mapping[str, Any], spelling: Mapping[str, str] | None = None) -> None:
    if (name := find_conflict(record, given)) is None:
        return
    stored = record.system if name == "system" else record.settings.get(name)
    shown = (spelling or {}).get(name, name)
    how = f"without {shown}" if stored is None else f"with {shown} {_short(stored)}"
    raise ValueError(
        f"{record.name!r} was read {how}, so it cannot be used with {_short(given[name])}; "
        "do as then, or read it again under another name"
    )


def other_model(record: Record, model: str) -> ValueError:
    return ValueError(
        f"{record.name!r} was read with the model {record.model}, not {model}; "
        "use that one, or read it again under another name"
    )


def _as_stored(records: Records, record: Record) -> StoredDocument:
    options, documents = record.options | {"kv_dir": str(records.kv_dir)}, records.documents(record)
    return StoredDocument(record.name, record.model, options, documents, record.system, record.tokens)


def _records_of(llm: Reader) -> Records:
    if llm.opening.kv_dir is None:
        raise ValueError("documents are stored in a kv_dir, and this LLM was opened without one")
    return Records(llm.opening.kv_dir)


def _require_same_engine(llm: Reader, record: Record) -> None:
    if not record.is_for(llm.opening.model, llm.opening.path):
        raise other_model(record, llm.opening.model)
    require_same(record, llm.opening.settings)


def _prefix_of(llm: Reader, record: Record, documents: Sequence[Document]) -> list[int]:
    tokenizer = llm.runner.need_tokenizer("a document")
    return shared_prefix(tokenizer, documents, record.system, is_chat=record.is_chat)


def _keep(llm: Reader, record: Record, prefix: list[int], *, sync: bool) -> bool:
    llm.runner.require_own_process()
    try:
        return _core.keep_document(llm.runner.engine, record.id, prefix, record.cache_salt, sync)
    finally:
        log_warnings(llm.runner.engine)


def _compute(llm: Reader, record: Record, prefix: list[int], *, use_tqdm: bool) -> int:
    """A request reads all that is stored, and so also finds damage."""
    stored = len(prefix) // _PAGE_TOKENS * _PAGE_TOKENS
    if not stored:
        return 0
    # With one more token, a model that needs a snapshot takes it at the end of the last page.
    prompt = TokensPrompt(prompt_token_ids=[*prefix[:stored], 0], cache_salt=record.cache_salt)
    with closing(llm.runner.submit([prompt], SamplingParams(temperature=0, max_tokens=1))) as job:
        job.finish(use_tqdm=use_tqdm)
        [output] = job.outputs()
    if not _keep(llm, record, prefix, sync=True):
        raise OSError(
            f"not all of {record.name!r} could be written to {llm.opening.kv_dir}; "
            "make room on that disk, and try again to go on from there"
        )
    return stored - int(output["cached_tokens"])


def _short(value: object) -> str:
    text = "none" if value is None else json.dumps(value) if isinstance(value, dict) else repr(value)
    return text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "..."
