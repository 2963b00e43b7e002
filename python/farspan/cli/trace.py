"""Saves a model's intermediate values for some tokens, as a safetensors file or a raw folder."""

import argparse

from farspan import _checks
from farspan.cli import _flags
from farspan.cli._model import add_model_arguments
from farspan.cli._output import print_json, print_note
from farspan.cli._tracing import TRACE_FLAGS, TRACING_ENGINE_FLAGS, given_input, prepare_trace, token_ids


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, flags=TRACING_ENGINE_FLAGS)
    add = parser.add_argument
    add("-o", "--output", required=True, metavar="PATH", help="the file or folder to write")
    add(
        "--format",
        choices=["safetensors", "raw"],
        default="safetensors",
        help="raw is one layer's attention, as bare bfloat16 files",
    )
    _flags.add(parser, "what to trace", TRACE_FLAGS)


def run(arguments: argparse.Namespace) -> int:
    output = _checks.path("--output", arguments.output)
    raw = arguments.format == "raw"
    if raw and "taps" in arguments:
        raise ValueError("a raw folder has fixed stages, so --taps does not go with --format raw")
    if (given := given_input(arguments)) is None:
        raise ValueError("there is nothing to trace; give --prompt, --file or --tokens, or pipe text in")
    trace = prepare_trace(arguments, arguments.model, raw=raw, output=output)
    tokens = token_ids(arguments, given, trace.path)
    trace.write(tokens, output, quiet=arguments.quiet)

    taps = trace.scope["taps"]
    if arguments.json:
        print_json(
            {"output": arguments.output, "format": arguments.format, "tokens": len(tokens), "taps": taps}
        )
    print_note(arguments, f"Wrote {len(taps):,} taps of {len(tokens):,} tokens to {arguments.output}")
    return 0
