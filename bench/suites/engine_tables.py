"""The results of the engines suite, and their Markdown."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.contenders import Measurement
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.workload import Case, Costs

MIB = 2**20


@dataclass
class EngineResults:
    model: str
    costs: Costs
    cases: list[Case]
    measurements: dict[str, dict[str, Measurement]] = field(default_factory=dict)  # by contender and case
    trials: dict[str, list[Measurement]] = field(default_factory=dict)  # that chose the settings
    left_out: list[str] = field(default_factory=list)
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        parts = [
            f"Model: {self.model}. Figures are medians, with the range of the runs.",
            *map(table, (speed_rows(self, ceilings), memory_rows(self), contender_rows(self))),
            *(f"Left out: {reason}" for reason in self.left_out),
        ]
        return "\n\n".join(parts)


def speed(measurement: Measurement) -> str:
    def convert(seconds: float) -> str:
        return figure(seconds if measurement.case.kind == "start" else measurement.case.tokens / seconds)

    if len(measurement.seconds) == 1:
        return f"{convert(measurement.median_seconds)} (one run)"
    low, high = sorted(map(convert, (min(measurement.seconds), max(measurement.seconds))), key=float)
    return f"{convert(measurement.median_seconds)} ({low} to {high})"


def speed_rows(results: EngineResults, ceilings: Ceilings) -> Iterable[list[str]]:
    names = list(results.measurements)
    yield ["Case", *names, "Ceiling", "Farspan's share of it", "Farspan against the best peer"]
    for case in results.cases:
        found = {name: cases[case.name] for name, cases in results.measurements.items() if case.name in cases}
        row = [case.title + (", s" if case.kind == "start" else ", tokens/s")]
        row += [speed(found[name]) if name in found else "" for name in names]
        ours = found.pop("farspan", None)
        if case.kind == "start":
            row += ["", ""]
        else:
            top = results.costs.top_speed(case, ceilings)
            row += [figure(top), f"{case.tokens / ours.median_seconds / top:.0%}" if ours else ""]
        best_peer = min((peer.median_seconds for peer in found.values()), default=None)
        yield [*row, f"{best_peer / ours.median_seconds:.2f}×" if ours and best_peer else ""]


def memory_rows(results: EngineResults) -> Iterable[list[str]]:
    yield ["Peak resident memory, MiB", *results.measurements, "16-bit weights and cache in use"]
    for case in results.cases:
        peaks = [
            f"{cases[case.name].peak_bytes / MIB:.0f}" if case.name in cases else ""
            for cases in results.measurements.values()
        ]
        yield [case.title, *peaks, f"{results.costs.bytes_in_use(case) / MIB:.0f}"]


def contender_rows(results: EngineResults) -> Iterable[list[str]]:
    yield ["Engine", "Version", "Fastest settings"]
    for name, cases in results.measurements.items():
        chosen: dict[str, list[str]] = {}
        for measurement in cases.values():
            if settings := ", ".join(f"{key} {value}" for key, value in measurement.settings.items()):
                chosen.setdefault(settings, []).append(measurement.case.title)
        summary = "; ".join(f"{settings} ({', '.join(titles)})" for settings, titles in chosen.items())
        yield [name, next(iter(cases.values())).version, summary or "defaults"]
