"""The flag `--html`."""

import argparse
from pathlib import Path

from farspan import _checks
from farspan._inspect.page_files import check_page_path


def add_html_argument(parser: argparse.ArgumentParser, shows: str) -> None:
    parser.add_argument("--html", type=_writable, metavar="PATH", help=f"also write a page with {shows}")


def _writable(text: str) -> Path:
    """Checks the path before the work is done, and leaves the path as it was."""
    try:
        path = _checks.path("PATH", text)
        check_page_path(path)
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written: {error.strerror}") from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path
