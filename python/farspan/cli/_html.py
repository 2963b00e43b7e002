"""The flag `--html`."""

import argparse
from pathlib import Path

from farspan import _checks


def add_html_argument(parser: argparse.ArgumentParser, shows: str) -> None:
    parser.add_argument("--html", type=_writable, metavar="PATH", help=f"also write a page with {shows}")


def _writable(text: str) -> Path:
    """Finds out before the work is done, and leaves the path as it was."""
    try:
        path = _checks.path("PATH", text)
        is_new = not path.exists()
        if not path.is_fifo():  # whose reader would take this for the end
            path.open("ab").close()
        if is_new:
            path.resolve().unlink()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written: {error.strerror}") from None
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return path
