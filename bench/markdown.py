"""How figures and tables are written."""

import statistics
from collections.abc import Callable, Iterable


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def with_range(seconds: list[float], convert: Callable[[float], float]) -> str:
    """The median of some times and their range, each converted to the unit that is shown."""
    median = figure(convert(statistics.median(seconds)))
    low, high = (figure(pick(map(convert, seconds))) for pick in (min, max))
    return f"{median} (one run)" if len(seconds) == 1 else f"{median} ({low} to {high})"


def table(rows: Iterable[list[str]]) -> str:
    """The first row is the head."""
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])
