"""Parses a command's arguments, so that none of them is lost."""

import argparse
from typing import Any, NoReturn

from farspan.cli._input import names_a_file
from farspan.cli._output import print_note

_NO_FLAG = "\0"  # no argument of a process can hold it
_FILE_FLAGS = ("-f", "--file")
# The metavars of flags whose repeated value may be meant as an addition, and so must not replace the first.
_CONTENT = ("TEXT", "PATTERN", "GLOB,...", "KEY", "JSON")


class Parser(argparse.ArgumentParser):
    """Raises ValueError for a bad argument.

    A repeated list or JSON object adds up, and repeated text is refused. A repeated setting replaces the
    earlier one, as aliases and wrappers expect, and a line says so.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _Store)
        self.replaced: list[str] = []

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message.replace(_NO_FLAG, '')} (see `{self.prog} --help`)")

    def parse(self, argv: list[str]) -> argparse.Namespace:
        """argparse mishandles "--" among intermixed arguments, so the words after it go through marked."""
        end = argv.index("--") if "--" in argv else len(argv)
        marked = [_NO_FLAG + word for word in argv[end + 1 :]]
        arguments = self.parse_intermixed_args([*_flag_each_file(argv[:end]), *marked])
        for name, value in vars(arguments).items():
            if isinstance(value, str):
                setattr(arguments, name, value.removeprefix(_NO_FLAG))
        for flag in dict.fromkeys(self.replaced):
            print_note(arguments, f"farspan: {flag} is given more than once, and the last one counts")
        return arguments


class _Store(argparse.Action):
    _is_given = False

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        if self._is_given and self.option_strings:
            values = self._combine(parser, getattr(namespace, self.dest), values)
        self._is_given = True
        setattr(namespace, self.dest, values)

    def _combine(self, parser: Parser, earlier: object, later: object) -> object:
        if isinstance(earlier, list) and isinstance(later, list):
            return earlier + later
        if isinstance(earlier, dict) and isinstance(later, dict):
            if keys := [key for key in earlier if earlier[key] != later.get(key, earlier[key])]:
                raise argparse.ArgumentError(self, f"{keys[0]} is given twice, with different values")
            return earlier | later
        if earlier != later:
            if self.metavar in _CONTENT or self.dest == "doc":
                raise argparse.ArgumentError(self, "given twice, with different values; give it once")
            parser.replaced.append(self.option_strings[-1])
        return later


class Switch(argparse.BooleanOptionalAction):
    """--NAME or --no-NAME."""

    _spelling: str | None = None

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: str | None = None
    ) -> None:
        if self._spelling not in (None, option_string):
            parser.replaced.append(self.option_strings[0])
        self._spelling = option_string
        super().__call__(parser, namespace, values, option_string)


def _flag_each_file(words: list[str]) -> list[str]:
    """Turns `-f a b`, as a shell expands a pattern, into `-f a --file=b`.

    argparse's own lists would also take the model or the prompt that follows.
    """
    flagged = []
    after_a_file = False
    for previous, word in zip(["", *words], words, strict=False):
        is_flag = word.startswith("-") and word != "-"
        if after_a_file and not is_flag and names_a_file(word):
            word = f"--file={word}"
        has_its_path = word.startswith(("--file=", "-f")) and word != "-f"
        after_a_file = has_its_path or previous in _FILE_FLAGS
        flagged.append(word)
    return flagged
