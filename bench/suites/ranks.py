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

PREFILL, DECODE, WEIGHTS = f"Prefill of {SHORT_PROMPT}", f"Decode at depth {SHORT_PROMPT}", "weight_bytes"

Samples = dict[str, list[float]]


@dataclass
class RankResults:
    model: str
    ranks: int
    whole: Samples
    sharded: Samples
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        rows = [["", f"1 process, {self.ranks} threads", f"{self.ranks} ranks of 1 thread", "Ratio"]]
        for case in (PREFILL, DECODE):
            speeds = [figure(statistics.median(samples[case])) for samples in (self.whole, self.sharded)]
            ratios = [
                ours / theirs for ours, theirs in zip(self.sharded[case], self.whole[case], strict=True)
            ]
            ratio = f"{statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%})"
            rows.append([f"{case}, tokens a second", *speeds, ratio])
        whole, sharded = self.whole[WEIGHTS][0] / 2**20, self.sharded[WEIGHTS][0] / 2**20
        rows.append(["MiB of weights in a process", figure(whole), figure(sharded), f"{sharded / whole:.0%}"])
        return f"## Ranks: {self.model}\n\n{table(rows)}"


def add_arguments(add: Callable[..., object]) -> None:
    add("--rank-rounds", type=positive, default=7, help="turns of each engine")


def run(arguments: argparse.Namespace) -> RankResults:
    say("Timing ranks")
    ranks = max(arguments.threads, 2)
    job = [prepared("folder", arguments.model), ranks, arguments.rank_rounds]
    outcome = process.run_module(__name__, *job, threads=ranks)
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
