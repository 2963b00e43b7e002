"""The page of `needle`."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from farspan._inspect.pages.heat_map import LABEL_HEIGHT, WIDTH, HeatMap, LogScale, spaced
from farspan._inspect.pages.render import write_page

_SCALE = LogScale(-1, 3)  # of attention, in multiples of an even spread
_NAMED_SPAN_WIDTH = 5  # in spans of filler
_MAP_HEIGHT = 280
_TICK_GAP = 60


@dataclass
class Span:
    role: str  # "first", "needle", "question", "answer", or "filler"
    start: int
    end: int
    excerpt: str
    even_fraction: float  # the attention that it would get if each token attended evenly to all before it


@dataclass
class Attention:
    """Where the model looked while it generated `tokens`. Heads are averaged."""

    spans: list[Span]
    layers: list[int]  # those that attend to tokens, which linear attention does not
    fractions: list[list[float]]  # [layers, spans], averaged over the tokens
    tokens: list[str]
    on_needle: list[float]  # [tokens], averaged over the layers


def write_needle_page(
    path: str | os.PathLike[str],
    model: str,
    value: str,
    grid: Sequence[Sequence[dict[str, Any]]],
    attention: Sequence[Attention],
) -> None:
    """`grid` is [lengths, depths], and `attention` has an entry for each of its trials, row by row."""
    trials = [trial | _figure(own) for trial, own in zip(itertools.chain(*grid), attention, strict=True)]
    write_page(
        path, "needle.html", model=model, value=value, trials=trials, depths=len(grid[0]), scale=_SCALE
    )


def _figure(attention: Attention) -> dict[str, Any]:
    """A long span gathers more by its length alone, so a cell shows its ratio to an even spread."""
    spans, layers = attention.spans, len(attention.fractions)
    ends = [0, *itertools.accumulate(1 if span.role == "filler" else _NAMED_SPAN_WIDTH for span in spans)]
    edges = [end * WIDTH // ends[-1] for end in ends]
    rows = [
        (edges, [fraction / span.even_fraction for fraction, span in zip(fractions, spans, strict=True)])
        for fractions in attention.fractions
    ]
    height = min(max(_MAP_HEIGHT // layers, 4), 24)
    names = (((row + 0.5) * height, f"layer {layer}") for row, layer in enumerate(attention.layers))
    named_first = sorted(range(len(spans)), key=lambda index: spans[index].role == "filler")
    ticks = spaced(((edges[index], f"{spans[index].start:,}") for index in named_first), _TICK_GAP)
    return {
        "attention": attention,
        "map": HeatMap(rows, height, _SCALE, spaced(names, LABEL_HEIGHT), ticks),
        "edges": edges,
        "needle": [span.role for span in spans].index("needle"),
        "span_fractions": [sum(fractions) / layers for fractions in zip(*attention.fractions, strict=True)],
    }
