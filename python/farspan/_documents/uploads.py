"""Files that come within a message, as base64."""

import base64
import re
from dataclasses import dataclass, field

from farspan import _checks
from farspan._documents.document import Document
from farspan._documents.text import Unreadable, check_encoding, decode, printable

MAX_NAME_CHARACTERS = 1024

_DATA_URL = re.compile(r"data:([^,;]{0,255})((?:;[^,;]{0,255}){0,8});base64,", re.IGNORECASE)
_CHARSET = re.compile(r';\s*charset="?([^;"]+)', re.IGNORECASE)


@dataclass(frozen=True)
class Upload:
    name: str
    content: bytes = field(repr=False)
    media_type: str = ""
    encoding: str | None = None

    @classmethod
    def of_base64(cls, param: str, data: object, name: str, media_type: str = "") -> "Upload":
        """`data` is bare, or a data URL, whose media type and charset then count."""
        text, encoding = _checks.text(param, data), None
        if url := _DATA_URL.match(text):
            text, media_type = text[url.end() :], url[1]
            if charset := _CHARSET.search(url[2]):
                encoding = check_encoding(f"the charset of {param}", charset[1])
        try:
            content = base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True)
        except ValueError:
            _checks.refuse(param, "the file's bytes in base64, since no URL or path is opened", data)
        return cls(name, content, media_type.strip().lower(), encoding)


def file_name(param: str, value: object) -> str:
    if len(_checks.text(param, value)) > MAX_NAME_CHARACTERS:
        _checks.refuse(param, f"a name of at most {MAX_NAME_CHARACTERS} characters", value)
    return printable(str(value))


def read_file_part(param: str, file: object) -> Document:
    """Reads the `file` of OpenAI's part of that type."""
    if not isinstance(file, dict) or not {key for key in file if file[key]} <= {"filename", "file_data"}:
        _checks.refuse(param, "a dict of 'filename' and 'file_data'", file)
    name = file_name(f"{param}.filename", file.get("filename") or "document")
    upload = Upload.of_base64(f"{param}.file_data", file.get("file_data"), name)
    try:
        return Document(name, decode(upload.content, upload.encoding))
    except Unreadable as error:
        raise OSError(f"{name} {error}") from None
