"""Lists, refreshes or clears what a --kv-dir holds. Engines may be running.

`refresh` computes again what an earlier release stored for MODEL; give it the flags of the engine.
It can be interrupted and run again. `clear` removes only what Farspan wrote.
"""

import argparse
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from farspan import _checks, _core
from farspan._options import engine_options
from farspan._progress import Progress, Speeds
from farspan._sizes import format_size
from farspan._sources import find_model_for
from farspan.cli import _flags
from farspan.cli._model import (
    ENGINE_FLAGS,
    TEXT_FLAGS,
    add_model_arguments,
    hide_downloads_if_quiet,
    interruptible_load,
)
from farspan.cli._output import print_json, print_table

_PREFIXES_SHOWN = 10
_SOME_ARE_LEFT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "refresh", "clear"])
    parser.add_argument("folder", metavar="DIR", help="what was given as --kv-dir")
    add_model_arguments(parser, optional=True)


def run(arguments: argparse.Namespace) -> int:
    folder = _checks.path("DIR", arguments.folder)
    if arguments.action == "refresh":
        return _refresh(folder, arguments)
    unused = [_flags.spell(keyword) for keyword in _flags.given(arguments, ENGINE_FLAGS)]
    if arguments.model is not None or unused:
        given = unused[0] if unused else "MODEL"
        raise ValueError(f"{given} is for `cache refresh`; `cache {arguments.action}` acts on all of DIR")
    act = _list if arguments.action == "list" else _clear
    act(folder, as_json=arguments.json)
    return 0


def _list(folder: Path, *, as_json: bool) -> None:
    models = _core.list_cache(folder)
    if as_json:
        print_json({"models": models})
        return
    for model in models:
        _print_model(model)
    print(f"{format_size(sum(model['bytes'] for model in models))} in all")
    if any(model["outdated"] for model in models):
        print("`farspan cache refresh DIR MODEL` computes outdated entries again, for this release.")


def _describe(model: dict[str, Any]) -> str:
    size = f"{format_size(model['bytes'])} in {model['files']:,} files"
    if not model["key"]:
        return f"Unfinished, damaged or of another version: {size}"
    label = "".join(letter if letter.isprintable() else "?" for letter in model["label"])
    state = ", outdated" if model["outdated"] else ""
    return f"{label}, key {model['key'][:8]}{state}: {model['tokens']:,} tokens, {size}"


def _print_model(model: dict[str, Any]) -> None:
    print(_describe(model))
    if not model["key"]:
        print()
        return
    rows = [["prefix, in tokens", "last used"]]
    for prefix in model["prefixes"][:_PREFIXES_SHOWN]:
        rows.append(
            [f"{prefix['tokens']:,}", time.strftime("%Y-%m-%d %H:%M", time.localtime(prefix["last_used"]))]
        )
    print_table(rows)
    older = len(model["prefixes"]) - _PREFIXES_SHOWN
    print(f"and {older:,} older ones, which --json lists\n" if older > 0 else "")


class _RefreshProgress:
    """Opens its bar at the first report, when the model has been loaded and the total is known."""

    def __init__(self, loading: ExitStack, *, shown: bool) -> None:
        self._loading = loading
        self._shown = shown
        self._bar: Progress | None = None
        self._done = 0
        self._start = 0.0

    def __call__(self, done: int, total: int) -> None:
        if self._bar is None:
            self._loading.close()
            self._start = time.monotonic()
            self._bar = Progress(prompt_tokens=total, requests=1, show_prefill=self._shown, show_decode=False)
        speeds = Speeds(prefill_tokens=done, prefill_seconds=time.monotonic() - self._start)
        self._bar.advance(speeds, prompt_tokens=done - self._done, generated_tokens=0, finished=0)
        self._done = done

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _refresh(folder: Path, arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        raise ValueError("`cache refresh` needs a MODEL after DIR, and the flags that its engine runs with")
    keywords = _flags.given(arguments, ENGINE_FLAGS)
    revision = keywords.pop("revision", None)
    for keyword in TEXT_FLAGS:  # The engine's flags are taken whole, but the cache holds ids and no text.
        keywords.pop(keyword, None)
    if _checks.path("--kv-dir", keywords.setdefault("kv_dir", folder)).resolve() != folder.resolve():
        raise ValueError(f"--kv-dir must be DIR, {folder}, or be left out; got {keywords['kv_dir']}")
    options = engine_options(**keywords)
    _core.list_cache(folder)  # a wrong DIR is refused before a download
    hide_downloads_if_quiet(arguments)
    model = find_model_for(options, arguments.model, revision)
    with ExitStack() as loading, closing(_RefreshProgress(loading, shown=not arguments.quiet)) as progress:
        loading.enter_context(interruptible_load(options.tensor_parallel_size))
        refreshed = _core.refresh_cache(model, options, progress)
    if arguments.json:
        print_json(refreshed)
    else:
        _print_refreshed(refreshed)
    return _SOME_ARE_LEFT if refreshed["failures"] else 0


def _print_refreshed(refreshed: dict[str, Any]) -> None:
    if refreshed["tokens"] or refreshed["failures"]:
        removed = f"{refreshed['files_removed']:,} old files, {format_size(refreshed['bytes_removed'])}"
        print(f"Refreshed {refreshed['tokens']:,} tokens, and removed {removed}.")
    else:
        print("There is nothing to refresh for this model with these flags.")
    for failure in refreshed["failures"]:
        print(f"Failed: {failure}")
    for model in refreshed["others"]:
        print(f"Left alone: {_describe(model)}")
    if any(model["outdated"] for model in refreshed["others"]):
        print("To refresh an outdated one, give its model and flags, on a processor of its kind.")


def _clear(folder: Path, *, as_json: bool) -> None:
    cleared = _core.clear_cache(folder)
    if as_json:
        print_json(cleared)
        return
    print(f"Removed {cleared['files']:,} files, {format_size(cleared['bytes'])}.")
    if cleared["files_kept"]:
        print(f"Kept {cleared['files_kept']:,} that are in use.")
