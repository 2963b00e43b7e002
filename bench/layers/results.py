"""What the suite measured, and its tables."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.layers.cases import LAYERS, PHASES, STACKS
from bench.machine import Ceilings
from bench.markdown import figure, table

# Each part of a step is timed up to the tap that ends it.
PARTS = {"Indexer": "topk", "Attention": "attn_out", "Experts": "out"}


@dataclass
class Steps:
    """Farspan's steps. Each maps a tap to the seconds that passed since the tap before it."""

    stretches: list[dict[str, float]]

    def part(self, name: str) -> float:
        return statistics.median(step.get(PARTS[name], 0) for step in self.stretches)

    def without(self, *parts: str) -> float:
        left_out = {PARTS[name] for name in parts}
        return statistics.median(
            sum(seconds for tap, seconds in step.items() if tap not in left_out) for step in self.stretches
        )

    @property
    def median(self) -> float:
        return self.without()


@dataclass
class Trial:
    """The timing of transformers with one choice of settings."""

    phase: str
    depth: str
    settings: str
    seconds: list[float] = field(default_factory=list)
    limit: str = ""  # the limit of time or memory that it exceeded, if it has no seconds

    @property
    def median(self) -> float:
        return statistics.median(self.seconds) if self.seconds else math.inf


def fastest(trials: Iterable[Trial]) -> Trial | None:
    return min((trial for trial in trials if trial.seconds), key=lambda trial: trial.median, default=None)


@dataclass
class Case:
    layer: str
    phase: str
    depth: str
    steps: Steps
    trials: list[Trial] = field(default_factory=list)

    @property
    def cells(self) -> list[str]:
        return [f"{LAYERS[self.layer].title}, {self.phase}", self.depth]


@dataclass
class Stream:
    """Decode through a stack of layers."""

    stack: str
    steps: Steps
    bytes_read: dict[str, float]  # in a "Step", and in its "Experts"


def milliseconds(seconds: float) -> str:
    return figure(1e3 * seconds) if seconds else ""


@dataclass
class LayerResults:
    cases: list[Case] = field(default_factory=list)  # Within a layer and phase, depths rise.
    streams: list[Stream] = field(default_factory=list)
    peer_version: str = ""
    failures: list[str] = field(default_factory=list)
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        parts = []
        if self.cases:
            peer = f" transformers is {self.peer_version}." if self.peer_version else ""
            parts += [
                f"Layers: median milliseconds a step; a prefill has {PHASES['prefill']} tokens.{peer}",
                table(self.speed_rows()),
                "Farspan's steps by part. Growth is against the smallest depth. It leaves out the part that "
                "must grow: the indexer, or for HCA the attention.",
                table(self.part_rows()),
            ]
        if self.streams:
            parts += ["Decode from quantised weights.", table(self.bandwidth_rows(ceilings))]
        return "\n\n".join([*parts, *(f"Failed: {failure}." for failure in self.failures)])

    def speed_rows(self) -> Iterable[list[str]]:
        yield ["Case", "Depth", "Farspan", "transformers", "Its settings", "Ratio"]
        for case in self.cases:
            ours = case.steps.median
            if best := fastest(case.trials):
                peer = [milliseconds(best.median), best.settings, f"{figure(best.median / ours)}×"]
            else:
                peer = [f"cannot run: {case.trials[0].limit}" if case.trials else "not run", "", ""]
            yield [*case.cells, milliseconds(ours), *peer]

    def part_rows(self) -> Iterable[list[str]]:
        yield ["Case", "Depth", *PARTS, "The rest", "Growth"]
        shallowest: dict[tuple[str, str], Case] = {}
        for case in self.cases:
            first = shallowest.setdefault((case.layer, case.phase), case)
            growing = LAYERS[case.layer].growing_part
            growth = case.steps.without(growing) / first.steps.without(growing)
            seconds = [*map(case.steps.part, PARTS), case.steps.without(*PARTS)]
            yield [*case.cells, *map(milliseconds, seconds), "" if case is first else f"{growth:.2f}×"]

    def bandwidth_rows(self, ceilings: Ceilings) -> Iterable[list[str]]:
        yield ["Case", "MB read", "Milliseconds", "GB/s", "Share of bandwidth"]
        for stream in self.streams:
            for part, label, seconds in [
                ("Experts", f"{stream.stack.upper()} experts", stream.steps.part("Experts")),
                ("Step", "whole step", stream.steps.median),
            ]:
                rate = stream.bytes_read[part] / seconds
                fraction = rate / ceilings["memory"].per_second
                yield [
                    f"{STACKS[stream.stack].title}, {label}",
                    figure(stream.bytes_read[part] / 1e6),
                    milliseconds(seconds),
                    figure(rate / 1e9),
                    f"{fraction:.0%}",
                ]
