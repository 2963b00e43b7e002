"""The engines that are timed. To add one, subclass Contender and list it in bench/suites/engines.py."""

import json
import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from bench import process
from bench.checkpoints import SHALLOW_LAYERS, prepared, prepared_gguf
from bench.workload import Case

Settings = dict[str, str]


class LeftOutError(Exception):
    """This contender cannot run here; the report says why."""


@dataclass(frozen=True)
class Job:
    folder: Path
    threads: int
    case: Case
    settings: Settings
    bits: int = 16  # of weights and cache; 16 allows wider ones too
    patience: int = 10**9  # seconds; no repeat is begun that would end later
    then: Case | None = None  # a decode that goes on from this prefill, for a contender that needs one
    file: Path | None = None  # a GGUF file to run as it is; `folder` then holds only its description


@dataclass(frozen=True)
class Timings:
    seconds: list[float]  # of each repeat
    version: str
    then_seconds: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Measurement:
    case: Case
    settings: Settings
    seconds: list[float]  # of each repeat
    peak_bytes: int
    version: str

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


class Contender(ABC):
    name: str
    prefills_for_depth = False  # it cannot be given a cache of made-up rows
    times_concurrent = False  # it can time the decode of several requests without their prefill

    @abstractmethod
    def command(self, job: Job) -> list[str]:
        """Runs the job, and prints nothing until it is done."""

    @abstractmethod
    def parse(self, lines: list[str]) -> Timings: ...

    def check(self, job: Job) -> None:  # noqa: B027
        """Raises LeftOutError if it cannot run this model in this way."""

    def axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        """The settings to choose from. Axes are tried one at a time, from the first choice of each.

        `shorter` were the fastest on a shorter case with the same bound, and are empty if none has run.
        """
        return []

    def trial(self, job: Job) -> Job:
        """The job on which the settings for `job` are chosen.

        Where arithmetic is the bound, a few layers will do. Decode on so few would fit the CPU's caches.
        """
        trial = replace(job, case=job.case.shortened(), then=None)
        if job.case.kind not in ("prefill", "batch"):
            return trial
        if job.file:
            # A file keeps its whole vocabulary. With one layer more, no peer is asked for all logits.
            folder, file = prepared_gguf(job.file, SHALLOW_LAYERS + 1)
            return replace(trial, folder=folder, file=file)
        return replace(trial, folder=prepared("shallow", str(job.folder)))

    def measure(self, job: Job) -> list[Measurement]:
        """Measures the job's case, and the decode that goes on from it, if there is one."""
        if job.case.kind == "start":
            command = self.command(replace(job, case=replace(job.case, repeats=1)))
            # The first start may have to read the files from disk.
            outcomes = [process.run(command, threads=job.threads) for _ in range(1 + job.case.repeats)][1:]
            seconds = [outcome.seconds_to_first_line for outcome in outcomes]
            timings = replace(self.parse(outcomes[0].lines), seconds=seconds)
        else:
            outcomes = [process.run(self.command(job), threads=job.threads)]
            timings = self.parse(outcomes[0].lines)
        peak_bytes = max(outcome.peak_bytes for outcome in outcomes)
        first = Measurement(job.case, job.settings, timings.seconds, peak_bytes, timings.version)
        return [first, replace(first, case=job.then, seconds=timings.then_seconds)] if job.then else [first]


class PythonContender(Contender):
    """An engine that is driven from Python, by a module that calls `serve`."""

    module: str
    python = sys.executable

    def command(self, job: Job) -> list[str]:
        return [self.python, "-m", self.module, json.dumps(asdict(job), default=str)]

    def parse(self, lines: list[str]) -> Timings:
        return Timings(**json.loads(lines[-1]))


def first_choices(axes: list[list[Settings]]) -> Settings:
    return {name: value for axis in axes for name, value in axis[0].items()}


def repeated(job: Job, measure: Callable[[], float]) -> list[float]:
    """The seconds of each of the case's repeats, or of as many as fit in the patience."""
    seconds = [measure()]
    while len(seconds) < job.case.repeats and sum(seconds) + statistics.mean(seconds) <= job.patience:
        seconds.append(measure())
    return seconds


def serve(run: Callable[[Job], Timings]) -> None:
    """The child's side of PythonContender."""
    fields = json.loads(sys.argv[1])
    fields |= {name: Case(**fields[name]) for name in ("case", "then") if fields[name]}
    fields |= {name: Path(fields[name]) for name in ("folder", "file") if fields[name]}
    print(json.dumps(asdict(run(Job(**fields)))), flush=True)
