"""What Git would ignore in a folder."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# pathspec also matches a path by its parents, which Git does not. With this mark at the end of a pattern and
# of a path, only the path's last name can match.
_END = "\0"


@dataclass(frozen=True)
class _Rule:
    matches: Callable[[str], bool]
    is_exception: bool
    is_for_folders: bool


@dataclass(frozen=True)
class IgnoreRules:
    """The rules that hold in one folder."""

    # Each file of patterns, with the way from its folder to this one. The last that matches decides.
    _files: tuple[tuple[list[_Rule], str], ...] = ()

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
                *((rules, f"{way}{path.name}/") for rules, way in inherited),
                *((_read(file), "") for file in own if file.is_file()),
            )
        )

    def ignores(self, name: str, *, is_folder: bool) -> bool:
        for rules, way in reversed(self._files):
            for rule in reversed(rules):
                if (is_folder or not rule.is_for_folders) and rule.matches(way + name + _END):
                    return not rule.is_exception
        return False


def matcher(pattern: str) -> Callable[[str], bool]:
    """Tests a relative path against a pattern in Git's syntax."""
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines([pattern]).match_file


def _read(file: Path) -> list[_Rule]:
    rules = []
    for line in file.read_text(encoding="utf-8-sig", errors="surrogateescape").split("\n"):
        line = line.rstrip(" ") + " " * line.rstrip(" ").endswith("\\")
        pattern = line.removeprefix("!").removesuffix("/")
        if pattern and not line.startswith("#"):
            last = "/*" * pattern.endswith("/**") + _END
            with contextlib.suppress(ValueError, re.error):  # In Git a malformed pattern matches nothing.
                rules.append(_Rule(matcher(pattern + last), line.startswith("!"), line.endswith("/")))
    return rules
