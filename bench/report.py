"""The results of a run, and their Markdown."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.contenders import Measurement
from bench.machine import Ceiling
from bench.workload import Case, Costs

MIB = 2**20


@dataclass
class Results:
    model: str
    machine: str
    threads: int
    costs: Costs
    ceilings: dict[str, Ceiling]
    cases: list[Case]
    measurements: dict[str, dict[str, Measurement]] = field(default_factory=dict)  # by contender and case
    trials: dict[str, list[Measurement]] = field(default_factory=dict)  # that chose the settings
    left_out: list[str] = field(default_factory=list)

    def top_speed(self, case: Case) -> float:
        return self.costs.top_speed(
            case,
            flop_per_second=self.ceilings["int16"].per_second,
            bytes_per_second=self.ceilings["memory"].per_second,
        )


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def speed(measurement: Measurement) -> str:
    def convert(seconds: float) -> str:
        return figure(seconds if measurement.case.kind == "start" else measurement.case.tokens / seconds)

    if len(measurement.seconds) == 1:
        return f"{convert(measurement.median_seconds)} (one run)"
    low, high = sorted(map(convert, (min(measurement.seconds), max(measurement.seconds))), key=float)
    return f"{convert(measurement.median_seconds)} ({low} to {high})"


def table(rows: Iterable[list[str]]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def speed_rows(results: Results) -> Iterable[list[str]]:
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
            top = results.top_speed(case)
            row += [figure(top), f"{case.tokens / ours.median_seconds / top:.0%}" if ours else ""]
        best_peer = min((peer.median_seconds for peer in found.values()), default=None)
        yield [*row, f"{best_peer / ours.median_seconds:.2f}×" if ours and best_peer else ""]


def memory_rows(results: Results) -> Iterable[list[str]]:
    yield ["Peak resident memory, MiB", *results.measurements, "16-bit weights and cache in use"]
    for case in results.cases:
        peaks = [
            f"{cases[case.name].peak_bytes / MIB:.0f}" if case.name in cases else ""
            for cases in results.measurements.values()
        ]
        yield [case.title, *peaks, f"{results.costs.bytes_in_use(case) / MIB:.0f}"]


def ceiling_rows(results: Results) -> Iterable[list[str]]:
    yield ["Ceiling", "Rate", "Reached with"]
    for name, ceiling in results.ceilings.items():
        unit = "GB/s" if name == "memory" else "GFLOP/s"
        yield [name, f"{figure(ceiling.per_second / 1e9)} {unit}", ceiling.method]


def contender_rows(results: Results) -> Iterable[list[str]]:
    yield ["Engine", "Version", "Fastest settings"]
    for name, cases in results.measurements.items():
        chosen: dict[str, list[str]] = {}
        for measurement in cases.values():
            if settings := ", ".join(f"{key} {value}" for key, value in measurement.settings.items()):
                chosen.setdefault(settings, []).append(measurement.case.title)
        summary = "; ".join(f"{settings} ({', '.join(titles)})" for settings, titles in chosen.items())
        yield [name, next(iter(cases.values())).version, summary or "defaults"]


def markdown(results: Results) -> str:
    parts = [
        f"{results.model}, {results.threads} threads, on {results.machine}.\n"
        "Figures are medians, with the range of the runs.",
        *(table(rows(results)) for rows in (speed_rows, memory_rows, ceiling_rows, contender_rows)),
        *(f"Left out: {reason}" for reason in results.left_out),
    ]
    return "\n\n".join(parts)
