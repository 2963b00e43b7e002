"""HTML as Markdown, which keeps its headings, lists and tables. Word and EPUB go through it too."""

import codecs
import copy
import re
from html import escape

from bs4 import BeautifulSoup, Tag
from bs4.dammit import EncodingDetector
from bs4.element import PreformattedString
from markdownify import MarkdownConverter

from farspan._documents.formats import Extracted
from farspan._documents.text import check_encoding, decode

_UNSEEN = ["script", "style", "template", "rp"]
# markdownify would run the text of these into that of their neighbours.
_BLOCKS = [
    *("address", "aside", "center", "details", "fieldset", "figure", "footer", "form", "header"),
    *("legend", "main", "nav", "option", "summary", "text", "title"),
]
# Browsers read the first two as Windows-1252. A declaration that can be read at all is not in UTF-16.
_AS_IN_BROWSERS = {"iso8859-1": "cp1252", "ascii": "cp1252", "utf-16": "utf-8", "gb2312": "gb18030"}
_MATH_SIGNS = {"msup": "^", "msub": "_", "msubsup": "_^", "mfrac": "/"}  # They go between the children.
_CDATA = re.compile(r"<!\[CDATA\[(.*?)]]>", re.DOTALL)
_BLANK = re.compile(r"\A\s+\Z")
_BAR = re.compile(r"\|")
_SPACES = re.compile(r"\n[ \t\n]*")


def extract(content: bytes, encoding: str | None) -> Extracted:
    text = to_markdown(parse(content, encoding))
    return Extracted(text, notes=[] if text else ["has no text"])


def parse(content: bytes, encoding: str | None) -> BeautifulSoup:
    if encoding is None and (declared := EncodingDetector.find_declared_encoding(content, is_html=True)):
        codec = codecs.lookup(check_encoding("its charset", declared)).name
        encoding = _AS_IN_BROWSERS.get(codec, codec)
    # XHTML has text in CDATA sections, which a parser of HTML takes for comments.
    return BeautifulSoup(_CDATA.sub(lambda found: escape(found[1]), decode(content, encoding)), "lxml")


def to_markdown(soup: BeautifulSoup) -> str:
    """Addresses and emphasis are left out, since they cost tokens and say little."""
    for unseen in [*soup(_UNSEEN), *soup(string=lambda text: isinstance(text, PreformattedString))]:
        unseen.extract()
    for tag in soup(_BLOCKS):
        tag.name = "div"
    for tag in soup("strike"):
        tag.name = "s"
    for image in soup("img"):
        image.replace_with(f"[image: {image['alt']}]" if str(image.get("alt", "")).strip() else "")
    for box in soup("input", type="checkbox"):
        box.replace_with("[x]" if box.has_attr("checked") else "[ ]")
    for formula in soup("math"):
        formula.replace_with(_formula_text(formula))
    for link in soup("a"):  # 4.2 with the mark of note 1 must not become 4.21.
        if "noteref" in f"{link.get('epub:type')} {link.get('role')}" and (text := link.get_text().strip()):
            link.string = text if text.startswith("[") else f"[{text}]"
    for tag in soup(["sup", "sub"]):  # 10^6 must not become 106.
        if (text := tag.get_text().strip()) and not text.startswith("["):
            tag.insert(0, "^" if tag.name == "sup" else "_")
    soup.smooth()
    for text in soup(string=_SPACES):
        if not text.find_parent("pre"):
            text.replace_with(_SPACES.sub(" ", text))
    for text in soup(string=_BAR):
        if text.find_parent(["td", "th"]):
            text.replace_with(_BAR.sub(r"\\|", text))
    for table in soup("table"):
        _align_cells(table)
    converter = MarkdownConverter(
        strip=["a", "b", "strong", "i", "em", "video"],
        heading_style="atx",
        bullets="-",
        escape_asterisks=False,
        escape_underscores=False,
        table_infer_header=True,
    )
    lines = converter.convert_soup(soup).replace("\xa0", " ").replace("\xad", "").split("\n")
    return re.sub(r"\n{3,}", "\n\n", "\n".join(map(str.rstrip, lines))).strip()


def _formula_text(formula: Tag) -> str:
    """MathML mostly comes with its TeX."""
    if tex := formula.find("annotation", encoding="application/x-tex"):
        return tex.get_text().strip()
    for tag in formula(list(_MATH_SIGNS)):
        parts = tag(True, recursive=False)
        for part in parts:
            if part.find(True):
                part.insert(0, "(")
                part.append(")")
        for sign, part in zip(_MATH_SIGNS[tag.name], parts[1:], strict=False):
            part.insert_before(sign)
    for root in formula("msqrt"):
        root.insert(0, "sqrt(")
        root.append(")")
    return formula.get_text(" ", strip=True)


def _align_cells(table: Tag) -> None:
    """Markdown has no cell that spans rows. Each row gets a copy, so that later cells keep their columns."""
    spanning: dict[int, tuple[Tag, int]] = {}  # by the column: a cell, and the last row that it reaches
    rows = [row for row in table("tr") if row.find_parent("table") is table]
    for number, row in enumerate(rows):
        cells, column = list(row(["td", "th"], recursive=False)), 0
        for space in row(string=_BLANK, recursive=False):
            space.extract()
        while ((above := spanning.get(column)) and above[1] >= number) or cells:
            if above and above[1] >= number:
                cell = copy.copy(above[0])
            else:
                cell = cells.pop(0)
                spanning[column] = cell, number + _span(cell, "rowspan") - 1
            row.append(cell)
            column += _span(cell, "colspan")


def _span(cell: Tag, name: str) -> int:
    value = str(cell.get(name, ""))
    return max(int(value), 1) if value.isdecimal() else 1
