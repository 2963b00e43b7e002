"""Computes documents now, and keeps them under a name. `run`, `chat` and `serve` then take them with --doc.

It can be interrupted, and the same command goes on from there. --kv-dir defaults to a folder in the user's
cache.
"""

import argparse
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from farspan import _checks, _core
from farspan._documents.document import Document
from farspan._documents.prefix import harmless
from farspan._documents.records import check_name, default_kv_dir
from farspan._documents.stored import same_document, store
from farspan._documents.text import printable
from farspan._sizes import format_size
from farspan.cli._context import open_model_for
from farspan.cli._input import add_file_arguments, is_stdin, read_files
from farspan.cli._model import add_model_arguments
from farspan.cli._output import print_json
from farspan.cli._stored import adopt_flags, records_for
from farspan.serve.keys import salt_of_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("paths", metavar="FILE", nargs="*", help="files, folders or patterns, as for -f")
    add_file_arguments(parser)
    parser.add_argument(
        "--name", metavar="NAME", help="what --doc will call them; default: the first one's stem"
    )
    parser.add_argument("--system", metavar="TEXT", help="the system message of all questions about them")
    parser.add_argument("--api-key", metavar="KEY", help="store them for this key of `farspan serve` alone")


def run(arguments: argparse.Namespace) -> int:
    if not (paths := [*arguments.paths, *(arguments.file or [])]):
        raise ValueError("there is nothing to read; give a FILE after MODEL")
    if arguments.name is None and is_stdin(paths[0]):
        raise ValueError("standard input has no name of its own; give --name")
    name = _checks.optional(check_name, "--name", arguments.name)
    _checks.optional(_checks.text, "--system", arguments.system)
    salt = _salt_for(arguments.api_key)
    records = records_for(arguments)
    documents = read_files(arguments, paths)
    name = name or check_name("--name", _default_name(paths[0], documents))
    if earlier := same_document(records, name, salt, documents):
        adopt_flags(arguments, earlier)

    with open_model_for(arguments, documents) as llm:
        try:
            record, computed = store(
                llm, documents, name, arguments.system, salt, use_tqdm=not arguments.quiet
            )
        except KeyboardInterrupt:
            print("\nfarspan: interrupted; the same command goes on from here", end="", file=sys.stderr)
            raise
    size = sum(part["bytes"] for part in _core.list_documents(records.kv_dir) if part["id"] == record.id)
    if arguments.json:
        counts = {"tokens": record.tokens, "computed_tokens": computed, "bytes": size}
        print_json({"name": name, "files": record.files, **counts, "kv_dir": str(records.kv_dir)})
    else:
        print(harmless(f"Stored {name}: {record.tokens:,} tokens, {format_size(size)} in {records.kv_dir}"))
        print(harmless(_how_to_ask(arguments, name, records.kv_dir)))
    return 0


def _salt_for(api_key: str | None) -> str:
    if api_key is None:
        return ""
    if not (key := _checks.text("--api-key", api_key).strip()):
        raise ValueError("--api-key is empty; leave it out to store for no key")
    return salt_of_key(key)


def _default_name(path: str, documents: Sequence[Document]) -> str:
    whole = Path(os.path.abspath(os.path.expanduser(path)))
    return printable(whole.name if whole.is_dir() else Path(documents[0].name).stem)


def _how_to_ask(arguments: argparse.Namespace, name: str, kv_dir: Path) -> str:
    folder = [] if kv_dir == default_kv_dir() else ["--kv-dir", str(kv_dir)]
    doc = [f"--doc={name}"] if name.startswith("-") else ["--doc", name]
    words = shlex.join([arguments.model, *doc, *folder])
    if arguments.api_key is not None:
        return f"Serve it with: farspan serve {words} --api-key KEY"
    return f"Ask about it with: farspan chat {words}"
