"""The ZIP archives that Word and EPUB files are."""

import io
import zipfile

from lxml import etree

from farspan._documents.text import Unreadable
from farspan._sizes import format_size

MAX_UNPACKED_BYTES = 256 * 2**20

_ENCRYPTED = 1  # among a member's flags
_NO_MEMORY = 2  # among libxml2's errors


def open_archive(content: bytes) -> zipfile.ZipFile:
    """zipfile gives no more of a member than the size that is listed for it."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    if any(member.flag_bits & _ENCRYPTED for member in archive.infolist()):
        raise Unreadable("is encrypted; save a copy without its password")
    if (size := sum(member.file_size for member in archive.infolist())) > MAX_UNPACKED_BYTES:
        limit = format_size(MAX_UNPACKED_BYTES)
        raise Unreadable(f"unpacks to {format_size(size)}, which is over the limit of {limit}")
    return archive


def read_xml(archive: zipfile.ZipFile, name: str) -> etree._Element:
    parser = etree.XMLParser(resolve_entities=False, no_network=True, load_dtd=False)
    try:
        return etree.fromstring(archive.read(name), parser)
    except etree.XMLSyntaxError as error:
        raise MemoryError if error.code == _NO_MEMORY else error from None  # type: ignore[attr-defined]
