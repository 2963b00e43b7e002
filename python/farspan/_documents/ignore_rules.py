"""What Git would ignore in a folder."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


@dataclass(frozen=True)
class IgnoreRules:
    """The rules that hold in one folder."""

    # Each file of patterns, with the way from its folder to this one. The last that matches decides.
    _files: tuple[tuple["GitIgnoreSpec", str], ...] = ()

    @classmethod
    def around(cls, folder: str) -> "IgnoreRules":
        """Includes the enclosing repository's rules, unless they ignore the very folder that is wanted."""
        path = Path(folder).resolve()
        way = [path, *path.parents]
        top = next((depth for depth, one in enumerate(way) if os.path.lexists(one / ".git")), 0)
        rules = cls()
        for step in way[top::-1]:
            rules = (cls() if rules.ignores(step.name, is_folder=True) else rules).within(str(step))
        return rules

    def within(self, folder: str) -> "IgnoreRules":
        """The rules of a subfolder. A repository takes none from outside."""
        path = Path(folder)
        inherited = () if os.path.lexists(path / ".git") else self._files
        own = [path / ".git" / "info" / "exclude", path / ".gitignore"]
        return IgnoreRules(
            (
                *((spec, f"{way}{path.name}/") for spec, way in inherited),
                *((_read(file), "") for file in own if file.is_file()),
            )
        )

    def ignores(self, name: str, *, is_folder: bool) -> bool:
        for spec, way in reversed(self._files):
            if (verdict := spec.check_file(way + name + "/" * is_folder).include) is not None:
                return verdict
        return False


def matcher(pattern: str) -> Callable[[str], bool]:
    """Tests a relative path against a pattern that may have `**`."""
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines([f"/{pattern}"]).match_file


def _read(file: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    patterns = []
    for line in file.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines():
        with contextlib.suppress(ValueError):  # In Git a malformed pattern matches nothing.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)
