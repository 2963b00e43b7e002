"""The results of the engines suite, and their Markdown."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from bench.contenders import Measurement
from bench.machine import Ceilings
from bench.markdown import figure, table, with_range
from bench.workload import Case, Costs

MIB = 2**20


@dataclass
class EngineResults:
    model: str
    layers: int
    costs: Costs
    cases: list[Case]
    measurements: dict[str, dict[str, Measurement]] = field(default_factory=dict)  # by contender and title
    trials: dict[str, list[Measurement]] = field(default_factory=dict)  # that chose the settings
    left_out: list[str] = field(default_factory=list)
    failed: bool = False

    def add(self, contender: str, found: Measurement) -> None:
        """The rounds of a case are pooled."""
        cases = self.measurements.setdefault(contender, {})
        if earlier := cases.get(found.case.title):
            peak_bytes = max(earlier.peak_bytes, found.peak_bytes)
            found = replace(found, seconds=earlier.seconds + found.seconds, peak_bytes=peak_bytes)
        cases[found.case.title] = found

    def of_case(self, case: Case) -> dict[str, Measurement]:
        return {name: cases[case.title] for name, cases in self.measurements.items() if case.title in cases}

    def share(self, case: Case, ceilings: Ceilings) -> str:
        """Farspan's share of the ceiling."""
        ours = self.of_case(case).get("farspan")
        top = self.costs.top_speed(case, ceilings)
        return f"{case.timed_tokens / ours.median_seconds / top:.0%}" if ours else ""

    def lead(self, case: Case) -> str:
        """Farspan's speed over that of the fastest peer."""
        seconds = {name: found.median_seconds for name, found in self.of_case(case).items()}
        ours = seconds.pop("farspan", None)
        return f"{min(seconds.values()) / ours:.2f}×" if ours and seconds else ""

    def markdown(self, ceilings: Ceilings) -> str:
        bits = f"{self.costs.bits}-bit"
        return self.tables(ceilings, f"against {bits} peers and ceilings", f"{bits} weights and cache in use")

    def tables(self, ceilings: Ceilings, setting: str, held: str) -> str:
        """`setting` ends the first sentence, and `held` names the memory that the model needs."""
        parts = [
            f"Model: {self.model}, {self.layers} layers, {setting}. "
            "Figures are medians, with the range of the runs.",
            *map(table, (speed_rows(self, ceilings), memory_rows(self, held), contender_rows(self))),
            *([table(growth)] if len(growth := list(growth_rows(self))) > 2 else []),
            *(f"Left out: {reason}" for reason in self.left_out),
        ]
        return "\n\n".join(parts)


def speed(measurement: Measurement) -> str:
    case = measurement.case
    return with_range(
        measurement.seconds, lambda one: one if case.kind == "start" else case.timed_tokens / one
    )


def speed_rows(results: EngineResults, ceilings: Ceilings) -> Iterable[list[str]]:
    names = list(results.measurements)
    yield ["Case", *names, "Ceiling", "Farspan's share of it", "Farspan against the best peer"]
    for case in results.cases:
        found = results.of_case(case)
        row = [case.title + (", s" if case.kind == "start" else ", tokens/s")]
        row += [speed(found[name]) if name in found else "" for name in names]
        if case.kind == "start":
            row += ["", ""]
        else:
            row += [figure(results.costs.top_speed(case, ceilings)), results.share(case, ceilings)]
        yield [*row, results.lead(case)]


def memory_rows(results: EngineResults, held: str) -> Iterable[list[str]]:
    names = list(results.measurements)
    yield ["Peak resident memory, MiB", *names, held]
    for case in results.cases:
        peaks = {name: found.peak_bytes / MIB for name, found in results.of_case(case).items()}
        in_use = results.costs.bytes_in_use(case) / MIB
        row = [case.title, *(f"{peaks[name]:.0f}" if name in peaks else "" for name in names)]
        yield [*row, f"{in_use:.0f}"]


def growth_rows(results: EngineResults) -> Iterable[list[str]]:
    yield ["Farspan's context", "Prefill, s", "Decode, ms a token", "Peak MiB"]
    ours = results.measurements.get("farspan", {}).values()
    steps = {
        found.case.depth: found.median_seconds / found.case.tokens
        for found in ours
        if found.case.kind == "decode"
    }
    for found in ours:
        if found.case.name == "prefill-long":
            length = found.case.tokens
            step = figure(1000 * steps[length]) if length in steps else ""
            yield [str(length), figure(found.median_seconds), step, f"{found.peak_bytes / MIB:.0f}"]


def contender_rows(results: EngineResults) -> Iterable[list[str]]:
    yield ["Engine", "Version", "Fastest settings"]
    for name, cases in results.measurements.items():
        chosen: dict[str, list[str]] = {}
        for measurement in cases.values():
            if settings := ", ".join(f"{key} {value}" for key, value in measurement.settings.items()):
                chosen.setdefault(settings, []).append(measurement.case.title)
        summary = "; ".join(f"{settings} ({', '.join(titles)})" for settings, titles in chosen.items())
        yield [name, next(iter(cases.values())).version, summary or "defaults"]
