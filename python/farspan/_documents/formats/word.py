"""Word's .docx, through mammoth, which turns it into HTML."""

import io
import re
import zipfile
from collections.abc import Iterator

import mammoth
from bs4 import BeautifulSoup
from lxml import etree

from farspan._documents.formats import Extracted, html
from farspan._documents.formats.archives import open_archive, read_xml
from farspan._documents.formats.word_numbers import Numbering
from farspan._documents.text import Unreadable

# Word keeps a document in this older container if it is a .doc, or if it is encrypted.
_COMPOUND_FILE = bytes.fromhex("d0cf11e0a1b11ae1")
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")
_STYLES = """
comment-reference => span
p[style-name='Title'] => h1:fresh
p[style-name='HTML Preformatted'] => pre:separator('\\n')
p[style-name='Source Code'] => pre:separator('\\n')
"""
# The parts that mammoth does not read. Their text follows the body's, under these labels.
_OTHER_PARTS = {
    "Page header": re.compile(r"word/header\d*\.xml"),
    "Page footer": re.compile(r"word/footer\d*\.xml"),
    "Diagram": re.compile(r"word/diagrams/data\d*\.xml"),
}
# What nothing here reads, by the element that holds it.
_LEFT_OUT = {
    "oMath": "equations",
    "chart": "charts",
    "OLEObject": "embedded objects",
    "altChunk": "inserted files",
    "ddList": "drop-down fields",
}
# These only wrap text, but mammoth drops them with it.
_WRAPPERS = ("{*}fldSimple", "{*}dir", "{*}bdo", "{*}ruby", "{*}rubyBase")
# These say only how text looks. They are much of a file, and mammoth takes 70 bytes for each byte of XML.
_LOOKS = tuple(
    f"{{*}}{tag}"
    for tag in ("rFonts", "sz", "szCs", "lang", "color", "spacing", "ind", "jc", "shd", "tcBorders")
)


def extract(content: bytes, encoding: str | None) -> Extracted:
    if content.startswith(_COMPOUND_FILE):
        if _ENCRYPTED_STREAM in content:
            raise Unreadable("is encrypted; save a copy without its password")
        raise Unreadable("is in Word's old .doc format; save it as .docx or PDF")
    with open_archive(content) as archive:
        unwrapped, left_out = _unwrap(archive)
        others = list(dict.fromkeys(_other_texts(archive)))
    result = mammoth.convert_to_html(
        unwrapped,
        style_map=_STYLES,
        include_embedded_style_map=False,
        external_file_access=False,
        convert_image=mammoth.images.img_element(lambda image: {}),
    )
    soup = BeautifulSoup(result.value, "lxml")
    has_body = bool(soup.get_text().strip())
    if not (has_body or others):
        raise Unreadable("has no text, as a scan has none; run OCR on it first")
    _label_notes(soup)
    # mammoth counts each list anew from 1. The true numbers are in the text by now.
    for numbered in soup("ol"):
        numbered.name = "ul"
    notes = (
        [f"has {' and '.join(sorted(left_out))}, which are left out; a PDF would keep them"]
        if left_out
        else []
    )
    if not has_body:
        notes.append("has no text in its body, as a scan has none")
    return Extracted("\n\n".join([html.to_markdown(soup), *others]).strip(), notes=notes)


def _unwrap(archive: zipfile.ZipFile) -> tuple[io.BytesIO, set[str]]:
    """A copy of the archive's XML with its numbers written out, and what in it will be left out."""
    copy, left_out = io.BytesIO(), set()
    rules = ("word/numbering.xml", "word/styles.xml")
    numbering = Numbering(
        *(read_xml(archive, name) if name in archive.namelist() else None for name in rules)
    )
    with zipfile.ZipFile(copy, "w") as written:
        for name in archive.namelist():
            if re.fullmatch(r"word/[^/]*\.xml", name):
                root = read_xml(archive, name)
                etree.strip_tags(root, *_WRAPPERS)
                etree.strip_elements(root, *_LOOKS)
                left_out |= {
                    what for tag, what in _LEFT_OUT.items() if root.find(f".//{{*}}{tag}") is not None
                }
                for paragraph, label in numbering.labels(root):
                    if label is None:
                        left_out.add("automatic numbers")
                    elif label:
                        paragraph.insert(0, _run(paragraph, f"{label} "))
                _mark_equations(root)
                written.writestr(name, etree.tostring(root))
            elif name.endswith((".xml", ".rels")):
                written.writestr(name, archive.read(name))
    return copy, left_out


def _mark_equations(root: etree._Element) -> None:
    """A sentence must not read as whole without its equation."""
    for paragraph in list(root.iter("{*}p")):
        for equation in [*paragraph.iterfind("{*}oMath"), *paragraph.iterfind("{*}oMathPara")]:
            paragraph.replace(equation, _run(paragraph, "[equation]"))


def _run(paragraph: etree._Element, text: str) -> etree._Element:
    namespace = etree.QName(paragraph).namespace
    run = etree.Element(f"{{{namespace}}}r")
    etree.SubElement(run, f"{{{namespace}}}t").text = text
    return run


def _other_texts(archive: zipfile.ZipFile) -> Iterator[str]:
    for label, pattern in _OTHER_PARTS.items():
        for name in sorted(filter(pattern.fullmatch, archive.namelist())):
            root = read_xml(archive, name)
            etree.strip_elements(root, "{*}Fallback")  # It repeats a text box for older programs.
            pieces = [(one.text or " ") for one in root.iter("{*}p", "{*}t", "{*}tab", "{*}ptab", "{*}br")]
            if text := " ".join("".join(pieces).split()):
                yield f"{label}: {text}"


def _label_notes(soup: BeautifulSoup) -> None:
    """Footnotes and endnotes end the text as one list. Each gets the mark that refers to it, such as [1]."""
    for link in soup("a", href=re.compile(r"^#(footnote|endnote|comment)-ref-")):
        link.extract()
    for number, note in enumerate(soup("li", id=re.compile(r"^(footnote|endnote)-")), 1):
        (note.p or note).insert(0, f"[{number}]\n")
        note.name = "div"
        if note.parent:
            note.parent.name = "div"
