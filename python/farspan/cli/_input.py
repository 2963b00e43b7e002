"""The user's text, from a file or standard input."""

import os
import sys
from collections.abc import Iterator


def read_lines(path: str) -> Iterator[str]:
    """Of a UTF-8 file, or of standard input for "-". They end in LF, and a byte order mark is dropped."""
    if path == "-" and sys.stdin is None:  # descriptor 0 may since have gone to another file
        raise OSError("standard input is closed")
    with open(0 if path == "-" else path, encoding="utf-8-sig", closefd=path != "-") as file:
        try:
            for line in file:
                if "\0" in line:
                    raise OSError(f"{_name(path)} is not UTF-8 text: it has null bytes; save it as UTF-8")
                yield line
        except UnicodeDecodeError as error:
            raise OSError(f"{_name(path)} is not UTF-8 text: {error.reason}; save it as UTF-8") from None


def read_document(path: str) -> str:
    """Without the line ends that editors and `echo` add at the end."""
    text = "".join(read_lines(path)).rstrip("\n")
    if not text:
        raise ValueError(f"the prompt is empty: there is no text in {_name(path)}")
    return text


def is_typed() -> bool:
    return os.isatty(0)


def _name(path: str) -> str:
    return "standard input" if path == "-" else path
