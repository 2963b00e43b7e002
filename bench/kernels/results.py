"""The results of the kernels suite, and their Markdown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.kernels.cases import MIB, Case
from bench.machine import Ceilings
from bench.markdown import figure, table, with_range

Settings = dict[str, str | int]


@dataclass(frozen=True)
class Measurement:
    """The seconds of one call, for each round. The peer's fields are empty if it was not run."""

    seconds: list[float]
    scratch_bytes: int
    peer_seconds: list[float] = field(default_factory=list)
    peer_settings: Settings = field(default_factory=dict)
    peer_version: str = ""
    peer_trials: dict[str, float] = field(default_factory=dict)  # seconds, by settings
    difference: float | None = None  # between the two results

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def peer_median(self) -> float | None:
        return statistics.median(self.peer_seconds) if self.peer_seconds else None


def settings_text(settings: Settings) -> str:
    return ", ".join(f"{name}: {value}" for name, value in settings.items())


def milliseconds(seconds: list[float]) -> str:
    return with_range(seconds, lambda one: 1e3 * one) if seconds else ""


def summary(case: Case, found: Measurement) -> str:
    flop, read = (figure(amount / found.median / 1e9) for amount in (case.flop, case.bytes_read))
    peer = f"; PyTorch {milliseconds(found.peer_seconds)} ms" if found.peer_seconds else ""
    return f"{case.title}: {milliseconds(found.seconds)} ms, {flop} GFLOP/s, {read} GB/s{peer}"


def bound(case: Case, ceilings: Ceilings) -> tuple[float, str]:
    """The minimum seconds that a call can take, and the ceiling that sets them."""
    work = {"int16": case.flop, "memory": case.bytes_read}
    return max((amount / ceilings[name].per_second, name) for name, amount in work.items())


@dataclass
class KernelResults:
    cases: list[Case]
    measurements: dict[str, Measurement] = field(default_factory=dict)  # by case
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        parts = [
            "Kernels: milliseconds a call, as medians with the range of the rounds.",
            table(self.speed_rows(ceilings)),
            table(self.detail_rows()),
            *(f"Failed: {case.title}." for case in self.cases if case.name not in self.measurements),
        ]
        return "\n\n".join(parts)

    def measured(self) -> list[tuple[Case, Measurement]]:
        return [(case, self.measurements[case.name]) for case in self.cases if case.name in self.measurements]

    def speed_rows(self, ceilings: Ceilings) -> Iterable[list[str]]:
        yield ["Case", "Farspan", "PyTorch", "Ceiling", "Farspan's share", "Against PyTorch"]
        for case, found in self.measured():
            min_seconds, ceiling = bound(case, ceilings)
            yield [
                case.title,
                milliseconds(found.seconds),
                milliseconds(found.peer_seconds),
                f"{figure(1e3 * min_seconds)} ({ceiling})",
                f"{min_seconds / found.median:.1%}",
                f"{found.peer_median / found.median:.2f}×" if found.peer_median else "",
            ]

    def detail_rows(self) -> Iterable[list[str]]:
        version = max((found.peer_version for found in self.measurements.values()), default="")
        peer = f"PyTorch {version}".strip()
        yield ["Case", "Farspan's scratch, MiB", f"Fastest settings of {peer}", "Results differ by"]
        for case, found in self.measured():
            difference = "" if found.difference is None else f"{found.difference:.2%}"
            yield [
                case.title,
                f"{found.scratch_bytes / MIB:.1f}",
                settings_text(found.peer_settings),
                difference,
            ]
