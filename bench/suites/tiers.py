"""Contexts larger than the KV cache's memory budget, beside the same ones in memory."""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import hybrid_gguf, process
from bench.checkpoints import CACHE, prepared
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.suites import say

PROGRAM = process.ROOT / "build/dev/bench/bench_deep_tiers"
MIB = 2**20

NEEDLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDLE_OPTIONS = {
    "kvcache_block_size": 1024,
    "hf_overrides": {
        "rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8192}
    },
}
NEEDLE_BUDGET = 4 * 1024 * 30 * 3 * 64 * 2 * 2  # four pages of 16-bit keys and values
NEEDLE_TOKENS = 32_640
QUESTIONS = ("What is the secret number?", "Which number is the secret one?")


@dataclass(frozen=True)
class Deep:
    title: str
    mebibytes: int
    tokens: int  # of a round
    rounds: int
    depths: tuple[int, ...]


DEEP = {
    # The depths are the middles of 32K's quarters. Their times add up to an eighth of the whole prefill's.
    "prefill": Deep("Qwen3-0.6B's shapes, prefill to 32K", 448, 1024, 1, (3584, 11776, 19968, 28160)),
    "decode": Deep("Qwen3-0.6B's shapes, decode at 32K", 448, 1, 7, (32_760,)),
    "v4": Deep("6 layers of V4-Flash, decode at 1M", 124, 1, 16, (2**20 - 128,)),
    "hybrid": Deep("Qwen3.5-0.8B's shapes in Q4_K_M, decode at 256K", 1024, 1, 7, (2**18 - 128,)),
}


@dataclass
class Answer:
    run: str
    first_token: float
    peak_bytes: int
    found: bool
    logits: str
    weight_bytes: int
    decode: float


@dataclass
class TierResults:
    answers: list[Answer] = field(default_factory=list)
    deep: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # a record for each depth
    deep_peak_bytes: dict[str, int] = field(default_factory=dict)  # of a process with the tiered cache alone
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        parts = []
        if self.answers:
            parts += [
                f"{NEEDLE_MODEL}, in a budget of {NEEDLE_BUDGET // MIB} MiB.",
                table(self.needle_rows()),
            ]
        if self.deep:
            parts += ["Made-up rows, with a cold file cache.", table(self.deep_rows())]
        return "\n\n".join(parts)

    def needle_rows(self) -> Iterable[list[str]]:
        yield ["Run", "First token, s", "Decode, tokens/s", "Peak MiB", "Less weights", "Found", "Logits"]
        for answer in self.answers:
            sizes = [
                figure(size / MIB) for size in (answer.peak_bytes, answer.peak_bytes - answer.weight_bytes)
            ]
            speeds = [figure(answer.first_token), figure(answer.decode)]
            yield [answer.run, *speeds, *sizes, "yes" if answer.found else "**no**", answer.logits[:8]]

    def deep_rows(self) -> Iterable[list[str]]:
        yield [
            "Case",
            "Cache, budget MiB",
            "In memory, tokens/s",
            "Tiered",
            "Share",
            "Read, GB/s",
            "Of the disk's",
            "Peak MiB",
        ]
        for name, records in self.deep.items():
            case, last = DEEP[name], records[-1]
            resident, tiered, read = (
                statistics.mean(statistics.median(record[key]) for record in records)
                for key in ("resident_seconds", "tiered_seconds", "bytes_read")
            )
            rate, disk = read / tiered, last["disk_rate"]
            yield [
                case.title,
                f"{last['cache_bytes'] // MIB}, {case.mebibytes}",
                figure(case.tokens / resident),
                figure(case.tokens / tiered),
                f"{resident / tiered:.0%}",
                figure(rate / 1e9),
                f"{rate / disk:.0%} of {figure(disk / 1e9)}" if disk else "",
                figure(self.deep_peak_bytes[name] / MIB) if name in self.deep_peak_bytes else "",
            ]


def add_arguments(add: Callable[..., object]) -> None:
    cases = ["needle", *DEEP]
    add("--tier-cases", nargs="+", choices=cases, default=cases, help="needle computes 32K tokens twice")
    add("--tier-dir", type=Path, default=CACHE, help="on the disk to measure, with 5 GB free")


def empty_file_cache(folder: Path) -> None:
    for path in folder.glob("farspan-kv/*"):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ask(run: str, tokens: int, question: str, kv_dir: Path | None, threads: int) -> Answer:
    say(f"The needle: {run}")
    options: dict[str, Any] = NEEDLE_OPTIONS | {"threads": threads}
    if kv_dir:
        options |= {"kv_dir": str(kv_dir), "kv_memory": NEEDLE_BUDGET}
        empty_file_cache(kv_dir)
    job = json.dumps({"model": NEEDLE_MODEL, "tokens": tokens, "question": question, "options": options})
    outcome = process.run_module("bench.long_needle", job, threads=threads)
    return Answer(run, outcome.seconds_to_first_line, outcome.peak_bytes, **json.loads(outcome.lines[-1]))


def measure_needle(results: TierResults, scratch: Path, threads: int) -> None:
    prepared("folder", NEEDLE_MODEL)
    results.answers = [
        ask("3K, tiered", 3072, QUESTIONS[0], scratch / "3K", threads),
        ask("8K, tiered", 8192, QUESTIONS[0], scratch / "8K", threads),
        tiered := ask("32K, tiered", NEEDLE_TOKENS, QUESTIONS[0], scratch, threads),
        ask("32K, a new question after a restart", NEEDLE_TOKENS, QUESTIONS[1], scratch, threads),
        resident := ask("32K, in memory", NEEDLE_TOKENS, QUESTIONS[0], None, threads),
    ]
    results.failed |= tiered.logits != resident.logits or not tiered.found


def measure_deep(results: TierResults, name: str, scratch: Path, threads: int) -> None:
    case = DEEP[name]
    say(case.title)
    if name == "v4":
        model = process.run_module("bench.layers.weights", "fp4", threads=threads).lines[-1]
    elif name == "hybrid":
        model = str(prepared("random-qwen3.5-0.8b", module=hybrid_gguf.__name__))
    else:
        model = str(prepared("folder", "random-qwen3-0.6b"))
    kv_cache_dtype = "fp8" if name == "v4" else "auto"

    def run_sides(sides: str) -> process.Outcome:
        settings = [kv_cache_dtype, case.mebibytes, threads, case.tokens, case.rounds, sides, *case.depths]
        with tempfile.TemporaryDirectory(dir=scratch) as kv_dir:
            return process.run([str(PROGRAM), model, kv_dir, *map(str, settings)], threads=threads)

    results.deep[name] = list(map(json.loads, run_sides("both").lines))
    if name == "hybrid":
        results.deep_peak_bytes[name] = run_sides("tiered").peak_bytes
    if not all(record["same_bits"] for record in results.deep[name]):
        raise process.ChildError(f"{case.title}: the logits differ from those in memory")


def run(arguments: argparse.Namespace) -> TierResults:
    results = TierResults()
    arguments.tier_dir.mkdir(parents=True, exist_ok=True)
    for name in dict.fromkeys(arguments.tier_cases):
        with tempfile.TemporaryDirectory(dir=arguments.tier_dir) as scratch:
            try:
                if name == "needle":
                    measure_needle(results, Path(scratch), arguments.threads)
                else:
                    measure_deep(results, name, Path(scratch), arguments.threads)
            except process.ChildError as error:
                say(str(error))
                results.failed = True
    return results
