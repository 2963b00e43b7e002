"""The results of the kernels suite, how they stand against the goals, and their Markdown."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from bench.kernels.cases import MAX_SHARE_ASKED, MIB, Case
from bench.machine import Ceilings
from bench.markdown import figure, table

Settings = dict[str, str | int]


@dataclass(frozen=True)
class Measurement:
    """Seconds are those of one call, for each round. The peer's fields are empty if it was not run."""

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
    if not seconds:
        return ""
    middle, low, high = (figure(1e3 * pick(seconds)) for pick in (statistics.median, min, max))
    return f"{middle} (one run)" if len(seconds) == 1 else f"{middle} ({low} to {high})"


def summary(case: Case, found: Measurement) -> str:
    flop, read = (figure(amount / found.median / 1e9) for amount in (case.flop, case.bytes_read))
    peer = f"; PyTorch {milliseconds(found.peer_seconds)} ms" if found.peer_seconds else ""
    return f"{case.title}: {milliseconds(found.seconds)} ms, {flop} GFLOP/s, {read} GB/s{peer}"


def bound(case: Case, ceilings: Ceilings) -> tuple[float, str]:
    """The least seconds that a call can take, and the ceiling that sets them."""
    work = {"int16": case.flop, "memory": case.bytes_read}
    return max((amount / ceilings[name].per_second, name) for name, amount in work.items())


def demands(case: Case, found: Measurement, least_seconds: float) -> dict[str, bool | None]:
    """Whether each part of the goal is met. None if that cannot be told without the peer."""
    goal, peer = case.goal, found.peer_median
    share = least_seconds / found.median
    parts: dict[str, bool | None] = {}
    if goal.ratio:
        ratio = f"{goal.ratio:g}× PyTorch"
        if peer is None:
            parts[ratio] = True if share >= MAX_SHARE_ASKED else None
        elif (asked := least_seconds / (peer / goal.ratio)) > MAX_SHARE_ASKED:
            parts[f"{MAX_SHARE_ASKED:.0%} ({ratio} would be {asked:.0%})"] = share >= MAX_SHARE_ASKED
        else:
            parts[ratio] = peer / found.median >= goal.ratio
    if goal.share:
        parts[f"{goal.share:.0%}"] = share >= goal.share
    if goal.scratch_bytes:
        parts[f"scratch under {goal.scratch_bytes // MIB} MiB"] = found.scratch_bytes < goal.scratch_bytes
    return parts


def verdict(parts: dict[str, bool | None]) -> str:
    return "**no**" if False in parts.values() else "needs the peer" if None in parts.values() else "yes"


@dataclass
class KernelResults:
    cases: list[Case]
    full_size: bool  # goals hold for no other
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
        yield ["Case", "Farspan", "PyTorch", "Ceiling", "Farspan's share", "Against PyTorch", "Goal", "Met"]
        for case, found in self.measured():
            least_seconds, ceiling = bound(case, ceilings)
            parts = demands(case, found, least_seconds)
            yield [
                case.title,
                milliseconds(found.seconds),
                milliseconds(found.peer_seconds),
                f"{figure(1e3 * least_seconds)} ({ceiling})",
                f"{least_seconds / found.median:.1%}",
                f"{found.peer_median / found.median:.2f}×" if found.peer_median else "",
                "; ".join(parts),
                verdict(parts) if self.full_size else "not judged",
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
