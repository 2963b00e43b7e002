"""From a template to a file."""

import os
import re
from pathlib import Path

import jinja2

from farspan._inspect.page_files import save_page
from farspan._inspect.pages.heat_map import SHADES, WIDTH

# Control characters, and what stands for the bytes of a path that are not UTF-8.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__.rpartition(".")[0]),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(SHADES=SHADES, WIDTH=WIDTH)
_templates.filters.update(spell=format)


def write_page(path: str | os.PathLike[str], template: str, **variables: object) -> None:
    page = _NOT_TEXT.sub("\ufffd", _templates.get_template(template).render(variables))
    try:
        save_page(Path(path), page.encode())
    except OSError as error:  # that of a full disk names no file
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
