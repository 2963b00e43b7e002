"""--doc: asks about a document that `farspan read` has stored, with the flags that it was read with."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from farspan import LLM, _checks
from farspan._documents.document import Document
from farspan._documents.opening import given_settings, lasting_name
from farspan._documents.records import Record, Records, default_kv_dir
from farspan._documents.stored import other_model, require_same, restore
from farspan._sources import find_config
from farspan._text.chat.given_template import read_given_template
from farspan.cli import _flags
from farspan.cli._extension import extend, find_extension
from farspan.cli._model import ENGINE_FLAGS, hide_downloads_if_quiet
from farspan.cli._output import print_note


def add_doc_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--doc", metavar="NAME", help="a document that `farspan read` has stored")


def open_stored(arguments: argparse.Namespace, cache_salts: Sequence[str] = ("",)) -> list[Document]:
    """The files of --doc, if it is given. It then sets the flags that the model must be opened with."""
    if arguments.doc is None:
        return []
    records = records_for(arguments)
    record = records.require(_checks.text("--doc", arguments.doc), cache_salts)
    if record.is_chat and getattr(arguments, "raw", False):
        raise ValueError(f"{record.name!r} was read through the chat template, which --raw leaves out")
    adopt_flags(arguments, record)
    documents = records.documents(record)
    arguments.stored = record, documents
    return documents


def restore_stored(llm: LLM, arguments: argparse.Namespace) -> None:
    """Computes what is missing of --doc, and keeps it again."""
    if arguments.doc is None:
        return
    record, documents = arguments.stored
    if tokens := restore(llm, record, documents, use_tqdm=not arguments.quiet):
        print_note(arguments, f"farspan: computed {tokens:,} missing or outdated tokens of {record.name!r}")


def records_for(arguments: argparse.Namespace) -> Records:
    """It gives --kv-dir its default."""
    vars(arguments).setdefault("kv_dir", str(default_kv_dir()))
    return Records(_checks.path("--kv-dir", arguments.kv_dir))


def adopt_flags(arguments: argparse.Namespace, record: Record) -> None:
    """Refuses a model or a flag that is not the document's, and sets those that were left out."""
    if not is_model_of(record, arguments):
        raise other_model(record, arguments.model)
    given = settings_in(arguments, record)
    spelling = {name: _flags.spell(name) for name in given}
    if "context" in arguments:
        spelling["hf_overrides"] = "--context or --hf-overrides"
    require_same(record, given, spelling)
    vars(arguments).pop("context", None)
    vars(arguments).update(record.options)
    arguments.system = record.system


def is_model_of(record: Record, arguments: argparse.Namespace) -> bool:
    """It downloads no weights."""
    if (model := lasting_name(arguments.model)) == record.model:
        return True
    hide_downloads_if_quiet(arguments)
    with find_config(arguments.model, getattr(arguments, "revision", None)) as path:
        return record.is_for(model, path)


def settings_in(arguments: argparse.Namespace, record: Record) -> dict[str, Any]:
    """Those that the flags give, as a record spells them. The record is of the same model."""
    keywords = _flags.given(arguments, ENGINE_FLAGS)
    if (context := keywords.pop("context", None)) is not None:
        with find_config(arguments.model, keywords.get("revision", record.settings["revision"])) as path:
            keywords = _with_context(path, keywords, context, record)
    if keywords.get("tokenizer") == arguments.model:
        del keywords["tokenizer"]
    given = given_settings(keywords)
    for name, spell in (
        ("revision", str),
        ("tokenizer", lasting_name),
        ("chat_template", read_given_template),
    ):
        if name in keywords:
            given[name] = spell(keywords[name])
    if getattr(arguments, "system", None) is not None:
        given["system"] = arguments.system
    return given


def _with_context(path: Path, keywords: dict[str, Any], context: int, record: Record) -> dict[str, Any]:
    """A length that the document's own overrides allow asks for nothing more."""
    if "hf_overrides" not in keywords and find_extension(path, record.settings, context) is None:
        return keywords
    return extend(path, keywords, context)[0]
