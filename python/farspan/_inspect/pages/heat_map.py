"""The geometry of a heat map, in pixels. Its colours are in the style sheet."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

WIDTH = 768
SHADES = 17
LABEL_HEIGHT = 14

Label = tuple[float, str]  # where along an axis, and what
Row = tuple[Sequence[int], Sequence[float]]  # the edges of n cells, from 0 to WIDTH, and their n values


@dataclass(frozen=True)
class LogScale:
    """The first shade is centred on 10^low and the last on 10^high. They also take all that lies beyond."""

    low: int
    high: int

    def shade(self, value: float) -> str | None:
        """A CSS class, or None for NaN."""
        if math.isnan(value):
            return None
        if value == 0:
            return "zero"
        if math.isinf(value):
            return "infinite"
        level = round((math.log10(value) - self.low) / (self.high - self.low) * (SHADES - 1))
        return f"s{min(max(level, 0), SHADES - 1)}"


@dataclass
class HeatMap:
    rows: Sequence[Row]
    row_height: int
    scale: LogScale
    row_labels: Sequence[Label]
    column_labels: Sequence[Label]

    @property
    def height(self) -> int:
        return len(self.rows) * self.row_height

    def paths(self) -> dict[str, str]:
        """For each shade, its spans of cells as lines at y = row. An element for each cell would be slow."""
        lines = defaultdict(list)
        for y, (edges, values) in enumerate(self.rows):
            end = 0
            for shade, span in itertools.groupby(map(self.scale.shade, values)):
                start, end = end, end + len(list(span))
                if shade is not None:
                    lines[shade].append(f"M{edges[start]} {y}H{edges[end]}")
        return {shade: "".join(spans) for shade, spans in lines.items()}


def spaced(labels: Iterable[Label], gap: float) -> list[Label]:
    """Leaves out each label that is nearer than `gap` to one before it."""
    kept: list[Label] = []
    for at, text in labels:
        if all(abs(at - other) >= gap for other, _ in kept):
            kept.append((at, text))
    return kept
