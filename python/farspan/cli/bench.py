"""Measures the speeds of prefill and decode, on random token ids."""

import argparse
import random
import resource
import statistics
import time
from contextlib import closing
from typing import Any

from farspan import LLM, SamplingParams, Speeds
from farspan._progress import format_speed
from farspan._sizes import format_size
from farspan.cli._context import require_length
from farspan.cli._model import add_model_arguments, open_model, require_room
from farspan.cli._output import print_json, print_table
from farspan.cli._values import count, list_of

_LENGTHS = (512, 4096)
_MAX_TOKENS = 2**24  # in the prompts of one run
_WARM_UP_TOKENS = 15  # fewer than the prefix cache ever reuses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--length", type=list_of(count), metavar="N,...", help="tokens of a prompt; default 512,4096")
    add("--decode", type=count, default=32, metavar="N", help="tokens to decode after it; default 32")
    add("--batch", type=count, default=1, metavar="N", help="prompts at once; default 1")
    add("--repeats", type=count, default=3, metavar="N", help="runs to take the median of; default 3")


def run(arguments: argparse.Namespace) -> int:
    total = max(arguments.length or _LENGTHS) * arguments.batch
    if total > _MAX_TOKENS:
        raise ValueError(f"--length times --batch must be at most {_MAX_TOKENS}, got {total}")
    start = time.perf_counter()
    with open_model(arguments) as llm:
        load_seconds = time.perf_counter() - start
        # The prefill gives the first token.
        params = SamplingParams(temperature=0, max_tokens=1 + arguments.decode, ignore_eos=True)
        lengths = _lengths(llm, arguments, params)
        llm.generate([[0] * min(_WARM_UP_TOKENS, *lengths)], SamplingParams(max_tokens=2), use_tqdm=False)
        # A disk would hold the prompts of an earlier run, and their prefill would take no time.
        generator = random.Random(None if "kv_dir" in arguments else 0)
        result = {
            "model": arguments.model,
            "threads": llm.info()["threads"],
            "kernels": llm.stats()["kernels"],
            "load_seconds": load_seconds,
            "cases": [_measure(llm, arguments, params, length, generator) for length in lengths],
        }
        has_ranks = llm.info()["tensor_parallel_size"] > 1
    # Ranks count as children once they have ended, and the peak is that of the largest.
    usage = resource.getrusage(resource.RUSAGE_CHILDREN if has_ranks else resource.RUSAGE_SELF)
    result["peak_memory_bytes"] = usage.ru_maxrss * 1024
    (print_json if arguments.json else _print_result)(result)
    return 0


def _lengths(llm: LLM, arguments: argparse.Namespace, params: SamplingParams) -> list[int]:
    """Lengths that were asked for must fit the context. The default lengths shrink until they do."""
    info = llm.info()
    longest = min(info["max_model_len"], info["kv_capacity_tokens"]) - 1 - arguments.decode
    lengths: list[int] = sorted(set(arguments.length or [max(min(one, longest), 1) for one in _LENGTHS]))
    require_length(llm, arguments, lengths[-1] + 1 + arguments.decode, "--length and --decode need")
    require_room(llm, lengths[-1], params)
    return lengths


def _measure(
    llm: LLM, arguments: argparse.Namespace, params: SamplingParams, length: int, generator: random.Random
) -> dict[str, Any]:
    vocabulary = range(llm.info()["vocab_size"])
    runs: list[Speeds] = []
    for _ in range(arguments.repeats):
        prompts = [generator.choices(vocabulary, k=length) for _ in range(arguments.batch)]
        with closing(llm.runner.submit(prompts, params)) as job:
            job.finish(use_tqdm=not arguments.quiet)
        runs.append(job.speeds)
    return {
        "length": length,
        "batch": arguments.batch,
        "prefill_seconds": statistics.median(run.prefill_seconds for run in runs),
        "prefill_tokens_per_second": statistics.median(run.prefill or 0 for run in runs),
        "decode_tokens_per_second": statistics.median(run.decode or 0 for run in runs),
    }


def _print_result(result: dict[str, Any]) -> None:
    kernels = ", ".join(sorted(set(result["kernels"].values())))
    print(f"{result['model']} on {result['threads']} threads ({kernels})")
    rows = [["length", "batch", "prefill time", "prefill", "decode"]]
    for case in result["cases"]:
        speeds = [format_speed(case[f"{phase}_tokens_per_second"]) for phase in ("prefill", "decode")]
        rows.append([f"{case['length']:,}", str(case["batch"]), f"{case['prefill_seconds']:.2f} s", *speeds])
    print_table(rows)
    print(f"Loaded in {result['load_seconds']:.2f} s; peak memory {format_size(result['peak_memory_bytes'])}")
