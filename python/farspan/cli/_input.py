"""The user's text, from arguments, files and standard input."""

import argparse
import io
import os
import re
import select
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from farspan._sizes import format_size
from farspan._sources import looks_like_model

MAX_INPUT_BYTES = 64 * 2**20  # of all files and standard input together

# The options of `add_argument`. The parser gives --file all the names that a shell's pattern expands to.
FILE_FLAG: dict[str, Any] = {
    "action": "append",
    "metavar": "PATH",
    "help": "UTF-8 text to put before the prompt; takes several, and - is standard input",
}
NO_STDIN_FLAG: dict[str, Any] = {
    "action": "store_true",
    "help": "leave a pipe or a redirected file unread, as in a shell's loop",
}

_STDIN = "-"
_SILENCE_SECONDS = 1
_BLOCK_BYTES = 2**20
_FILE_NAME = re.compile(r"\S+\.[a-z]{1,5}")


def read_prompt(arguments: argparse.Namespace) -> str | None:
    """The files, then a pipe, then the prompt, with blank lines between. None if there is none of them.

    It reads `file`, `prompt` and `no_stdin`, of which any may be absent.
    """
    paths: list[str] = getattr(arguments, "file", None) or []
    prompt: str | None = getattr(arguments, "prompt", None)
    reader = _Reader()
    documents = reader.read_files(paths)
    if prompt == _STDIN:
        prompt = reader.read(_STDIN)
    elif _has_unread_pipe(arguments, paths) and (piped := reader.read(_STDIN)):
        if prompt is None:
            prompt = piped
        else:
            documents.append((_STDIN, piped))
    if prompt is None and not documents:
        return None
    return "\n\n".join(filter(None, [_join(documents), prompt]))


def read_documents(paths: Sequence[str]) -> str:
    """One file as it is, or several, each under its name."""
    return _join(_Reader().read_files(paths))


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
    return word == _STDIN or os.path.lexists(word) or _FILE_NAME.fullmatch(word) is not None


def read_lines(path: str) -> Iterator[str]:
    """The lines of a UTF-8 file, or of standard input for "-", as they come. They end in LF."""
    with _open(path) as file, _naming_bad_text(path):
        lines = io.TextIOWrapper(file, encoding="utf-8-sig")
        while line := lines.readline(MAX_INPUT_BYTES + 1):
            _check_size(path, len(line))
            yield _without_nulls(path, line)


def is_typed() -> bool:
    return os.isatty(0)


def is_stdin(path: str) -> bool:
    """Whether a path is standard input under any of its names, such as /dev/stdin."""
    return path == _STDIN or (sys.stdin is not None and os.path.samestat(os.stat(path), os.fstat(0)))


class _Reader:
    """Reads whole texts, and holds their sum to the limit."""

    def __init__(self) -> None:
        self._bytes = 0

    def read_files(self, paths: Sequence[str]) -> list[tuple[str, str]]:
        documents = [(path, self.read(path)) for path in paths]
        if documents and not any(text for _, text in documents):
            raise ValueError(f"the prompt is empty: there is no text in {', '.join(map(_name, paths))}")
        return documents

    def read(self, path: str) -> str:
        """The text without a byte order mark, and without the final line ends that editors and `echo` add."""
        content = io.BytesIO()
        with _open(path) as file:
            for block in _blocks(file, path):
                self._bytes += len(block)
                _check_size(path, self._bytes)
                content.write(block)
        content.seek(0)
        with _naming_bad_text(path):
            return _without_nulls(path, io.TextIOWrapper(content, encoding="utf-8-sig").read()).rstrip("\n")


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


def _blocks(file: io.FileIO, path: str) -> Iterator[bytes]:
    """Says once what it waits for, since a pipe that nobody closes looks like a hang."""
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


def _join(documents: Sequence[tuple[str, str]]) -> str:
    if len(documents) == 1:
        return documents[0][1]
    return "\n\n".join(f"==> {_name(path)} <==\n{text}" for path, text in documents)


def _check_size(path: str, size: int) -> None:
    if size > MAX_INPUT_BYTES:
        raise ValueError(f"with {_name(path)} the text is over the limit of {format_size(MAX_INPUT_BYTES)}")


@contextmanager
def _naming_bad_text(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        raise OSError(f"{_name(path)} is not UTF-8 text: {error.reason}; save it as UTF-8") from None


def _without_nulls(path: str, text: str) -> str:
    if "\0" in text:
        raise OSError(f"{_name(path)} is not UTF-8 text: it has null bytes; save it as UTF-8")
    return text


def _name(path: str) -> str:
    return "standard input" if path == _STDIN else os.fsencode(path).decode(errors="replace")
