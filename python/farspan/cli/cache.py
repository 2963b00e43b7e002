"""Lists, removes, refreshes or clears what a --kv-dir holds. Engines may be running.

DIR defaults to the folder of `farspan read`. `remove` takes one document, by its NAME or id, and all that was
asked about it. `refresh` computes again what an earlier release stored for MODEL; give it the flags of the
engine. It can be interrupted and run again. `clear` removes only what Farspan wrote, and leaves the documents
that have a name.
"""

import argparse
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from farspan import _checks, _core
from farspan._documents.inventory import Row, list_documents, remove_document
from farspan._documents.prefix import harmless
from farspan._documents.records import Record, Records, default_kv_dir
from farspan._documents.stored import find_conflict, refresh
from farspan._options import engine_options
from farspan._progress import Progress, Speeds
from farspan._sizes import format_size
from farspan._sources import find_model_for
from farspan.cli import _flags
from farspan.cli._model import ENGINE_FLAGS, TEXT_FLAGS, engine_keywords, interruptible_load, load_model
from farspan.cli._output import print_json
from farspan.cli._stored import is_model_of, settings_in

_UNNAMED_SHOWN = 20
_SOME_ARE_LEFT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "remove", "refresh", "clear"])
    parser.add_argument("folder", metavar="DIR", nargs="?", help="what was given as --kv-dir")
    parser.add_argument("subject", metavar="NAME|MODEL", nargs="?", help="what to remove, or to refresh for")
    parser.add_argument("--all", action="store_true", help="with clear: remove the documents with a name too")
    _flags.add(parser, "engine, for refresh", ENGINE_FLAGS)


def run(arguments: argparse.Namespace) -> int:
    action, given = arguments.action, arguments.folder
    subject: str | None = arguments.subject
    if arguments.all and action != "clear":
        raise ValueError(f"--all is for `cache clear`, not `cache {action}`")
    # A lone word is the NAME or the MODEL, unless it is plainly a DIR.
    if subject is None and given and (action == "remove" or (action == "refresh" and not _is_kv_dir(given))):
        given, subject = None, given
    folder = _folder(given, getattr(arguments, "kv_dir", None))
    if action == "refresh":
        arguments.model, arguments.kv_dir = subject, folder
        return _refresh(folder, arguments)
    unused = [
        _flags.spell(keyword) for keyword in _flags.given(arguments, ENGINE_FLAGS) if keyword != "kv_dir"
    ]
    if unused or (subject is not None and action != "remove"):
        raise ValueError(f"{unused[0] if unused else 'MODEL'} is for `cache refresh`, not `cache {action}`")
    if action == "remove":
        return _remove(folder, subject, as_json=arguments.json)
    if action == "list":
        _list(folder, as_json=arguments.json)
    else:
        _clear(folder, documents_too=arguments.all, as_json=arguments.json)
    return 0


def _is_kv_dir(word: str) -> bool:
    return (_checks.path("DIR", word) / "farspan-kv").is_dir()


def _folder(given: str | None, kv_dir: str | None) -> Path:
    flagged = _checks.optional(_checks.path, "--kv-dir", kv_dir)
    if given is None:
        return flagged or default_kv_dir()
    folder = _checks.path("DIR", given)
    if flagged and flagged.resolve() != folder.resolve():
        raise ValueError(f"--kv-dir must be DIR, {folder}, or be left out; got {kv_dir}")
    return folder


def _is_unused(folder: Path) -> bool:
    """The default folder is made by the first `farspan read`. Any other that is missing is a mistake."""
    return folder == default_kv_dir() and not folder.exists()


def _list(folder: Path, *, as_json: bool) -> None:
    models, documents = ([], []) if _is_unused(folder) else (_core.list_cache(folder), list_documents(folder))
    outdated = {model["key"] for model in models if model["outdated"]}
    for document in documents:
        document["outdated"] = not outdated.isdisjoint(document["keys"])
    if as_json:
        print_json({"models": models, "documents": documents})
        return
    _print_documents(documents, {model["key"]: _model_name(model["label"]) for model in models})
    for model in models:
        print(_describe(model))
    print(f"{format_size(sum(model['bytes'] for model in models))} in all")
    if outdated:
        print("`farspan cache refresh DIR MODEL` computes outdated entries again, for this release.")


def _model_name(label: str) -> str:
    """The hub's cache has the model OWNER/NAME in the folder models--OWNER--NAME."""
    name = label.partition(" (")[0]
    return name.removeprefix("models--").replace("--", "/") if name.startswith("models--") else name


def _print_documents(documents: list[Row], labels: dict[str, str]) -> None:
    if not documents:
        return
    shown = documents[: sum(document["kept"] for document in documents) + _UNNAMED_SHOWN]
    has_models = len({labels[key] for document in shown for key in document["keys"] if key in labels}) > 1
    rows = [["name or id", "tokens", "size", "last used", "model" * has_models, "first words"]]
    for document in shown:
        model = next(filter(None, map(labels.get, document["keys"])), document["model"] or "")
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(document["last_used"]))
        name = f"{document['name'] or document['id']}{_remarks(document)}"
        file = f"{document['files'][0]}: " if document["files"] and not document["name"] else ""
        sizes = [f"{document['tokens']:,}", format_size(document["bytes"])]
        rows.append([name, *sizes, used, model * has_models, file + document["first_words"]])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>><<<", widths, strict=True) if width
        )
        print(harmless("  ".join(cells).rstrip()))
    older = len(documents) - len(shown)
    print(f"and {older:,} older ones, which --json lists\n" if older else "")


def _remarks(document: Row) -> str:
    done = 100 - -(-100 * document["missing_tokens"] // max(document["tokens"], 1))
    remarks = {
        f"{done}% read": document["missing_tokens"],
        "outdated": document["outdated"],
        f"{document['id']}, for an API key": document["for_api_key"],
        "kept, without a record": document["kept"] and document["name"] is None,
    }
    shown = "; ".join(remark for remark, applies in remarks.items() if applies)
    return f" ({shown})" if shown else ""


def _remove(folder: Path, name: str | None, *, as_json: bool) -> int:
    if name is None:
        raise ValueError("`cache remove` needs the NAME or the id of a document, as `cache list` shows it")
    if _is_unused(folder):
        raise Records(folder).unknown(name, [])
    removed = remove_document(folder, _checks.text("NAME", name))
    if as_json:
        print_json(removed)
    elif not removed["files_kept"]:
        print(harmless(f"Removed {name}: {_files(removed['files'])}, {format_size(removed['bytes'])}."))
    if others := ", ".join(map(repr, removed["also_in"])):
        print(f"farspan: a file of {name!r} is also stored, and stays, in {others}", file=sys.stderr)
    if not removed["files_kept"]:
        return 0
    print(
        f"farspan: {name!r} is not gone yet, since a running request uses {removed['files_kept']:,} of its "
        "files; run this again when that has ended",
        file=sys.stderr,
    )
    return _SOME_ARE_LEFT


def _files(count: int) -> str:
    return "1 file" if count == 1 else f"{count:,} files"


def _describe(model: dict[str, Any]) -> str:
    size = f"{format_size(model['bytes'])} in {_files(model['files'])}"
    if not model["key"]:
        return f"Unfinished, damaged or of another version: {size}"
    state = ", outdated" if model["outdated"] else ""
    return f"{harmless(model['label'])}, key {model['key'][:8]}{state}: {model['tokens']:,} tokens, {size}"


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
    _core.list_cache(folder)  # a wrong DIR is refused before a download
    keywords = engine_keywords(arguments)
    revision = keywords.pop("revision", None)
    for keyword in TEXT_FLAGS:  # The engine's flags are taken whole, but the cache holds ids and no text.
        keywords.pop(keyword, None)
    options = engine_options(**keywords)
    model = find_model_for(options, arguments.model, revision)
    with ExitStack() as loading, closing(_RefreshProgress(loading, shown=not arguments.quiet)) as progress:
        loading.enter_context(interruptible_load(options.tensor_parallel_size))
        refreshed = _core.refresh_cache(model, options, progress)
    refreshed["documents"] = []
    for record in Records(folder).all():
        if is_model_of(record, arguments) and not find_conflict(record, settings_in(arguments, record)):
            _refresh_document(record, keywords, arguments, refreshed)
    if arguments.json:
        print_json(refreshed)
    else:
        _print_refreshed(refreshed)
    return _SOME_ARE_LEFT if refreshed["failures"] else 0


def _refresh_document(
    record: Record, keywords: dict[str, Any], arguments: argparse.Namespace, refreshed: dict[str, Any]
) -> None:
    """A document with a name has its own flags, and its text. So it needs none of its old entries."""
    try:
        with load_model(arguments.model, keywords | record.options) as llm:
            tokens = refresh(llm, record, use_tqdm=not arguments.quiet)
    except (ValueError, OSError) as error:
        refreshed["failures"].append(f"{record.name!r} is left, since {error}")
        return
    refreshed["documents"].append({"name": record.name, "computed_tokens": tokens})
    rows = _core.list_documents(arguments.kv_dir)
    keys = {row["key"] for row in rows if row["id"] == record.id}
    refreshed["others"] = [model for model in refreshed["others"] if model["key"] not in keys]


def _print_refreshed(refreshed: dict[str, Any]) -> None:
    if refreshed["tokens"] or refreshed["failures"]:
        removed = f"{refreshed['files_removed']:,} old files, {format_size(refreshed['bytes_removed'])}"
        print(f"Refreshed {refreshed['tokens']:,} tokens, and removed {removed}.")
    elif not refreshed["documents"]:
        print("There is nothing to refresh for this model with these flags.")
    for document in refreshed["documents"]:
        tokens = document["computed_tokens"]
        print(
            harmless(document["name"]) + (f": computed {tokens:,} tokens." if tokens else " is up to date.")
        )
    for failure in refreshed["failures"]:
        print(f"Failed: {failure}")
    for model in refreshed["others"]:
        print(f"Left alone: {_describe(model)}")
    if any(model["outdated"] for model in refreshed["others"]):
        print("To refresh an outdated one, give its model and flags, on a processor of its kind.")


def _clear(folder: Path, *, documents_too: bool, as_json: bool) -> None:
    nothing = {"files": 0, "bytes": 0, "files_kept": 0}
    cleared = nothing if _is_unused(folder) else _core.clear_cache(folder, documents_too)
    cleared["documents_kept"] = len(Records(folder).ids())
    if as_json:
        print_json(cleared)
        return
    print(f"Removed {_files(cleared['files'])}, {format_size(cleared['bytes'])}.")
    if cleared["files_kept"]:
        print(f"Kept {cleared['files_kept']:,} that are in use.")
    if cleared["documents_kept"]:
        print(f"Kept the documents that have a name ({cleared['documents_kept']:,}); --all removes them too.")
