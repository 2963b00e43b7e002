"""PDF, through PDFium."""

import itertools
import re

import pypdfium2
import pypdfium2.raw

from farspan._documents.formats import Extracted
from farspan._documents.text import Unreadable

_GAP = "\n\n"  # between pages
_MAX_RANGES = 12  # of pages, in a note
_ENCRYPTED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
# PDFium writes one of these for a hyphen that ends a line. The hyphen stays, since it may be that of "10-20".
_BREAKS = re.compile("[\x02\ufffe]")
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")  # glyphs that stand for no character, and CR


def extract(content: bytes, encoding: str | None) -> Extracted:
    try:
        pdf = pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code in _ENCRYPTED:
            raise Unreadable("is encrypted; save a copy without its password") from None
        raise
    with pdf:
        pdf.init_forms()
        texts = [_page_text(pdf, index) for index in range(len(pdf))]
    if not any(texts):
        raise Unreadable("has no text, as a scan has none; run OCR on it first")
    starts = itertools.accumulate((len(text) + len(_GAP) for text in texts[:-1]), initial=0)
    empty = [page for page, text in enumerate(texts, 1) if not text]
    notes = [f"has no text on {len(empty)} of its {len(texts)} pages: {_ranges(empty)}"] if empty else []
    return Extracted(_GAP.join(texts), list(starts), notes)


def _page_text(pdf: pypdfium2.PdfDocument, index: int) -> str:
    """What is typed into a form, or onto a page, is part of the page's text only once it is flattened."""
    page = pdf[index]
    if (
        pypdfium2.raw.FPDFPage_Flatten(page, pypdfium2.raw.FLAT_NORMALDISPLAY)
        == pypdfium2.raw.FLATTEN_SUCCESS
    ):
        page.close()
        page = pdf[index]
    text = page.get_textpage().get_text_bounded()
    page.close()
    return _CONTROLS.sub("", _BREAKS.sub("-\n", text)).strip()


def _ranges(pages: list[int]) -> str:
    groups = itertools.groupby(enumerate(pages), lambda pair: pair[1] - pair[0])
    runs = [[page for _, page in group] for _, group in groups]
    shown = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MAX_RANGES]]
    return ", ".join(shown + ["..."] * (len(runs) > len(shown)))
