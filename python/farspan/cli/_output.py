"""Results go to standard output; progress, notes and errors to standard error."""

import argparse
import json
import math
import re
import sys
from collections.abc import Sequence

from farspan import Speeds
from farspan._progress import format_speed


def print_json(result: object) -> None:
    """Prints the result on one line."""
    print(json.dumps(_finite(result)), flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def print_note(arguments: argparse.Namespace, note: str) -> None:
    if not arguments.quiet:
        print(note, file=sys.stderr)


def print_error(error: Exception) -> None:
    if isinstance(error, MemoryError) and str(error) in ("", "std::bad_alloc"):
        message = "out of memory; lower --kv-memory or --max-num-batched-tokens, or use a smaller model"
    elif isinstance(error, OSError) and error.filename is not None:
        message = f"{error.filename}: {error.strerror}"
    else:
        # The engine suggests this option as Python spells it.
        message = re.sub(r"hf_overrides=(\{.*\})", r"--hf-overrides '\1'", str(error))
    print("farspan: error:", " ".join(message.splitlines()), file=sys.stderr)


def speed_fields(speeds: Speeds) -> dict[str, float | None]:
    return {"prefill_tokens_per_second": speeds.prefill, "decode_tokens_per_second": speeds.decode}


def describe_speeds(speeds: Speeds) -> str:
    return f"prefill {format_speed(speeds.prefill)}, decode {format_speed(speeds.decode)}"


def _finite(value: object) -> object:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
