"""From a text file's bytes to its text."""

import codecs
import io

from farspan import _checks

HEAD_BYTES = 8000  # As in Git, a null among so many first bytes makes a file binary.

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Python has these too. No file is saved in them, and the first two take quadratic time.
_NOT_FOR_FILES = ("punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined")


class Unreadable(OSError):
    """Why a file is refused. The message continues a sentence that begins with the file's name."""


class NotText(Unreadable):
    """Another encoding may read the file."""


def check_encoding(name: str, value: object) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), _checks.text(name, value))
        is_known = codecs.lookup(str(value)).name not in _NOT_FOR_FILES
    except (LookupError, ValueError):
        is_known = False
    if not is_known:
        _checks.refuse(name, "the name of a text encoding, such as 'cp1252'", value)
    return str(value)


def decode(content: bytes, encoding: str | None) -> str:
    """The text with LF for its line ends, and without the final ones that editors and `echo` add."""
    codec = _codec(content, encoding)
    kind = f"{codec.removesuffix('-sig').upper()} text"
    try:
        text = io.TextIOWrapper(io.BytesIO(content), codec).read()
        text.encode()  # A few codecs let half a surrogate pair through.
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(codec, "replace").count("\n") + 1
        raise NotText(f"is not {kind}: {error.reason} in line {line}") from None
    except UnicodeError as error:
        raise NotText(f"is not {kind}: {error}") from None
    if "\0" in text:
        raise NotText(f"is not {kind}: it has null bytes")
    return text.rstrip("\n")


def is_binary(content: bytes, encoding: str | None) -> bool:
    return "\0" in content[:HEAD_BYTES].decode(_codec(content, encoding), "ignore")


def printable(name: str) -> str:
    """A file's name as text that cannot command a terminal. Other bytes and characters become escapes."""
    text = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return "".join(ascii(one)[1:-1] if one < " " or "\x7f" <= one < "\xa0" else one for one in text)


def _codec(content: bytes, encoding: str | None) -> str:
    """As on the web, a byte order mark outranks an encoding that is named."""
    return next((codec for mark, codec in _MARKS.items() if content.startswith(mark)), encoding or "utf-8")
