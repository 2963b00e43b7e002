"""Draws the speeds of the engines suite as SVG, from the JSON files of one or more runs.

Runs of the same model and bits are merged, and a later file overrides an earlier one.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from bench.machine import Ceiling
from bench.markdown import figure
from bench.workload import Case, Costs

COLUMNS = 3
NAME_WIDTH, BAR_WIDTH, PANEL_WIDTH, LINE = 86, 130, 272, 17
# Middle tones, which can be read on white and on black.
INK, OURS, PEERS = "#778089", "#2f81f7", "#a0a8b0"


@dataclass
class Panel:
    ceiling: float = 0
    speeds: dict[str, list[float]] = field(default_factory=dict)  # of each run, by engine


Sections = dict[str, dict[str, Panel]]  # by heading and title of the case


def read(paths: Iterable[Path], cases: list[str] | None) -> Sections:
    sections: Sections = {}
    for path in paths:
        record = json.loads(path.read_bytes())
        if record["format"] < 2 or not (run := record["suites"].get("engines")):
            raise ValueError(f"{path} holds no run of this engines suite")
        costs = Costs(**run["costs"])
        ceilings = {name: Ceiling(**fields) for name, fields in record["ceilings"].items()}
        model = Path(run["model"]).name
        panels = sections.setdefault(f"{model}, {run['layers']} layers, {costs.bits}-bit peers", {})
        for engine, measurements in run["measurements"].items():
            for found in measurements.values():
                case = Case(**found["case"])
                if case.kind != "start" and (cases is None or case.name in cases):
                    panel = panels.setdefault(case.title, Panel())
                    panel.ceiling = max(panel.ceiling, costs.top_speed(case, ceilings))
                    panel.speeds[engine] = [case.timed_tokens / seconds for seconds in found["seconds"]]
    return {heading: panels for heading, panels in sections.items() if panels}


def median_speed(speeds: list[float]) -> float:
    """The speed at the median time, as in the tables."""
    return 1 / statistics.median(1 / speed for speed in speeds)


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(words)}</text>'


def draw_panel(title: str, panel: Panel) -> Iterator[str]:
    scale = BAR_WIDTH / max(panel.ceiling, *map(max, panel.speeds.values()))
    yield text(0, LINE, title.capitalize(), ' font-weight="600"')
    fastest_first = sorted(panel.speeds.items(), key=lambda item: -median_speed(item[1]))
    for row, (engine, speeds) in enumerate([("ceiling", [panel.ceiling]), *fastest_first], start=2):
        y, median = row * LINE, median_speed(speeds)
        low, high = (NAME_WIDTH + scale * pick(speeds) for pick in (min, max))
        paint = {"farspan": f'fill="{OURS}"', "ceiling": f'fill="none" stroke="{PEERS}"'}.get(
            engine, f'fill="{PEERS}"'
        )
        yield text(0, y, engine, f' fill="{OURS}" font-weight="600"' if engine == "farspan" else "")
        yield f'<rect x="{NAME_WIDTH}" y="{y - 10}" width="{scale * median:.1f}" height="11" rx="2" {paint}/>'
        if len(speeds) > 1:
            yield f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="{INK}" stroke-width="1.5"/>'
        yield text(high + 5, y, figure(median))


def draw(sections: Sections) -> str:
    parts, y = [], 0
    for heading, panels in sections.items():
        parts.append(text(0, y := y + LINE, heading, ' font-size="14" font-weight="600"'))
        items = list(panels.items())
        for row in (items[first : first + COLUMNS] for first in range(0, len(items), COLUMNS)):
            for column, (title, panel) in enumerate(row):
                place = f"translate({column * PANEL_WIDTH} {y + 4})"
                parts += [f'<g transform="{place}">', *draw_panel(title, panel), "</g>"]
            y += LINE * (3 + max(len(panel.speeds) for _, panel in row))
    caption = "Tokens a second. Bars are medians, and lines span the runs."
    width, height = PANEL_WIDTH * min(COLUMNS, max(2, *map(len, sections.values()))), y + LINE + 6
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img" '
        f'viewBox="0 0 {width} {height}" font-family="system-ui, sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join([head, f"<title>{caption}</title>", *parts, text(0, y + LINE, caption), "</svg>"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--cases", nargs="+", help="draw only these, such as prefill-short")
    arguments = parser.parse_args()
    try:
        sections = read(arguments.files, arguments.cases)
    except (OSError, ValueError) as error:
        sys.exit(f"chart: {error}")
    if not sections:
        sys.exit("chart: the files hold none of these cases")
    print(draw(sections))


if __name__ == "__main__":
    main()
