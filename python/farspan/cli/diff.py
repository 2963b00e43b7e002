"""Compares two traces or raw folders, stage by stage. Exits with 1 if they differ beyond rounding."""

import argparse

from farspan import _checks, _core
from farspan.cli._findings import add_report_arguments, show_report
from farspan.cli._values import index


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="the reference: a safetensors file or a raw folder")
    add("b", metavar="B", help="the one to compare with it")
    add("--layer", type=index, metavar="N", help="the only layer to compare, and so the one in a raw folder")
    add(
        "--precision",
        default="",
        metavar="TYPE",
        help="whose rounding to allow for: float32, 16-bit, float16, 12-bit, bfloat16, int8 or fp8",
    )
    add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    a, b = _checks.path("A", arguments.a), _checks.path("B", arguments.b)
    precision = _checks.text("--precision", arguments.precision)
    report = _core.diff(a, b, arguments.layer, precision, arguments.partial)
    return show_report(arguments, report, f"{arguments.b} against {arguments.a}")
