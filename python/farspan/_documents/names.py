"""The names that files have in a prompt. They tell nothing of the machine that need not be told."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from farspan._documents.folders import Found
from farspan._documents.text import printable


def distinct_names(files: Sequence[Found], taken: Sequence[str]) -> list[str]:
    """Files that would share a name get as many of their folders before it as tell them apart."""
    candidates = [_names(file) for file in files]
    names = [next(own) for own in candidates]
    while True:
        counts = Counter([*taken, *names])
        longer = [
            next(own, name) if counts[name] > 1 else name for name, own in zip(names, candidates, strict=True)
        ]
        if longer == names:
            return list(map(printable, names))
        names = longer


def _names(file: Found) -> Iterator[str]:
    """From the shortest to the longest."""
    path = Path(os.path.normpath(file.path))
    if not path.is_absolute() and path.parts[0] != os.pardir:
        yield str(path)
        return
    parts = Path(os.path.abspath(path)).parts
    for depth in range(min(file.depth, len(parts)), len(parts) + 1):
        yield str(Path(*parts[-depth:]))
