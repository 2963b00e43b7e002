"""--sources, and how an answer's sources are shown."""

import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from farspan._documents.prefix import harmless
from farspan._sampling import USUAL_SOURCES

# The options of `add_argument`. The value is that of SamplingParams.sources.
SOURCES_FLAG: dict[str, Any] = {
    "action": "store_const",
    "const": USUAL_SOURCES,
    "help": "list the passages of the documents that the model attended to most",
}

_MAX_WIDTH = 100
_INDENT = "   "


def print_sources(sources: Sequence[Mapping[str, Any]]) -> None:
    print("\nSources (where the model looked, which does not show that it is right):")
    width = min(shutil.get_terminal_size().columns, _MAX_WIDTH)
    for rank, source in enumerate(sources, 1):
        place = "".join(f", {unit} {source[unit]}" for unit in ("page", "line") if unit in source)
        print(f"{rank}. {_plain(source['file'])}{place} (score {source['score']:.2f})")
        print(textwrap.fill(_plain(source["text"]), width, initial_indent=_INDENT, subsequent_indent=_INDENT))
    if not sources:
        print("None of the passages.")


def _plain(text: str) -> str:
    """One line, without the control characters that a terminal would act on."""
    return harmless(" ".join(text.split()))
