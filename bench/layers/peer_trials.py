"""Tries transformers' settings on one layer, and prints each trial as a line of JSON.

Each runs in a fork, which can be held to a limit of time and of memory. This process keeps to one thread,
since OpenMP's would not survive the fork.
"""

import argparse
import json
import math
import multiprocessing
import re
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.kernels.memory import keep_freed_memory
from bench.layers import peer
from bench.layers.cases import DEPTHS, LAYERS, PHASES, SHALLOW
from bench.layers.results import Trial, fastest
from bench.layers.weights import model_folder
from bench.process import proc_bytes
from bench.suites import say

DTYPES = ("bfloat16", "float32")
EXPERTS = ("eager", "grouped_mm")
TOLERANCE = 0.1  # other weights would differ by 1.4; bfloat16 and Farspan's FP8 cache each cost a few percent
CHECK_SECONDS = 300
TRIAL_SECONDS = 0.5  # of steps after the first, which warms up
SLOW_SECONDS = 10  # a first step this long is the only one
HOPELESS = 1.5  # settings so many times slower than the best are not tried deeper, if others run there
GIB = 1 << 30


class LimitError(Exception):
    pass


class MemoryLimitError(LimitError):
    pass


@dataclass
class Forks:
    threads: int
    seconds: int  # for each value
    gib: int | None  # beyond this process's memory

    @property
    def memory(self) -> int:
        spare = proc_bytes("meminfo", "MemAvailable") - GIB
        return min(spare, self.gib * GIB) if self.gib else spare

    def values(self, work: Callable[[], Iterable[float]], *, keep_memory: bool = False) -> Iterator[float]:
        receiver, sender = multiprocessing.Pipe(duplex=False)
        memory = self.memory

        def serve() -> None:
            torch.set_num_threads(self.threads)
            limit = proc_bytes("self/status", "VmData") + memory
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
            if keep_memory:
                keep_freed_memory()
            try:
                for value in work():
                    sender.send(value)
            except (MemoryError, RuntimeError) as error:
                if not re.search("alloc|MemoryError", repr(error)):
                    raise
                sender.send(None)

        child = multiprocessing.get_context("fork").Process(target=serve)
        child.start()
        sender.close()
        try:
            while receiver.poll(self.seconds):
                if (value := receiver.recv()) is None:
                    raise MemoryLimitError(f"over {memory / GIB:.0f} GiB")
                yield value
            raise LimitError(f"over {self.seconds} s")
        finally:
            child.kill()
            child.join()

    def step_seconds(self, model: Any, tokens: int, depth: int) -> list[float]:
        if (needed := peer.min_bytes(model, tokens, depth)) > self.memory:
            raise LimitError(f"needs at least {needed / GIB:.0f} GiB")

        def enough(steps: Iterator[float]) -> list[float]:
            if (first := next(steps)) > SLOW_SECONDS:
                return [first]
            seconds: list[float] = []
            while sum(seconds) < TRIAL_SECONDS:
                seconds.append(next(steps))
            return seconds

        # Keeping freed memory spares PyTorch page faults, but the holes may be what does not fit.
        try:
            return enough(self.values(lambda: peer.timed_steps(model, tokens, depth), keep_memory=True))
        except MemoryLimitError:
            return enough(self.values(lambda: peer.timed_steps(model, tokens, depth)))


@dataclass
class Search:
    forks: Forks
    depths: list[str]
    trials: list[Trial] = field(default_factory=list)

    def at(self, phase: str, depth: str) -> list[Trial]:
        return [trial for trial in self.trials if (trial.phase, trial.depth) == (phase, depth)]

    def choose_experts(self, model: Any, phase: str) -> str:
        """The experts' time does not depend on the depth, so they are compared at a small one."""

        def seconds(experts: str) -> float:
            model.set_experts_implementation(experts)
            try:
                return min(self.forks.step_seconds(model, PHASES[phase], SHALLOW))
            except LimitError:
                return math.inf

        best = min(EXPERTS, key=seconds)
        model.set_experts_implementation(best)
        return best

    def go_deeper(self, model: Any, phase: str, settings: str) -> None:
        last = None
        for shallower, depth in pairwise(["", *self.depths]):
            leader = fastest(self.at(phase, shallower))
            if last and leader and fastest(self.at(phase, depth)) and last.median > HOPELESS * leader.median:
                return
            last = Trial(phase, depth, settings)
            try:
                last.seconds = self.forks.step_seconds(model, PHASES[phase], DEPTHS[depth])
            except LimitError as limit:
                last.limit = str(limit)
            self.trials.append(last)
            print(json.dumps(asdict(last)), flush=True)

    def try_dtype(self, folder: Path, dtype: str, phases: list[str]) -> None:
        model = peer.load(folder, getattr(torch, dtype))
        patient = replace(self.forks, seconds=CHECK_SECONDS, gib=None)
        difference = next(patient.values(lambda: [peer.difference_from_farspan(model, folder)]))
        say(f"In {dtype} the logits differ from Farspan's by {difference:.1%}")
        if not difference <= TOLERANCE:
            sys.exit(f"That is more than the {TOLERANCE:.0%} allowed")
        for phase in phases:
            experts = self.choose_experts(model, phase)
            for attention in ["eager", "sdpa"] if model._supports_sdpa else ["eager"]:
                model.set_attn_implementation(attention)
                self.go_deeper(model, phase, f"{dtype}, {attention} attention, {experts} experts")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.layers.peer_trials", description=__doc__)
    add = parser.add_argument
    add("layer", choices=LAYERS)
    add("--phases", nargs="+", choices=PHASES, required=True)
    add("--depths", nargs="+", choices=DEPTHS, required=True)
    add("--threads", type=int, required=True)
    add("--seconds", type=int, required=True)
    add("--gib", type=int)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    print(f"{transformers.__version__}, PyTorch {torch.__version__}", flush=True)
    search = Search(Forks(arguments.threads, arguments.seconds, arguments.gib), arguments.depths)
    for dtype in DTYPES:
        search.try_dtype(model_folder(arguments.layer), dtype, arguments.phases)


if __name__ == "__main__":
    main()
