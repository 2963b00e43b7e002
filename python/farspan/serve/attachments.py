"""The files in a request's messages. They are read before its handler is made, which then finds documents."""

import dataclasses
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from farspan import Document, _checks
from farspan._documents.extractor import Reading
from farspan._documents.formats import PDF
from farspan._documents.text import Unreadable
from farspan._documents.uploads import UNNAMED, Upload, file_name
from farspan._sizes import format_size
from farspan.serve.errors import ApiError
from farspan.serve.fields import Fields, mapping
from farspan.serve.handler import Json
from farspan.serve.model import ServedModel

MAX_FILES = 1024  # in a request

_KEY = "attachment"  # A part that has been found keeps its file under this key.


@dataclass
class Attachment:
    param: str
    documents: list[Document] = field(default_factory=list)
    upload: Upload | None = None  # until it is read
    key: tuple[object, ...] = ()  # It is the same for the same file from the same client.
    is_anthropic: bool = False


def documents_of(param: str, attachment: object) -> list[Document]:
    """Takes what a file's part has as its `attachment`."""
    if not isinstance(attachment, Attachment):
        raise ApiError(400, f"{param} is a file, which is not supported there", param=param)
    return attachment.documents


class Attachments:
    def __init__(self, model: ServedModel, fields: Fields, key_id: str, max_bytes: int) -> None:
        """Takes the files out of `fields`. It reads plain text and stored documents at once."""
        self.files: list[Attachment] = []
        self.notes: list[str] = []  # what is left out
        self.text_bytes = 0
        self.max_bytes = max_bytes
        self._model, self._key_id = model, key_id
        self._salt = hashlib.sha256(str(fields.peek("cache_salt")).encode()).digest()
        for param, part in _file_parts(fields):
            if len(self.files) == MAX_FILES:
                raise ApiError(400, f"{param} is over the limit of {MAX_FILES} files", param=param)
            self.files.append(file := Attachment(param, is_anthropic=part["type"] == "document"))
            try:
                self._take(file, part)
            except ValueError as error:
                raise ApiError.bad_request(error, param) from None
            except Unreadable as error:
                raise self.refusal(file, error) from None
            part[_KEY] = file

    @property
    def unread(self) -> list[Attachment]:
        return [file for file in self.files if file.upload]

    def fill(self, file: Attachment, reading: Reading) -> None:
        assert file.upload
        name, file.upload = file.upload.name, None
        self.notes += [f"{name} {note}" for note in reading.notes]
        self._add(file, [dataclasses.replace(reading.document, name=name)])

    def refusal(self, file: Attachment, error: Unreadable) -> ApiError:
        assert file.upload
        message = str(file.upload.refusal(error))
        if file.is_anthropic and file.upload.format is PDF:
            message += ". The PDF specified was not valid"  # Claude Code then takes it out of its history.
        return ApiError(400, message, param=file.param, code="invalid_file")

    def _take(self, file: Attachment, part: Json) -> None:
        """The part gives up its base64, to free the memory."""
        param = file.param
        if file.is_anthropic:
            param, source = f"{param}.source", part.pop("source")
        elif part["type"] == "file":
            param, source = f"{param}.file", mapping(f"{param}.file", part.pop("file", None))
        else:
            source = {key: part.pop(key, None) for key in ("filename", "file_data", "file_id", "file_url")}
        if name := source.get("file_id"):
            if any(map(source.get, ("file_data", "file_url", "data"))):
                raise ValueError(f"{param} has both a file_id and a file; give only one")
            self._add(file, self._stored(file, _checks.text(f"{param}.file_id", name)))
            return
        if file.is_anthropic:
            title = file_name(f"{file.param}.title", part.get("title") or UNNAMED)
            media_type = _checks.text(f"{param}.media_type", source.get("media_type"))
            file.upload = upload = Upload.of_base64(f"{param}.data", source.get("data"), title, media_type)
        else:
            file.upload = upload = Upload.of_file(param, source)
        if upload.format is None:
            self.fill(file, upload.read_plain())
        else:
            digest = hashlib.sha256(upload.content).digest()
            file.key = self._key_id, self._salt, upload.format, upload.encoding, digest

    def _stored(self, file: Attachment, name: str) -> list[Document]:
        try:
            return self._model.stored.documents(name, self._key_id)
        except ApiError as error:
            raise ApiError(error.status, str(error), param=file.param, code=error.code) from None

    def _add(self, file: Attachment, documents: list[Document]) -> None:
        file.documents = documents
        for document in documents:
            self.text_bytes += len(document.text.encode())
            if self.text_bytes > self.max_bytes:
                message = (
                    f"{document.name} brings the text of the files over the limit of "
                    f"{format_size(self.max_bytes)}; --max-body raises it"
                )
                raise ApiError(413, message, param=file.param, code="request_too_large")


def _file_parts(fields: Fields) -> Iterator[tuple[str, Json]]:
    """Looks where each API has its parts, also within the result of a tool. A handler checks the rest."""
    for name, kinds in (("messages", ("file", "document")), ("input", ("input_file",))):
        for place, message in _members(name, fields.peek(name)):
            for key in ("content", "output"):
                for param, part in _members(f"{place}.{key}", message.get(key)):
                    is_result = part.get("type") == "tool_result"
                    inner = (
                        _members(f"{param}.content", part.get("content")) if is_result else [(param, part)]
                    )
                    yield from (
                        (path, one) for path, one in inner if one.get("type") in kinds and _is_file(one)
                    )


def _members(name: str, value: object) -> list[tuple[str, Json]]:
    items = value if isinstance(value, list) else []
    return [(f"{name}[{index}]", item) for index, item in enumerate(items) if isinstance(item, dict)]


def _is_file(part: Json) -> bool:
    """Anthropic's other sources are text already."""
    source = part.get("source")
    return part["type"] != "document" or (
        isinstance(source, dict) and source.get("type") in ("base64", "file")
    )
