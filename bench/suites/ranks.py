"""Tensor parallelism: ranks of one thread each, beside one process with all those threads, by turns."""

import argparse
import json
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench import process
from bench.checkpoints import prepared, read_config
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.suites import positive, say
from bench.workload import DECODE_TOKENS, SHORT_PROMPT

GOAL = 0.85
PREFILL, DECODE, WEIGHTS = f"Prefill of {SHORT_PROMPT}", f"Decode at depth {SHORT_PROMPT}", "weight_bytes"

Samples = dict[str, list[float]]


@dataclass
class RankResults:
    model: str
    ranks: int
    whole: Samples
    shared: Samples
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        rows = [["", f"1 process, {self.ranks} threads", f"{self.ranks} ranks of 1 thread", "Share", "Goal"]]
        for case in (PREFILL, DECODE):
            speeds = [figure(statistics.median(samples[case])) for samples in (self.whole, self.shared)]
            shares = [ours / theirs for ours, theirs in zip(self.shared[case], self.whole[case], strict=True)]
            share = f"{statistics.median(shares):.0%} ({min(shares):.0%} to {max(shares):.0%})"
            rows.append([f"{case}, tokens a second", *speeds, share, f"{GOAL:.0%}"])
        whole, shared = self.whole[WEIGHTS][0] / 2**20, self.shared[WEIGHTS][0] / 2**20
        rows.append(
            ["MiB of weights in a process", figure(whole), figure(shared), f"{shared / whole:.0%}", ""]
        )
        return f"## Ranks: {self.model}\n\n{table(rows)}"


def add_arguments(add: Callable[..., object]) -> None:
    add("--rank-rounds", type=positive, default=7, help="turns of each engine")


def run(arguments: argparse.Namespace) -> RankResults:
    say("Timing ranks")
    ranks = max(arguments.threads, 2)
    job = [str(prepared("folder", arguments.model)), str(ranks), str(arguments.rank_rounds)]
    outcome = process.run([sys.executable, "-m", __name__, *job], threads=ranks)
    return RankResults(arguments.model, ranks, *json.loads(outcome.lines[-1]))


def measure(folder: Path, ranks: int, rounds: int) -> list[Samples]:
    from farspan import LLM, SamplingParams

    engines = [
        LLM(folder, threads=ranks // size, tensor_parallel_size=size, enable_prefix_caching=False)
        for size in (1, ranks)
    ]
    prompt = random.Random(0).choices(range(read_config(folder)["vocab_size"]), k=SHORT_PROMPT)
    params = SamplingParams(temperature=0, max_tokens=1 + DECODE_TOKENS, ignore_eos=True)
    samples: list[Samples] = [{PREFILL: [], DECODE: [], WEIGHTS: [llm.info()[WEIGHTS]]} for llm in engines]
    for turn in range(1 + rounds):
        for llm, own in zip(engines, samples, strict=True):
            begin = time.perf_counter()
            arrivals = [time.perf_counter() for _ in llm.stream(prompt, params)]
            if turn > 0:
                own[PREFILL].append(SHORT_PROMPT / (arrivals[0] - begin))
                own[DECODE].append(DECODE_TOKENS / (arrivals[DECODE_TOKENS] - arrivals[0]))
    return samples


if __name__ == "__main__":
    print(json.dumps(measure(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))))
