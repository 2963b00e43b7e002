"""What the suite measured, its goals, and its tables."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.layers.cases import DEPTHS, LAYERS, PHASES, STACKS
from bench.machine import Ceilings
from bench.markdown import figure, table

# By the tap at which their stretch ends.
PARTS = {"Indexer": "topk", "Attention": "attn_out", "Experts": "out"}
MAX_GROWTH = 1.1  # of what should not grow at all; the tenth is for noise
BANDWIDTH_GOAL = 0.6


def ratio_goal(depth: str) -> float:
    return 3 if DEPTHS[depth] >= DEPTHS["32K"] else 1.5


@dataclass
class Steps:
    """Farspan's, each as seconds by the tap at which a stretch ends."""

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
    """Of transformers."""

    phase: str
    depth: str
    settings: str
    seconds: list[float] = field(default_factory=list)
    limit: str = ""  # the one that it broke, if it has no seconds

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


def verdict(met: bool) -> str:
    return "yes" if met else "**no**"


@dataclass
class LayerResults:
    cases: list[Case] = field(default_factory=list)  # those of a layer and phase by rising depth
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
                "Farspan's steps by part. Growth is over the least depth, and leaves out the indexer, or in "
                f"HCA attention. Up to {MAX_GROWTH:g}× counts as none.",
                table(self.part_rows()),
            ]
        if self.streams:
            parts += ["Decode from quantised weights.", table(self.bandwidth_rows(ceilings))]
        return "\n\n".join([*parts, *(f"Failed: {failure}." for failure in self.failures)])

    def speed_rows(self) -> Iterable[list[str]]:
        yield ["Case", "Depth", "Farspan", "transformers", "Its settings", "Ratio", "Goal", "Met"]
        for case in self.cases:
            ours, goal = case.steps.median, ratio_goal(case.depth)
            if best := fastest(case.trials):
                ratio = best.median / ours
                peer = [milliseconds(best.median), best.settings, f"{figure(ratio)}×"]
                met = verdict(ratio >= goal)
            else:
                peer = [f"cannot run: {case.trials[0].limit}" if case.trials else "not run", "", ""]
                met = ""
            yield [*case.cells, milliseconds(ours), *peer, f"{goal:g}×", met]

    def part_rows(self) -> Iterable[list[str]]:
        yield ["Case", "Depth", *PARTS, "The rest", "Growth", "Met"]
        shallowest: dict[tuple[str, str], Case] = {}
        for case in self.cases:
            first = shallowest.setdefault((case.layer, case.phase), case)
            growing = LAYERS[case.layer].growing_part
            growth = case.steps.without(growing) / first.steps.without(growing)
            seconds = [*map(case.steps.part, PARTS), case.steps.without(*PARTS)]
            judged = ["", ""] if case is first else [f"{growth:.2f}×", verdict(growth <= MAX_GROWTH)]
            yield [*case.cells, *map(milliseconds, seconds), *judged]

    def bandwidth_rows(self, ceilings: Ceilings) -> Iterable[list[str]]:
        yield ["Case", "MB read", "Milliseconds", "GB/s", "Share of bandwidth", "Goal", "Met"]
        for stream in self.streams:
            for part, label, seconds in [
                ("Experts", f"{stream.stack.upper()} experts", stream.steps.part("Experts")),
                ("Step", "whole step", stream.steps.median),
            ]:
                rate = stream.bytes_read[part] / seconds
                share = rate / ceilings["memory"].per_second
                yield [
                    f"{STACKS[stream.stack].title}, {label}",
                    figure(stream.bytes_read[part] / 1e6),
                    milliseconds(seconds),
                    figure(rate / 1e9),
                    f"{share:.0%}",
                    f"{BANDWIDTH_GOAL:.0%}",
                    verdict(share >= BANDWIDTH_GOAL),
                ]
