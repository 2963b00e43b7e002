"""The engines that are timed. To add one, subclass Contender and list it in bench/suites/engines.py."""

import json
import statistics
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from bench import process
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

    @abstractmethod
    def command(self, job: Job) -> list[str]:
        """Runs the job, and prints nothing until it is done."""

    @abstractmethod
    def parse(self, lines: list[str]) -> tuple[list[float], str]:
        """The seconds of each repeat, and the engine's version."""

    def axes(self, case: Case, shorter: Settings) -> list[list[Settings]]:
        """The settings to choose from. Axes are tried one at a time, from the first choice of each.

        `shorter` were the fastest on a shorter case of the same kind, and are empty if none has run.
        """
        return []

    def trial(self, case: Case) -> Case:
        """The case on which the settings for `case` are chosen."""
        return case.shortened()

    def measure(self, job: Job) -> Measurement:
        if job.case.kind == "start":
            command = self.command(replace(job, case=replace(job.case, repeats=1)))
            # The first start may have to read the files from disk.
            outcomes = [process.run(command, threads=job.threads) for _ in range(1 + job.case.repeats)][1:]
            _, version = self.parse(outcomes[0].lines)
            seconds = [outcome.seconds_to_first_line for outcome in outcomes]
        else:
            outcomes = [process.run(self.command(job), threads=job.threads)]
            seconds, version = self.parse(outcomes[0].lines)
        return Measurement(job.case, job.settings, seconds, max(o.peak_bytes for o in outcomes), version)


class PythonContender(Contender):
    """An engine that is driven from Python, by a module that calls `serve`."""

    module: str

    def command(self, job: Job) -> list[str]:
        return [sys.executable, "-m", self.module, json.dumps(asdict(job), default=str)]

    def parse(self, lines: list[str]) -> tuple[list[float], str]:
        seconds, version = json.loads(lines[-1])
        return seconds, version


def serve(run: Callable[[Job], tuple[list[float], str]]) -> None:
    """The child's side of PythonContender."""
    fields = json.loads(sys.argv[1])
    job = Job(Path(fields["folder"]), fields["threads"], Case(**fields["case"]), fields["settings"])
    print(json.dumps(run(job)), flush=True)
