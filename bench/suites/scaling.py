"""How steps would scale on many cores: their tasks are timed one by one, and replayed on a model."""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bench import hybrid_gguf, process
from bench.checkpoints import prepared
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.scaling_model import Job, replay, typical_step
from bench.suites import positive, say

PROGRAM = process.ROOT / "build/dev/bench/bench_scaling"
MODELS = {
    "8b": "random-qwen3-8b-layer",
    "35b": "random-qwen3.5-35b-a3b-layers",
    "0.8b": "random-qwen3.5-0.8b",
    "tiny": "random-tiny",
}
# A desktop's mix of cores, as fractions of a fast one's speed.
HYBRID = [1.0] * 16 + [0.4] * 16


@dataclass(frozen=True)
class Case:
    title: str
    part: str  # "layers", or "whole" with the engine's own work, the output head and sampling
    requests: int
    tokens: int
    depth: int
    rounds: int


CASES = {
    "prefill": Case("prefill of 512", "layers", 1, 512, 0, 3),
    "prefill-long": Case("prefill of 512 at 8K", "layers", 1, 512, 8192, 3),
    "decode": Case("decode at 512", "layers", 1, 1, 512, 24),
    "decode-long": Case("decode at 8K", "layers", 1, 1, 8192, 24),
    "batch": Case("16 requests decoding at 512", "layers", 16, 1, 512, 8),
    "whole": Case("whole decode step", "whole", 1, 1, 8, 9),
    "whole-batch": Case("whole step of 8 requests", "whole", 8, 1, 8, 5),
}

Record = dict[str, Any]  # as bench/scaling.cpp prints it, but with the typical step for those recorded


@dataclass
class ScalingResults:
    barrier: float
    bandwidth: float
    workers: list[int]
    cases: dict[str, list[Record]] = field(default_factory=dict)  # The first record is of one worker.
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        method = (
            f"Modelled, not measured: a barrier takes {self.barrier * 1e6:g} µs, and memory gives "
            f"{self.bandwidth / 1e9:g} GB/s. Efficiency is one worker's measured time over that of all N."
        )
        return "\n\n".join([method, self.efficiencies(), "The model beside the real cores:", self.check()])

    def efficiencies(self) -> str:
        head = ["Case", "Workers", "Efficiency", "With the bandwidth", "Serial", "Barriers", "Idle in jobs"]
        rows = [[*head, "Added work", "Half of them slow"]]
        for title, (alone, *others) in self.cases.items():
            work = statistics.median(alone["measured"])
            for record in (record for record in others if record["workers"] in self.workers):
                workers, jobs = record["workers"], record["recorded"]
                step = replay(jobs, [1.0] * workers, self.barrier)
                ideal, seconds = work / workers, step.seconds()
                busy = sum(sum(job.tasks) for job in jobs) / workers
                times = [step.serial, step.barriers, step.jobs - busy, busy - ideal]
                shares = [ideal / seconds, ideal / step.seconds(record["bytes"] / self.bandwidth)]
                cells = [f"{share:.0%}" for share in [*shares, *(time / seconds for time in times)]]
                mixed = ""
                if workers == len(HYBRID):
                    mixed = f"{work / sum(HYBRID) / replay(jobs, HYBRID, self.barrier).seconds():.0%}"
                rows.append([title, str(workers), *cells, mixed])
        return table(rows)

    def check(self) -> str:
        rows = [["Case", "Workers", "Barrier, µs", "Measured, ms", "Modelled, ms", "Error"]]
        for title, (_, *others) in self.cases.items():
            for record in (record for record in others if "measured" in record):
                real = statistics.median(record["measured"])
                modelled = replay(record["recorded"], [1.0] * record["workers"], record["barrier"]).seconds()
                times = map(figure, [record["barrier"] * 1e6, real * 1e3, modelled * 1e3])
                rows.append([title, str(record["workers"]), *times, f"{modelled / real - 1:+.0%}"])
        return table(rows)


def add_arguments(add: Callable[..., object]) -> None:
    add(
        "--scaling-models", nargs="+", choices=MODELS, default=["8b", "35b", "0.8b"], help="0.8b: whole steps"
    )
    add("--scaling-cases", nargs="+", choices=CASES, default=list(CASES), help="each model runs its own")
    add("--scaling-workers", nargs="+", type=positive, default=[32, 64], help="beside 1 and --threads")
    add("--scaling-barrier", type=float, default=2, help="microseconds for a job's start and end")
    add("--scaling-bandwidth", type=float, default=300, help="GB/s of the modelled machine")


def record_case(model: str, case: Case, arguments: argparse.Namespace) -> list[Record]:
    path = (
        prepared(model, module=hybrid_gguf.__name__)
        if model in hybrid_gguf.SHAPES
        else prepared("folder", model)
    )
    workers = sorted({1, arguments.threads, *arguments.scaling_workers})
    numbers = [case.requests, case.tokens, case.depth, case.rounds, *workers]
    command = [str(PROGRAM), str(path), case.part, *map(str, numbers)]
    records = list(map(json.loads, process.run(command, threads=arguments.threads).lines))
    for record in records[1:]:
        record["recorded"] = typical_step([[Job(**job) for job in step] for step in record["recorded"]])
    return records


def run(arguments: argparse.Namespace) -> ScalingResults:
    results = ScalingResults(
        arguments.scaling_barrier / 1e6, arguments.scaling_bandwidth * 1e9, arguments.scaling_workers
    )
    for name in arguments.scaling_models:
        for case in map(CASES.__getitem__, arguments.scaling_cases):
            if name != "tiny" and (case.part == "whole") != (name == "0.8b"):
                continue
            title = f"{MODELS[name]}, {case.title}"
            say(title)
            try:
                results.cases[title] = record_case(MODELS[name], case, arguments)
            except process.ChildError as error:
                say(str(error))
                results.failed = True
    return results
