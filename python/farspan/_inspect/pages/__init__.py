"""What `--html` writes: single files of HTML, CSS and SVG, with no script and nothing to fetch."""

from farspan._inspect.pages.needle import Attention, Span, write_needle_page
from farspan._inspect.pages.report import write_report_page

__all__ = ["Attention", "Span", "write_needle_page", "write_report_page"]
