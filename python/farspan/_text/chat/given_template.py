"""The `chat_template` that a model is opened with, which is a template or its file."""

import os

from farspan import _checks
from farspan._files import read_text


def read_given_template(given: object) -> str:
    """Returns the template's text, once that is known to be valid."""
    if isinstance(given, str) and _is_jinja(given):
        source = _checks.text("chat_template", given)
    elif isinstance(given, str | os.PathLike) and os.path.exists(os.path.expanduser(given)):
        source = read_text(_checks.path("chat_template", given))
        if not _is_jinja(source):
            _checks.refuse(f"the chat_template in {given}", "a Jinja template", source)
    else:
        _checks.refuse("chat_template", "a Jinja template, or a file that exists", given)
    from farspan._text.chat.template import read_template  # Jinja is slow to import

    read_template(source, (), is_own=True, is_for_tools=False)
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
