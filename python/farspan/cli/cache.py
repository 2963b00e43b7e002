"""Lists or clears what a --kv-dir holds. Clearing removes only what Farspan wrote. Engines may be running."""

import argparse
import time
from pathlib import Path
from typing import Any

from farspan import _checks, _core
from farspan._sizes import format_size
from farspan.cli._output import print_json, print_table

_PREFIXES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "clear"])
    parser.add_argument("folder", metavar="DIR", help="what was given as --kv-dir")


def run(arguments: argparse.Namespace) -> int:
    act = _list if arguments.action == "list" else _clear
    act(_checks.path("DIR", arguments.folder), as_json=arguments.json)
    return 0


def _list(folder: Path, *, as_json: bool) -> None:
    models = _core.list_cache(folder)
    if as_json:
        print_json({"models": models})
        return
    for model in models:
        _print_model(model)
    print(f"{format_size(sum(model['bytes'] for model in models))} in all")


def _print_model(model: dict[str, Any]) -> None:
    size = f"{format_size(model['bytes'])} in {model['files']:,} files"
    if not model["key"]:
        print(f"Unfinished, damaged or of another version: {size}\n")
        return
    label = "".join(letter if letter.isprintable() else "?" for letter in model["label"])
    print(f"{label}, key {model['key'][:8]}: {model['tokens']:,} tokens, {size}")
    rows = [["prefix, in tokens", "last used"]]
    for prefix in model["prefixes"][:_PREFIXES_SHOWN]:
        rows.append(
            [f"{prefix['tokens']:,}", time.strftime("%Y-%m-%d %H:%M", time.localtime(prefix["last_used"]))]
        )
    print_table(rows)
    older = len(model["prefixes"]) - _PREFIXES_SHOWN
    print(f"and {older:,} older ones, which --json lists\n" if older > 0 else "")


def _clear(folder: Path, *, as_json: bool) -> None:
    cleared = _core.clear_cache(folder)
    if as_json:
        print_json(cleared)
        return
    print(f"Removed {cleared['files']:,} files, {format_size(cleared['bytes'])}.")
    if cleared["files_kept"]:
        print(f"Kept {cleared['files_kept']:,} that are in use.")
