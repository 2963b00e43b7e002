"""The page of `diff` and `check`."""

import itertools
import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from farspan._inspect.pages.heat_map import LABEL_HEIGHT, WIDTH, HeatMap, Label, LogScale, Row, spaced
from farspan._inspect.pages.render import write_page

Tap = dict[str, Any]

_STAGE = re.compile(r"layers\.(\d+)\..+|logits", re.DOTALL)
_NAMED_ROW_HEIGHT = 16
_MAX_NAMED_ROWS = 36
_OVERVIEW_HEIGHT = 520
_CLOSE_UP_BEFORE, _CLOSE_UP_AFTER = 5, 8
_MAX_TICKS = 9


@dataclass
class Figure:
    taps: Sequence[Tap]  # one for each row
    map: HeatMap
    mark: tuple[int, int, int] | None  # the first divergence: its row, and the edges of its cell


def write_report_page(path: str | os.PathLike[str], title: str, verdict: str, report: dict[str, Any]) -> None:
    taps = [tap | {"index": index} for index, tap in enumerate(report["taps"])]
    stages = [tap for tap in taps if _has_token_rows(tap, len(report["positions"]))]
    others = [tap for tap in taps if not _has_token_rows(tap, len(report["positions"]))]
    first = next((tap for tap in taps if tap["parts_at"]), None)
    scale = _scale(taps)
    positions = report["positions"] or range(max(map(_rows_of, stages), default=0))

    close_up = None
    if len(stages) > _MAX_NAMED_ROWS and first in stages:
        at = stages.index(first)
        near = stages[max(at - _CLOSE_UP_BEFORE, 0) : at + _CLOSE_UP_AFTER + 1]
        close_up = _by_position(near, first, positions, scale)
    write_page(
        path,
        "report.html",
        title=title,
        verdict=verdict,
        notes=report["notes"],
        taps=taps,
        table_rows=report["table_rows"],
        is_unclear=report["verdict"] == "unclear",
        first=first,
        scale=scale,
        in_order=all(after == before + 1 for before, after in itertools.pairwise(positions)),
        overview=_by_position(stages, first, positions, scale) if stages else None,
        close_up=close_up,
        others=_by_row(others, first, scale) if others else None,
    )


def _has_token_rows(tap: Tap, tokens: int) -> bool:
    """A weight or a kernel's output has no row for each token. `tokens` is 0 if the report lists none."""
    fits = tokens == 0 or _rows_of(tap) - tap["profile_rows"] < tokens
    return fits and _STAGE.fullmatch(tap["tap"]) is not None


def _scale(taps: Sequence[Tap]) -> LogScale:
    """The scale always ends at 1, so that mere rounding never looks like the worst there is."""
    errors = sorted(error for tap in taps for error in tap["profile"] if 0 < error < math.inf)
    small = errors[len(errors) // 20] if errors else 1
    return LogScale(min(max(math.floor(math.log10(small)), -8), -3), 0)


def _by_position(taps: Sequence[Tap], first: Tap | None, positions: Sequence[int], scale: LogScale) -> Figure:
    rows = [_row(tap, len(positions)) for tap in taps]
    if len(taps) <= _MAX_NAMED_ROWS:
        height, labels = _NAMED_ROW_HEIGHT, _names(taps)
    else:
        height = max(_OVERVIEW_HEIGHT // len(taps), 1)
        labels = _layers(taps, height)
    heat_map = HeatMap(rows, height, scale, labels, _ticks(positions))
    return Figure(taps, heat_map, _mark(taps, rows, first, positions))


def _by_row(taps: Sequence[Tap], first: Tap | None, scale: LogScale) -> Figure:
    rows = [_row(tap, _rows_of(tap)) for tap in taps]
    heat_map = HeatMap(rows, _NAMED_ROW_HEIGHT, scale, _names(taps), [(0, "first row"), (WIDTH, "last row")])
    return Figure(taps, heat_map, _mark(taps, rows, first, []))


def _rows_of(tap: Tap) -> int:
    """The tap's number of rows, rounded up to whole cells."""
    return len(tap["profile"]) * int(tap["profile_rows"])


def _row(tap: Tap, tokens: int) -> Row:
    ends = range(0, _rows_of(tap) + 1, tap["profile_rows"])
    return [min(end, tokens) * WIDTH // tokens for end in ends], tap["profile"]


def _mark(
    taps: Sequence[Tap], rows: Sequence[Row], first: Tap | None, positions: Sequence[int]
) -> tuple[int, int, int] | None:
    if first is None or first not in taps:
        return None
    row = taps.index(first)
    edges, errors = rows[row]
    position = first["parts_at"]["position"]
    # Several requests may have that position.
    tokens = [token for token, at in enumerate(positions) if at == position] or [position]
    cells = [min(token // first["profile_rows"], len(errors) - 1) for token in tokens]
    cell = max(cells, key=lambda cell: -1 if math.isnan(errors[cell]) else errors[cell])
    return row, edges[cell], edges[cell + 1]


def _names(taps: Sequence[Tap]) -> list[Label]:
    return [((row + 0.5) * _NAMED_ROW_HEIGHT, tap["tap"]) for row, tap in enumerate(taps)]


def _layers(taps: Sequence[Tap], row_height: int) -> list[Label]:
    names = [
        _STAGE.sub(lambda stage: f"layer {stage[1]}" if stage[1] else stage[0], tap["tap"]) for tap in taps
    ]
    labels = []
    end = 0
    for name, stages in itertools.groupby(names):
        start, end = end, end + len(list(stages))
        labels.append(((start + end) / 2 * row_height, name))
    return spaced(labels, LABEL_HEIGHT)


def _ticks(positions: Sequence[int]) -> list[Label]:
    strides = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    stride = next(stride for stride in strides if len(positions) <= _MAX_TICKS * stride)
    tokens = range(0, len(positions), stride)
    return [((token + 0.5) * WIDTH / len(positions), f"{positions[token]:,}") for token in tokens]
