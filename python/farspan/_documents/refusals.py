"""Why a file is refused, in words that say what to do."""

from typing import NoReturn

from farspan._documents.formats import remedy_for, suffix_of
from farspan._documents.text import NotText, Unreadable, is_binary, printable

_TEXT_SUFFIXES = ("", ".txt", ".md", ".csv", ".tsv", ".log")  # With nulls, these are mostly UTF-16.


def is_unsupported(name: str, content: bytes, encoding: str | None) -> bool:
    """RTF is ASCII, but its markup hides its words."""
    return suffix_of(name) == ".rtf" or is_binary(content, encoding)


def refuse_unsupported(name: str, encoding: str | None) -> NoReturn:
    if remedy := remedy_for(name):
        raise Unreadable(f"is in a format that is not supported; save it as {remedy}")
    problem = f"is not {(encoding or 'UTF-8').upper()} text, PDF, Word, EPUB or HTML: it has null bytes"
    raise (NotText if suffix_of(name) in _TEXT_SUFFIXES else Unreadable)(problem)


def refusal(name: str, error: Unreadable, option: str) -> OSError:
    """`option` is how the user names an encoding."""
    advice = f"; name its encoding with {option}" if isinstance(error, NotText) else ""
    return OSError(f"{printable(name)} {error}{advice}")
