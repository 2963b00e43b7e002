"""Files that come within a message, as base64."""

import base64
import dataclasses
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from farspan import _checks
from farspan._documents.document import Document
from farspan._documents.extractor import Extractor, Reading
from farspan._documents.formats import FileFormat, format_of
from farspan._documents.refusals import is_unsupported, refusal, refuse_unsupported
from farspan._documents.text import Unreadable, check_encoding, decode, printable

UNNAMED = "document"
MAX_NAME_CHARACTERS = 1024

_DATA_URL = re.compile(r"data:([^,;]{0,255})((?:;[^,;]{0,255}){0,8});base64,", re.IGNORECASE)
_CHARSET = re.compile(r';\s*charset="?([^;"]+)', re.IGNORECASE)

_log = logging.getLogger("farspan")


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

    @classmethod
    def of_file(cls, param: str, file: Mapping[str, Any]) -> "Upload":
        """Takes the fields that OpenAI's APIs give a file."""
        if file.get("file_url"):
            raise ValueError(f"{param}.file_url is not supported, since no URL is opened; send file_data")
        name = file_name(f"{param}.filename", file.get("filename") or UNNAMED)
        return cls.of_base64(f"{param}.file_data", file.get("file_data"), name)

    @property
    def format(self) -> FileFormat | None:
        return format_of(self.name, self.content, self.media_type)

    def read_plain(self) -> Reading:
        """For a file that has no `format`."""
        if is_unsupported(self.name, self.content, self.encoding):
            refuse_unsupported(self.name, self.encoding)
        return Reading(Document("", decode(self.content, self.encoding)))

    def refusal(self, error: Unreadable) -> OSError:
        return refusal(self.name, error, "a data URL, such as data:text/plain;charset=cp1252;base64,...")


def file_name(param: str, value: object) -> str:
    if len(_checks.text(param, value)) > MAX_NAME_CHARACTERS:
        _checks.refuse(param, f"a name of at most {MAX_NAME_CHARACTERS} characters", value)
    return printable(str(value))


def read_file_part(param: str, file: object) -> Document:
    """Reads the `file` of OpenAI's part of that type."""
    if not isinstance(file, Mapping) or file.get("file_id"):
        _checks.refuse(param, "a dict of 'filename' and 'file_data'; only the server takes a 'file_id'", file)
    upload = Upload.of_file(param, file)
    try:
        with Extractor() as extractor:
            format = upload.format
            reading = (
                extractor.read(format, upload.content, upload.encoding) if format else upload.read_plain()
            )
    except Unreadable as error:
        raise upload.refusal(error) from None
    for note in reading.notes:
        _log.warning("farspan: %s %s", upload.name, note)
    return dataclasses.replace(reading.document, name=upload.name)
