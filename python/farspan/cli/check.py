"""On a raw folder, computes each stage again from the one before it, and names the wrong op.
On a model, compares each of its taps with transformers. Exits with 1 if a stage is wrong."""

import argparse
import importlib.util
import random
import tempfile
from pathlib import Path

from farspan import _checks, _core
from farspan._sources import looks_like_model
from farspan.cli import _flags
from farspan.cli._findings import Report, add_report_arguments, show_report
from farspan.cli._output import print_note
from farspan.cli._tracing import TRACE_FLAGS, TRACING_ENGINE_FLAGS, given_input, prepare_trace, token_ids

_DEFAULT_TOKENS = 160  # past V4's window, and its largest ratio


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a raw folder, or a model as `run` takes it")
    add_report_arguments(parser)
    _flags.add(parser, f"what to run a model on; by default, {_DEFAULT_TOKENS} random tokens", TRACE_FLAGS)
    _flags.add(parser, "engine", TRACING_ENGINE_FLAGS)


def run(arguments: argparse.Namespace) -> int:
    path = _checks.path("PATH", arguments.path)
    is_model = looks_like_model(str(path))
    if path.is_file() and not is_model:
        raise ValueError(
            f"{path} is a file; `check` takes a raw folder or a model, and `diff` compares traces"
        )
    if (path.is_dir() and not is_model) or (path / "shape.txt").exists():
        return show_report(
            arguments, _check_raw(arguments, path), f"{arguments.path}, each stage against its own inputs"
        )
    return show_report(
        arguments, _check_model(arguments), f"{arguments.path} in Farspan against transformers"
    )


def _check_raw(arguments: argparse.Namespace, folder: Path) -> Report:
    given = _flags.given(arguments, TRACE_FLAGS | TRACING_ENGINE_FLAGS)
    start_position = given.pop("start_position", None)
    given.pop("no_stdin", None)  # a raw folder takes no text
    if given:
        raise ValueError(f"{_flags.spell(next(iter(given)))} is for a model, and {folder} has no config.json")
    return _core.check_raw(folder, start_position, arguments.partial)


def _require_dequantiser(path: Path) -> None:
    if not importlib.util.find_spec("gguf"):
        raise OSError("checking a GGUF file needs the gguf package: pip install 'farspan[check]'")
    from farspan._inspect.transformers_trace.dequantised import require_family
    from farspan._inspect.transformers_trace.loading import read_config

    require_family(path, read_config(path, {})["model_type"])


def _check_model(arguments: argparse.Namespace) -> Report:
    if not all(map(importlib.util.find_spec, ["torch", "transformers"])):
        raise OSError("checking a model needs PyTorch and transformers: pip install 'farspan[check]'")
    given = given_input(arguments)
    ours = prepare_trace(arguments, arguments.path, whole=True)
    if ours.path.is_file():
        _require_dequantiser(ours.path)
    else:
        from farspan._inspect.transformers_trace.loading import refuse_packed

        refuse_packed(ours.path)
    if given is None:
        given = random.Random(0).choices(range(ours.scope["vocab_size"]), k=_DEFAULT_TOKENS)
    tokens = token_ids(arguments, given, ours.path)

    with tempfile.TemporaryDirectory() as scratch:
        own, theirs = Path(scratch, "farspan"), Path(scratch, "transformers")
        ours.write(tokens, own, quiet=arguments.quiet)
        print_note(arguments, "Running transformers in float32")
        from farspan._inspect.transformers_trace import trace_transformers

        trace_transformers(
            ours.path,
            tokens,
            theirs,
            taps=ours.scope["taps"],
            hf_overrides=getattr(arguments, "hf_overrides", None),
            start_position=ours.options.start_position,
        )
        report = _core.diff(theirs, own, None, "", False)
    report["notes"] = [note.replace(f"{scratch}/", "") for note in report["notes"]]
    return report
