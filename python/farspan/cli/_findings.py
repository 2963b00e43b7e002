"""Shows what `diff` and `check` find."""

import argparse
import math
from typing import Any

from farspan.cli._html import add_html_argument
from farspan.cli._output import print_json, print_table

Report = dict[str, Any]

_FOR_THE_PAGE = ("profile", "profile_rows")
_INHERITED_ROWS = 4  # rows that are shown after the last stage with a verdict of its own


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add_html_argument(parser, "the error by layer and position")
    parser.add_argument("--partial", action="store_true", help="let a raw folder lack some of its files")


def show_report(arguments: argparse.Namespace, report: Report, title: str) -> int:
    """Returns the exit status."""
    first = next((tap for tap in report["taps"] if tap["parts_at"]), None)
    report["first_divergence"] = first and {"tap": first["tap"], **first["parts_at"], "cause": first["cause"]}
    doubted = any(tap["verdict"] == "unclear" for tap in report["taps"])
    report["verdict"] = first["verdict"] if first else "unclear" if doubted else "ok"
    judged = [row for row, tap in enumerate(report["taps"]) if tap["verdict"] != "inherited"]
    report["table_rows"] = judged[-1] + 1 + _INHERITED_ROWS
    if arguments.json:
        taps = [
            {key: item for key, item in tap.items() if key not in _FOR_THE_PAGE} for tap in report["taps"]
        ]
        keys = ("verdict", "first_divergence", "precision", "uncompared", "notes")
        print_json({"agree": first is None, **{key: report[key] for key in keys}, "taps": taps})
    else:
        _print_report(report)
    if arguments.html is not None:
        from farspan._inspect.pages import write_report_page  # Jinja is slow to import

        write_report_page(arguments.html, title, verdict(report), report)
    return 0 if first is None else 1


def verdict(report: Report) -> str:
    rounding = f"the rounding of {report['precision']}"
    if first := report["first_divergence"]:
        why = "where neither side is finite" if report["verdict"] == "not finite" else f"beyond {rounding}"
        return f"First divergence: {first['tap']}, at {describe_place(first)}, {why}."
    count = len(report["taps"])
    rest = f" Another {report['uncompared']:,} could not be compared." if report["uncompared"] else ""
    if unclear := [tap["tap"] for tap in report["taps"] if tap["verdict"] == "unclear"]:
        return (
            f"No divergence beyond {rounding} was found, but {len(unclear):,} of {count:,} compared stages "
            f"cannot be judged, first {unclear[0]}.{rest}"
        )
    return f"All {count:,} compared stages agree within {rounding}.{rest}"


def describe_place(place: dict[str, Any]) -> str:
    parts = [f"request {place['request']}"] if place["request"] else []
    return ", ".join(
        parts
        + [f"{key} {place[key]}" for key in ("position", "head", "channel") if place.get(key) is not None]
    )


def _print_report(report: Report) -> None:
    heading = ["tap", "rel. L2", "max error", "at pos:head:chan", "of peak", "mean error", "NaNs", ""]
    print_table([heading, *map(_row, report["taps"][: report["table_rows"]])])
    if rest := report["taps"][report["table_rows"] :]:
        print(f"... and {len(rest):,} more, all inherited; --json and --html have them")
    print()
    for note in report["notes"]:
        print(f"Note: {_printable(note)}")
    print(_printable(verdict(report)))
    for tap in report["taps"]:
        if tap["cause"]:
            print(f"Likely cause in {tap['tap']}: {tap['cause']}.")


def _row(tap: dict[str, Any]) -> list[str]:
    mark = tap["verdict"].upper() if tap["parts_at"] else tap["verdict"]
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
