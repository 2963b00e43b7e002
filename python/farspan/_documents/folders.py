"""Finds the files that a path, a folder or a pattern stands for."""

import errno
import glob
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from farspan._documents.ignore_rules import IgnoreRules, matcher

_HIDDEN = (".", "~$")  # Word hides a lock file with the second beside each open document.


@dataclass(frozen=True)
class Found:
    path: str
    depth: int = 1  # how many of the path's last components are within what the user named, that included
    is_named: bool = False  # The user named this very file, so it is never skipped.


def is_pattern(path: str) -> bool:
    return glob.escape(path) != path and not os.path.lexists(path)


class Finder:
    def __init__(self) -> None:
        self.skipped: defaultdict[str, list[str]] = defaultdict(list)  # paths, by the reason

    def find(self, path: str) -> Iterator[Found]:
        if is_pattern(path):
            if not (matches := list(self._expand(path))):
                reason = f"{os.strerror(errno.ENOENT)}, other than hidden or ignored ones"
                raise FileNotFoundError(errno.ENOENT, reason, path)
            yield from (Found(str(Path(file.path)), file.depth) for file in matches)
        elif os.path.isdir(path):
            yield from self._walk(path, lambda _: True)
        else:
            yield Found(path, is_named=True)

    def _expand(self, pattern: str) -> Iterator[Found]:
        """Up to a `**` a pattern matches as in a shell. From there on it picks among a folder's files."""
        parts = Path(pattern).parts
        split = parts.index("**") if "**" in parts else len(parts)
        head, tail = str(Path(*parts[:split])), "/".join(parts[split:])
        matches = [head] if os.path.lexists(head) else sorted(glob.glob(head), key=Path)
        for path in matches:
            if os.path.isdir(path):
                yield from self._walk(path, matcher(f"/{tail or '**'}"))
            elif tail:
                continue
            elif os.path.basename(path).startswith("~$"):
                self.skipped["hidden"].append(path)
            elif os.path.isfile(path):
                yield Found(path)
            else:
                self.skipped["special"].append(path)

    def _walk(self, folder: str, is_wanted: Callable[[str], bool]) -> Iterator[Found]:
        """Goes in the order of the names. It follows no link, so it neither loops nor leaves the folder."""
        pending = _entries(folder, "", IgnoreRules.around(folder))
        while pending:
            entry, relative, rules = pending.pop()
            is_folder = entry.is_dir(follow_symlinks=False)
            if not (is_wanted(relative) or os.path.isdir(entry)):
                continue
            if entry.name.startswith(_HIDDEN):
                self.skipped["hidden"].append(entry.path)
            elif rules.ignores(entry.name, is_folder=is_folder):
                self.skipped["ignored"].append(entry.path)
            elif entry.is_symlink():
                self.skipped["linked"].append(entry.path)
            elif is_folder:
                pending += _entries(entry.path, f"{relative}/", rules.within(entry.path))
            elif entry.is_file():
                yield Found(entry.path, depth=relative.count("/") + 2)
            else:
                self.skipped["special"].append(entry.path)


def _entries(folder: str, prefix: str, rules: IgnoreRules) -> list[tuple[os.DirEntry[str], str, IgnoreRules]]:
    """A folder's entries as a stack, with the first on top."""
    with os.scandir(folder) as entries:
        ordered = sorted(entries, key=lambda entry: entry.name, reverse=True)
    return [(entry, prefix + entry.name, rules) for entry in ordered]
