"""The bytes of small PDF, Word and EPUB files."""

import base64
import io
import zipfile

import docx
from reportlab.pdfgen.canvas import Canvas

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def pdf(*pages, **options):
    """A page is a text, or a function that draws it. An empty text gives a picture, as in a scan."""
    canvas = Canvas(file := io.BytesIO(), **options)
    for page in pages:
        if callable(page):
            page(canvas)
        elif not page:
            canvas.rect(50, 50, 200, 200, fill=True)
        else:
            for number, line in enumerate(page.splitlines()):
                canvas.drawString(72, 700 - 14 * number, line)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def word(*paragraphs):
    document = docx.Document()
    for paragraph in paragraphs:
        document.add_paragraph(paragraph)
    return saved(document)


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def word_of_xml(body, prolog="", **parts):
    """A file with only the given parts, such as footnotes."""
    members = {
        f"word/{name}.xml": f'{prolog}<w:{name} xmlns:w="{WORD}">{content}</w:{name}>'
        for name, content in {"document": f"<w:body>{body}</w:body>", **parts}.items()
    }
    return zipped(members)


def epub(chapters, spine=None, others=None):
    """`chapters` has the HTML of each body, by the file's name."""
    items = "".join(
        f'<item id="{name}" href="{name.replace(" ", "%20")}" media-type="application/xhtml+xml"/>'
        for name in chapters
    )
    references = "".join(f'<itemref idref="{name}"/>' for name in spine or chapters)
    page = (
        '<?xml version="1.0" encoding="utf-8"?><html><head><title>Book</title></head><body>{}</body></html>'
    )
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
            '<rootfiles><rootfile full-path="OPS/book.opf"/></rootfiles></container>',
            "OPS/book.opf": '<package xmlns="http://www.idpf.org/2007/opf">'
            f"<manifest>{items}</manifest><spine>{references}</spine></package>",
            **{f"OPS/{name}": page.format(body) for name, body in chapters.items()},
            **(others or {}),
        }
    )


def encoded(content, media_type=None):
    text = base64.b64encode(content).decode()
    return text if media_type is None else f"data:{media_type};base64,{text}"


def file_part(name, content, media_type=None):
    return {"type": "file", "file": {"filename": name, "file_data": encoded(content, media_type)}}
