"""Writes the kernels' test cases, each as NAME.inputs.safetensors and NAME.expected.safetensors.
`farspan diff NAME.expected.safetensors YOURS.safetensors` then judges a port's result."""

import argparse
from fnmatch import fnmatchcase

from farspan import _checks
from farspan._inspect.vectors import CASES, Case
from farspan._sizes import format_size
from farspan.cli._output import print_json, print_note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", nargs="?", help="where to write them")
    add("--cases", action="append", metavar="GLOB,...", help="such as 'mla*-h8-bf16,merge*'; default: all")
    add("--list", action="store_true", help="name the cases and write nothing")


def run(arguments: argparse.Namespace) -> int:
    cases = _matching(_checks.text("--cases", ",".join(arguments.cases or ["*"])))
    listed = [{"name": case.name, "op": case.op, "dtype": case.dtype} for case in cases]
    if arguments.list:
        if arguments.json:
            print_json({"cases": listed})
        else:
            print(*(case.name for case in cases), sep="\n")
        return 0

    if arguments.folder is None:
        raise ValueError("give the DIR to write to, or --list")
    folder = _checks.path("DIR", arguments.folder)
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"DIR must be a folder, got the file {folder}")
    folder.mkdir(parents=True, exist_ok=True)
    for case in cases:
        case.check_paths(folder)
    size = 0
    for done, case in enumerate(cases):
        print_note(arguments, f"{done + 1}/{len(cases)} {case.name}")
        size += sum(path.stat().st_size for path in case.write(folder))
    if arguments.json:
        print_json({"folder": arguments.folder, "bytes": size, "cases": listed})
    print_note(arguments, f"Wrote {2 * len(cases)} files, {format_size(size)}, to {arguments.folder}")
    return 0


def _matching(pattern: str) -> list[Case]:
    globs = [glob.strip() for glob in pattern.split(",")]
    for glob in globs:
        if not any(fnmatchcase(case.name, glob) for case in CASES):
            raise ValueError(f"--cases: no case matches {glob!r}; --list names them all")
    return [case for case in CASES if any(fnmatchcase(case.name, glob) for glob in globs)]
