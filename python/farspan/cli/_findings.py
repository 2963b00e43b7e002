"""Shows what `diff` and `check` find."""

import argparse
import math
from typing import Any

from farspan.cli._html import add_html_argument
from farspan.cli._output import print_json, print_table

Report = dict[str, Any]

_FOR_THE_PAGE = ("profile", "profile_rows")


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add_html_argument(parser, "the error by layer and position")
    parser.add_argument("--partial", action="store_true", help="let a raw folder lack some of its files")


def show_report(arguments: argparse.Namespace, report: Report, title: str) -> int:
    """Returns the exit status."""
    first = next((tap for tap in report["taps"] if not tap["agrees"]), None)
    if shared := next((tap for tap in report["taps"] if tap["agrees"] and any(tap.get("nans", []))), None):
        report["notes"].append(f"both sides have NaN in the same places, first in {shared['tap']}")
    report["first_divergence"] = first and {"tap": first["tap"], **first["parts_at"], "cause": first["cause"]}
    if arguments.json:
        taps = [
            {key: item for key, item in tap.items() if key not in _FOR_THE_PAGE} for tap in report["taps"]
        ]
        summary = {key: report[key] for key in ("first_divergence", "precision", "notes")}
        print_json({"agree": first is None, **summary, "taps": taps})
    else:
        _print_report(report)
    if arguments.html is not None:
        from farspan._pages import write_report_page  # Jinja is slow to import

        write_report_page(arguments.html, title, verdict(report), report)
    return 0 if first is None else 1


def verdict(report: Report) -> str:
    if (first := report["first_divergence"]) is None:
        return (
            f"All {len(report['taps']):,} compared stages agree within the rounding of {report['precision']}."
        )
    where = f"{first['tap']}, at {describe_place(first)}"
    return f"First divergence: {where}, beyond the rounding of {report['precision']}."


def describe_place(place: dict[str, Any]) -> str:
    parts = [f"request {place['request']}"] if place["request"] else []
    return ", ".join(
        parts
        + [f"{key} {place[key]}" for key in ("position", "head", "channel") if place.get(key) is not None]
    )


def _print_report(report: Report) -> None:
    heading = ["tap", "rel. L2", "max error", "at pos:head:chan", "of peak", "mean error", "NaNs", ""]
    print_table([heading, *map(_row, report["taps"])])
    print()
    for note in report["notes"]:
        print(f"Note: {_printable(note)}")
    print(_printable(verdict(report)))
    for tap in report["taps"]:
        if tap["cause"]:
            print(f"Likely cause in {tap['tap']}: {tap['cause']}.")


def _row(tap: dict[str, Any]) -> list[str]:
    mark = "ok" if tap["agrees"] else "DIFFERS"
    if "overlap" in tap:
        overlap = math.floor(tap["overlap"] * 1e4) / 1e4  # so that 100% means all
        return [_printable(tap["tap"]), "", "", f"overlap {overlap:.2%}", "", "", "", mark]
    where = tap["max_error_at"]
    return [
        _printable(tap["tap"]),
        f"{tap['relative_l2']:.2e}",
        f"{tap['max_error']:.2e}",
        ":".join("-" if where[key] is None else str(where[key]) for key in ("position", "head", "channel")),
        f"{tap['error_over_peak']:.2e}",
        f"{tap['mean_error']:.2e}",
        "{}/{}".format(*tap["nans"]) if any(tap["nans"]) else "0",
        mark,
    ]


def _printable(text: str) -> str:
    """A tensor's name must not steer the terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]
