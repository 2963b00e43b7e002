"""The text of each format, and the files that are refused."""

import codecs
import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import docx
import pytest
from document_files import epub, pdf, saved, word, word_of_xml, zipped
from msoffcrypto.format.ooxml import OOXMLFile
from reportlab.lib.pdfencrypt import StandardEncryption

from farspan import read_documents
from farspan._documents.document import render
from farspan._documents.extractor import _PROGRAM, Extractor
from farspan._documents.files import Reader
from farspan._documents.formats import PDF, format_of
from farspan._documents.text import Unreadable

TEXT = "Café “one”\n\n\tsecond €"
OLD_DOC = bytes.fromhex("d0cf11e0a1b11ae1") + bytes(600)


@pytest.fixture(scope="module")
def extractor():
    with Extractor() as extractor:
        yield extractor


@pytest.fixture
def read(extractor, tmp_path, monkeypatch):
    """Gives the document and the notes. All tests share one child process."""
    monkeypatch.chdir(tmp_path)

    def read(name, content, encoding=None):
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
        reader = Reader(extractor, encoding, "--encoding")
        reader.add(name)
        return *reader.finish(), reader.notes

    return read


def run(text):
    return f"<w:r><w:t>{text}</w:t></w:r>"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_decides_the_encoding(read, encoding, newline):
    content = f"\ufeff{TEXT}\n".replace("\n", newline).encode(encoding)
    for named in (None, "cp1252"):
        document, notes = read("a.md", content, named)
        assert (document.text, document.has_lines, document.pages, notes) == (TEXT, True, (), [])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_another_encoding_must_be_named(read, encoding):
    assert read("a.txt", TEXT.encode(encoding), encoding)[0].text == TEXT
    with pytest.raises(OSError, match=r"^a\.txt is not UTF-8 text.*--encoding"):
        read("a.txt", TEXT.encode(encoding))


@pytest.mark.parametrize("encoding", ["klingon", "base64", "punycode", "", 5])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(ValueError, match="encoding must be the name of a text encoding"):
        read_documents(__file__, encoding=encoding)


def test_a_pdf_keeps_its_pages_and_reports_those_without_text(read):
    document, notes = read("r.PDF", pdf("Café\npages 10-\n20", "", "", "Four", ""))
    assert render(document) == "==> r.PDF <==\n[page 1]\nCafé\npages 10-\n20\n\n[page 4]\nFour"
    assert (len(document.pages), document.has_lines) == (5, False)
    assert notes == ["r.PDF has no text on 3 of its 5 pages: 2-3, 5"]


def test_a_pdf_needs_no_suffix_and_no_right_to_copy(read):
    content = pdf("Open", encrypt=StandardEncryption("", "owner", canCopy=0))
    assert read("2301.00001v2", content)[0].text == "Open"


def test_what_is_typed_into_a_form_is_read(read):
    def form(canvas):
        canvas.drawString(72, 700, "Name:")
        canvas.acroForm.textfield(name="name", value="Typed in", x=120, y=690)

    assert read("form.pdf", pdf(form))[0].text.split() == ["Name:", "Typed", "in"]


def test_word_keeps_headings_tables_comments_and_margins(read):
    document = docx.Document()
    document.add_heading("Results", 2)
    paragraph = document.add_paragraph("Up by 10")
    paragraph.add_run("6").font.superscript = True
    document.add_comment(paragraph.runs[0], "Check this")
    table = document.add_table(3, 2)
    table.cell(1, 0).merge(table.cell(2, 0))
    for place, text in {(0, 0): "Area", (0, 1): "Sum", (1, 0): "North", (1, 1): "1", (2, 1): "2"}.items():
        table.cell(*place).text = text
    document.sections[0].header.paragraphs[0].text = "Draft\tMay"
    document.sections[0].footer.paragraphs[0].text = "Private"
    found, notes = read("a.docx", saved(document))
    assert found.text.startswith("## Results\n\nUp by 10[1]^6\n\n| Area | Sum |\n| --- | --- |\n")
    assert "| North | 1 |\n| North | 2 |" in found.text and "Check this" in found.text
    assert found.text.endswith("Page header: Draft May\n\nPage footer: Private")
    assert (found.has_lines, notes) == (False, [])


def test_word_keeps_notes_fields_and_insertions_and_reports_what_it_leaves_out(read):
    body = (
        f'<w:p>{run("Pay")}<w:r><w:footnoteReference w:id="7"/></w:r>'
        f'<w:fldSimple w:instr="REF sum">{run("$5")}</w:fldSimple><w:ins>{run("now")}</w:ins>'
        '<w:del><w:r><w:delText>later</w:delText></w:r></w:del><w:r><w:endnoteReference w:id="7"/></w:r>'
        '<m:oMath xmlns:m="http://schemas.openxmlformats.org/officeDocument/2006/math"/></w:p>'
    )
    parts = {
        f"{kind}s": f'<w:{kind} w:id="7"><w:p>{run(kind)}</w:p></w:{kind}>'
        for kind in ("footnote", "endnote")
    }
    document, notes = read("a.docx", word_of_xml(body, **parts))
    assert document.text == "Pay[1]$5now[2][equation]\n\n[1] footnote\n\n[2] endnote"
    assert notes == ["a.docx has equations, which are left out; a PDF would keep them"]


def test_words_numbers_may_come_from_a_style(read):
    document = docx.Document()
    document.styles.add_style("Clause", 1).base_style = document.styles["List Number"]
    for text, style in [("One", "List Number"), ("Dot", "List Bullet"), ("Two", "Clause")]:
        document.add_paragraph(text, style)
    found, notes = read("a.docx", saved(document))
    assert (found.text.replace("- ", "").split(), notes) == (["1.", "One", "Dot", "2.", "Two"], [])


def value(**values):
    return "".join(f'<w:{tag} w:val="{one}"/>' for tag, one in values.items())


def level(depth, format, text, start=1, more=""):
    return f'<w:lvl w:ilvl="{depth}">{value(start=start, numFmt=format, lvlText=text)}{more}</w:lvl>'


def clause(id, depth, more=""):
    return f"<w:p><w:pPr><w:numPr>{value(ilvl=depth, numId=id)}</w:numPr>{more}</w:pPr>{run(';')}</w:p>"


LEVELS = [
    level(0, "upperRoman", "Article %1", start=4),
    level(1, "decimal", "%1.%2", more="<w:isLgl/>"),
    level(2, "lowerLetter", "(%3)", start=26),
    level(3, "decimalZero", "%4", more=value(lvlRestart=0)),
    level(4, "chineseCounting", "%5"),
]
RESTART = f'<w:lvlOverride w:ilvl="0">{value(startOverride=1)}</w:lvlOverride>'
NUMBERING = f'<w:abstractNum w:abstractNumId="7">{"".join(LEVELS)}</w:abstractNum>' + "".join(
    f'<w:num w:numId="{id}">{value(abstractNumId=7)}{own}</w:num>'
    for id, own in enumerate(["", "", RESTART], 1)
)


@pytest.mark.parametrize(
    ("clauses", "labels"),
    [
        (
            [(1, 0), (1, 1), (1, 2), (1, 2), (1, 1), (1, 2), (1, 0)],
            "Article IV;4.1;(z);(aa);4.2;(z);Article V;",
        ),
        ([(1, 0), (0, 0), (2, 0), (3, 0), (3, 0)], "Article IV;;Article V;Article I;Article II;"),
        ([(1, 3), (1, 0), (1, 3)], "01;Article V;02;"),
        ([(1, 0), (1, 0, "<w:rPr><w:del/></w:rPr>"), (1, 0)], "Article IV;;Article V;"),
        ([(1, 4)], ";"),
    ],
    ids=["levels", "lists", "skipped", "deleted", "unknown"],
)
def test_words_automatic_numbers_are_written_out_or_else_reported(read, clauses, labels):
    body = "".join(clause(*one) for one in clauses)
    found, notes = read("a.docx", word_of_xml(body, numbering=NUMBERING))
    assert "".join(found.text.replace("-", "").split()) == labels.replace(" ", "")
    assert ["has automatic numbers" in note for note in notes] == [True] * (labels == ";")


def test_an_epub_is_read_in_the_order_of_its_spine(read):
    chapters = {
        "a.xhtml": "<p>Two<![CDATA[ <b> ]]></p>",
        "n.xhtml": "<p>Note</p>",
        "b c.xhtml": "<h1>Oné</h1>",
    }
    fonts = {"META-INF/encryption.xml": '<encryption><CipherReference URI="OPS/font.otf"/></encryption>'}
    document, _ = read("b.epub", epub(chapters, ["b c.xhtml", "a.xhtml"], fonts))
    assert (document.text, document.has_lines) == ("# Oné\n\nTwo <b>\n\nNote", False)


@pytest.mark.parametrize(
    ("page", "text"),
    [
        ("<title>T</title><style>p{}</style><script>f()</script><!-- c --><p>a &amp;\n b", "T\n\na & b"),
        ("<nav>a</nav><main><a href='x'>b_c</a> <img src='x' alt='map'></main>", "a\n\nb_c [image: map]"),
        ("<ol start=3><li>a<li>b</ol><pre>x\n  y</pre>", "3. a\n4. b\n\n```\nx\n  y\n```"),
        ("<table><tr><td rowspan=2>a<td>b<tr><td>c</table>", "| a | b |\n| --- | --- |\n| a | c |"),
        ("<input type=checkbox checked> a <input type=checkbox> b", "[x] a [ ] b"),
        ("<table><tr>\n <td>a|b</td>\n <td>c</table>", "| a\\|b | c |\n| --- | --- |"),
        ("4.2<a epub:type=noteref>1</a> 5<a role=doc-noteref><sup>2</sup></a>", "4.2[1] 5[2]"),
        ("<math><mi>x</mi><annotation encoding=application/x-tex>x_1</annotation></math>", "x_1"),
        ("<math><mfrac><mn>1</mn><msup><mn>10</mn><mn>6</mn></msup></mfrac></math>", "1 / ( 10 ^ 6 )"),
        ("is <strike>not</strike> so", "is ~~not~~ so"),
        ("<font>" * 600 + "deep", "deep"),
        ("<meta charset=iso-8859-1>“é”".encode("cp1252"), "“é”"),
        (codecs.BOM_UTF16_LE + "<p>é".encode("utf-16-le"), "é"),
    ],
    ids=range(13),
)
def test_html_becomes_what_a_browser_shows(read, page, text):
    document, _ = read("a.html", page)
    assert (document.text, document.has_lines) == (text, False)


def test_no_external_entity_is_read(read, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    prolog = f'<!DOCTYPE d [<!ENTITY x SYSTEM "{(tmp_path / "secret").as_uri()}">]>'
    assert "hunter2" not in read("a.xhtml", f"{prolog}<html><body>a &x;</body></html>")[0].text
    with pytest.raises(OSError, match=r"a\.docx is damaged"):
        read("a.docx", word_of_xml(f"<w:p>{run('a &x;')}</w:p>", prolog))


def encrypted_word():
    OOXMLFile(io.BytesIO(word("Secret"))).encrypt("password", file := io.BytesIO())
    return file.getvalue()


def bomb():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("word/document.xml", "")
        archive.filelist[0].file_size = 2**30
    return file.getvalue()


DRM = {"META-INF/encryption.xml": '<encryption><CipherReference URI="OPS/a.xhtml"/></encryption>'}
REFUSED = [
    ("scan.pdf", lambda: pdf("", ""), "has no text.*OCR"),
    ("scan.docx", word, "has no text"),
    ("scan.epub", lambda: epub({"a.xhtml": "<img alt='page 1'/>"}), "has no text"),
    ("locked.pdf", lambda: pdf("Secret", encrypt="password"), "is encrypted"),
    ("locked.docx", encrypted_word, "is encrypted"),
    ("locked.epub", lambda: epub({"a.xhtml": "x"}, others=DRM), "is encrypted with DRM"),
    ("cut.pdf", lambda: pdf("Text")[:300], "is damaged"),
    ("cut.docx", lambda: word("Text")[:3000], "is damaged"),
    ("other.epub", lambda: zipped({"a": "b"}), "is damaged"),
    ("bomb.docx", bomb, "unpacks to 1.0 GiB, which is over the limit of 256.0 MiB"),
    ("bomb.epub", bomb, "unpacks to 1.0 GiB"),
    ("old.doc", lambda: OLD_DOC, "is in a format that is not supported; save it as .docx or PDF"),
    ("old.docx", lambda: OLD_DOC, "is in Word's old .doc format"),
    ("memo.rtf", lambda: r"{\rtf1 Text}", "is in a format that is not supported"),
    ("sums.xlsx", lambda: zipped({"a": "b"}), ".*save it as CSV"),
    ("photo.png", lambda: b"\x89PNG\r\n\x1a\n\0\0", "is not UTF-8 text, PDF, Word, EPUB or HTML"),
    ("page.html", lambda: b"<p>caf\xe9 noir", "is not UTF-8 text.*--encoding"),
]


@pytest.mark.parametrize(("name", "make", "cause"), REFUSED, ids=[name for name, *_ in REFUSED])
def test_a_file_is_refused_by_name(read, name, make, cause):
    with pytest.raises(OSError, match=f"^{name} {cause}"):
        read(name, make())


@pytest.mark.parametrize("make", [pdf, word])
def test_a_pipe_takes_only_plain_text(extractor, make):
    with pytest.raises(OSError, match=r"^standard input is not plain text"):
        Reader(extractor, None, "--encoding").add_piped("-", "standard input", [make("Text")])


def test_a_file_and_its_text_have_limits(read, extractor, monkeypatch):
    with pytest.raises(Unreadable, match="more text than the limit of 3 B"):
        extractor.read(PDF, pdf("Four"), None, max_bytes=3)
    monkeypatch.setattr("farspan._documents.files.MAX_TEXT_BYTES", 3)
    with pytest.raises(ValueError, match=r"with a\.pdf the text is over the limit of 3 B"):
        read("a.pdf", pdf("Four"))
    monkeypatch.setattr("farspan._documents.files.MAX_FILE_BYTES", 100)
    with pytest.raises(OSError, match=r"a\.pdf is larger than the limit of 100 B"):
        read("a.pdf", pdf("Four"))


def test_the_next_file_is_read_after_a_time_limit_or_a_crash(extractor):
    with pytest.raises(Unreadable, match="time limit"):
        extractor.read(format_of("a.html", b""), b"<p>a" * 10**6, None, seconds=0)
    assert extractor.read(PDF, pdf("One"), None).document.text == "One"
    extractor.abort()
    with pytest.raises(Unreadable, match="is damaged, or needs more"):
        extractor.read(PDF, pdf("One"), None)


def test_a_file_is_not_blamed_for_a_process_that_does_not_start(monkeypatch):
    monkeypatch.setattr("farspan._documents.extractor._PROGRAM", "raise ImportError")
    with Extractor() as extractor, pytest.raises(Unreadable, match="did not start"):
        extractor.read(PDF, pdf("One"), None)


def test_the_child_process_has_a_limit_on_its_memory(monkeypatch):
    lowered = "; import farspan._documents.extractor as it; it.MAX_MEMORY_BYTES = 2**27; serve()"
    monkeypatch.setattr("farspan._documents.extractor._PROGRAM", _PROGRAM.replace("; serve()", lowered))
    with Extractor() as extractor:
        assert extractor.read(format_of("a.docx", b""), word("Small"), None).document.text == "Small"
        with pytest.raises(Unreadable, match=r"needs more than the limit of .* memory"):
            extractor.read(format_of("a.docx", b""), word_of_xml("<w:p/>" * 2_000_000), None)


def test_only_the_other_formats_need_the_extra(tmp_path):
    (tmp_path / "a.txt").write_text("Plain")
    (tmp_path / "b.pdf").write_bytes(pdf("Text"))
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['pypdfium2', 'mammoth', 'bs4', 'lxml']))\n"
        "import farspan; print(farspan.read_documents('*.txt')[0].text); farspan.read_documents('b.pdf')"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert done.stdout == b"Plain\n"
    assert done.stderr.endswith(
        b"b.pdf needs the libraries for documents: pip install 'farspan[documents]'\n"
    )
