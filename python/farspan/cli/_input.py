"""The user's text, from arguments, files and standard input."""

import argparse
import io
import os
import re
import select
import stat
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from farspan import _checks
from farspan._documents.document import Document, as_plain_text
from farspan._documents.extractor import MAX_TEXT_BYTES, Extractor
from farspan._documents.files import Reader
from farspan._documents.folders import is_pattern
from farspan._documents.text import check_encoding, printable
from farspan._sizes import format_size
from farspan._sources import looks_like_model

# The options of `add_argument`. The parser gives --file all the names that a shell's pattern expands to.
FILE_FLAG: dict[str, Any] = {
    "action": "append",
    "metavar": "PATH",
    "help": "files, folders or patterns to put before the prompt: text, PDF, Word, EPUB or HTML",
}
ENCODING_FLAG: dict[str, Any] = {
    "metavar": "NAME",
    "help": "of text that has no byte order mark, such as cp1252; default UTF-8",
}
NO_STDIN_FLAG: dict[str, Any] = {
    "action": "store_true",
    "help": "leave a pipe or a redirected file unread, as in a shell's loop",
}

_STDIN = "-"
_SILENCE_SECONDS = 1
_BLOCK_BYTES = 2**20
_FILE_NAME = re.compile(r"\S+\.[a-z]{1,5}")


def add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-f", "--file", **FILE_FLAG)
    parser.add_argument("--encoding", **ENCODING_FLAG)


def read_files(
    arguments: argparse.Namespace, paths: Sequence[str] | None = None, *, earlier: Sequence[Document] = ()
) -> list[Document]:
    """The documents of `paths`, or else of --file. None takes the name of an `earlier` one in the prompt."""
    return _finish(_reader(arguments, _paths(arguments) if paths is None else paths), earlier)


def read_question(
    arguments: argparse.Namespace, earlier: Sequence[Document]
) -> tuple[list[Document], str | None]:
    """The documents of --file and of a pipe, and the prompt that follows them.

    A lone file without a prompt is itself the prompt, and lone piped text begins it. Neither then has a
    heading, unless --sources needs a document to point to.
    """
    documents, prompt = _read_input(arguments, earlier)
    is_bare = len(documents) == 1 and (prompt is None or _is_piped(documents[0].path or ""))
    if is_bare and not getattr(arguments, "sources", None):
        return [], as_plain_text(documents, prompt or "")
    return documents, prompt


def read_prompt(arguments: argparse.Namespace) -> str | None:
    """All input as one text, in which a lone document has no heading. None if there is no input."""
    documents, prompt = _read_input(arguments, ())
    return as_plain_text(documents, prompt or "") if documents else prompt


def refuse_text_beside_tokens(arguments: argparse.Namespace) -> None:
    if getattr(arguments, "prompt", None) is not None or getattr(arguments, "file", None):
        raise ValueError("--tokens takes the place of the prompt and --file; give only one")
    if read_prompt(arguments) is not None:
        raise ValueError(
            "--tokens takes the place of the text on standard input; --no-stdin leaves it unread"
        )


def names_a_file(word: str) -> bool:
    """Whether a word that follows `--file PATH` is one more file, rather than the model or the prompt."""
    if looks_like_model(word):
        return False
    # A misspelt name, or a pattern that matched nothing, must not become the question.
    if word == _STDIN or os.path.lexists(word) or _FILE_NAME.fullmatch(word):
        return True
    folder, slash, _ = word.partition("*")[0].rpartition("/")
    return is_pattern(word) and "*" in word and bool(slash) and os.path.isdir(os.path.expanduser(folder))


def read_lines() -> Iterator[str]:
    """The lines of standard input, as they come. They end in LF."""
    with _open(_STDIN) as file:
        lines = io.TextIOWrapper(file, encoding="utf-8-sig")
        try:
            while line := lines.readline(MAX_TEXT_BYTES + 1):
                if len(line) > MAX_TEXT_BYTES:
                    limit = format_size(MAX_TEXT_BYTES)
                    raise ValueError(f"a line of standard input is over the limit of {limit}")
                if "\0" in line:
                    raise OSError("standard input is not UTF-8 text: it has null bytes")
                yield line
        except UnicodeDecodeError as error:
            raise OSError(f"standard input is not UTF-8 text: {error.reason}") from None


def is_typed() -> bool:
    return os.isatty(0)


def is_stdin(path: str) -> bool:
    """Whether a path is standard input under any of its names, such as /dev/stdin."""
    if path == _STDIN:
        return True
    return sys.stdin is not None and os.path.exists(path) and os.path.samestat(os.stat(path), os.fstat(0))


def _read_input(
    arguments: argparse.Namespace, earlier: Sequence[Document]
) -> tuple[list[Document], str | None]:
    """It reads `file`, `encoding`, `prompt` and `no_stdin`, of which any may be absent."""
    paths = _paths(arguments)
    prompt: str | None = getattr(arguments, "prompt", None)
    reader = _reader(arguments, paths)
    documents = _finish(reader, earlier)
    if prompt == _STDIN:
        return documents, reader.read_text(_name(_STDIN), _blocks(_STDIN))
    if _has_unread_pipe(arguments, paths) and (piped := reader.read_text(_name(_STDIN), _blocks(_STDIN))):
        if prompt is None:
            return documents, piped
        documents.append(Document(_name(_STDIN), piped, path=_STDIN))
    return documents, prompt


def _paths(arguments: argparse.Namespace) -> list[str]:
    return getattr(arguments, "file", None) or []


def _reader(arguments: argparse.Namespace, paths: Sequence[str]) -> Reader:
    encoding = _checks.optional(check_encoding, "--encoding", getattr(arguments, "encoding", None))
    with Extractor() as extractor:
        reader = Reader(extractor, encoding, "--encoding, such as --encoding cp1252")
        for path in paths:
            if _is_piped(path):
                reader.add_piped(path, _name(path), _blocks(path))
            else:
                reader.add(path)
    return reader


def _finish(reader: Reader, earlier: Sequence[Document]) -> list[Document]:
    """The notes say what the model will not see, so --quiet does not hide them."""
    documents = reader.finish(earlier)
    for note in reader.notes:
        print(f"farspan: {note}", file=sys.stderr)
    return documents


def _is_piped(path: str) -> bool:
    """Whether a path is a stream, such as the shell's <(command), whose name says nothing."""
    if path in (_STDIN, "/dev/stdin"):
        return True
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _has_unread_pipe(arguments: argparse.Namespace, paths: Sequence[str]) -> bool:
    """A redirected file and a socket count as pipes. A terminal and /dev/null do not."""
    if getattr(arguments, "no_stdin", False) or sys.stdin is None:
        return False
    return not stat.S_ISCHR(os.fstat(0).st_mode) and not any(map(is_stdin, paths))


def _open(path: str) -> io.FileIO:
    if path != _STDIN:
        return io.FileIO(path)
    if sys.stdin is None:  # descriptor 0 may since have gone to another file
        raise OSError("standard input is closed")
    return io.FileIO(0, closefd=False)


def _blocks(path: str) -> Iterator[bytes]:
    """Says once what it waits for, since a pipe that nobody closes looks like a hang."""
    with _open(path) as file:
        poll = select.poll()
        poll.register(file, select.POLLIN)
        timeout: float | None = _SILENCE_SECONDS * 1000
        while True:
            if not poll.poll(timeout):
                remedy = "; --no-stdin leaves it unread" if path == _STDIN and not is_typed() else ""
                print(f"farspan: waiting for the end of {_name(path)}{remedy}", file=sys.stderr, flush=True)
                timeout = None
            elif block := file.read(_BLOCK_BYTES):
                yield block
            else:
                return


def _name(path: str) -> str:
    return "standard input" if path == _STDIN else printable(path)
