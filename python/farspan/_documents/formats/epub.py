"""EPUB: the chapters in the order of the book's spine."""

import posixpath
import zipfile
from urllib.parse import unquote

from farspan._documents.formats import Extracted, html
from farspan._documents.formats.archives import open_archive, read_xml
from farspan._documents.text import Unreadable

_ENCRYPTION = "META-INF/encryption.xml"


def extract(content: bytes, encoding: str | None) -> Extracted:
    with open_archive(content) as archive:
        chapters = _chapters(archive)
        # A book without DRM may list its fonts there.
        if not _encrypted(archive).isdisjoint(chapters):
            raise Unreadable("is encrypted with DRM; use a copy that has none")
        texts = [_chapter_text(archive.read(chapter)) for chapter in chapters]
    if not any(texts):
        raise Unreadable("has no text, as a scan has none; run OCR on it first")
    return Extracted("\n\n".join(filter(None, texts)))


def _chapters(archive: zipfile.ZipFile) -> list[str]:
    """Pages that the spine does not list, such as notes, come last. The table of contents does not."""
    path = str(read_xml(archive, "META-INF/container.xml").findall(".//{*}rootfile")[0].get("full-path"))
    package = read_xml(archive, path)
    items = {item.get("id"): item for item in package.iterfind("{*}manifest/{*}item")}
    spine = [items[one.get("idref")] for one in package.iterfind("{*}spine/{*}itemref")]
    others = [
        item
        for item in items.values()
        if item.get("media-type") == "application/xhtml+xml"
        and "nav" not in item.get("properties", "").split()
    ]
    names = [
        posixpath.normpath(posixpath.join(posixpath.dirname(path), unquote(item.get("href", ""))))
        for item in spine + others
        if item.get("media-type", "").endswith(("html", "xml"))
    ]
    return list(dict.fromkeys(names))


def _encrypted(archive: zipfile.ZipFile) -> set[str]:
    if _ENCRYPTION not in archive.namelist():
        return set()
    references = read_xml(archive, _ENCRYPTION).iterfind(".//{*}CipherReference")
    return {unquote(reference.get("URI", "")) for reference in references}


def _chapter_text(content: bytes) -> str:
    """Each chapter's head repeats the book's title. A page of pictures has no text, whatever their labels."""
    soup = html.parse(content, None)
    for head in soup("head"):
        head.extract()
    return html.to_markdown(soup) if soup.get_text().strip() else ""
