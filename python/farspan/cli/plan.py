"""Works out a model's memory at a context length, and whether it fits. It downloads no weights."""

import argparse
from collections.abc import Iterator
from typing import Any

from farspan import _core
from farspan._options import OPTIONS, engine_options
from farspan._sizes import format_size
from farspan._sources import find_config
from farspan.cli import _flags
from farspan.cli._model import ENGINE_FLAGS, TEXT_FLAGS, add_model_arguments, hide_downloads_if_quiet
from farspan.cli._output import print_json, print_table
from farspan.cli._values import count

Plan = dict[str, Any]

# The command plans for the CPU, with the whole KV cache in RAM.
_LEFT_OUT = {"kv_dir", "kv_disk", "device", "launcher", "speculative", *TEXT_FLAGS}
_LEFT_OUT |= {name for name, option in OPTIONS.items() if option.for_gpu}
_FLAGS = {keyword: flag for keyword, flag in ENGINE_FLAGS.items() if keyword not in _LEFT_OUT}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, flags=_FLAGS)
    parser.add_argument(
        "--context", type=count, metavar="N", help="tokens, such as 128K or 1M; default: the model's length"
    )


def run(arguments: argparse.Namespace) -> int:
    given = _flags.given(arguments, _FLAGS)
    revision = given.pop("revision", None)
    options = engine_options(**given)
    hide_downloads_if_quiet(arguments)
    with find_config(arguments.model, revision) as path:
        plan = {"model": arguments.model, **_core.footprint(path, arguments.context, options)}
    notes = list(_notes(plan, options))
    if arguments.json:
        print_json({**plan, "notes": notes})
    else:
        _print_plan(plan)
        print("", *notes, sep="\n")
    return 0


def _print_plan(plan: Plan) -> None:
    print(f"{plan['model']} ({plan['model_type']}), one sequence of {plan['context']:,} tokens\n")
    if (ranks := plan["tensor_parallel_size"]) > 1:
        print(f"For each of {ranks} ranks, were they all on this machine:\n")
    rows = [["track", "count", "keeps", "size"]]
    for track in plan["tracks"]:
        rows.append([track["name"], str(track["count"]), _kept(track), format_size(track["bytes"])])
    print_table(rows)
    growth = f"{plan['kv_cache_dtype']}, growing by {plan['kv_bytes_per_token']:,} bytes a token"
    print(f"\nCache    {format_size(plan['cache_bytes'])} ({growth})")
    stored, held = format_size(plan["weight_bytes"]), format_size(plan["weight_memory"])
    types = f" ({plan['weight_types']})" if plan["weight_types"] else ""
    print(f"Weights  {stored} stored{types}, {held} if held in memory")
    budget = format_size(plan["cache_budget"])
    print(f"Memory   {format_size(plan['available_memory'])} available; the cache's budget is {budget}")
    if ranks > 1:
        decode, prefill = (format_size(plan[f"{phase}_bytes_sent"]) for phase in ("decode", "prefill"))
        print(f"Traffic  {decode} sent for a generated token, and {prefill} for a token of a prompt")


def _kept(track: dict[str, Any]) -> str:
    if track["bounded"]:
        return "the latest rows"
    return "a row a token" if track["tokens_per_row"] == 1 else f"a row per {track['tokens_per_row']} tokens"


def _notes(plan: Plan, options: _core.EngineOptions) -> Iterator[str]:
    if plan["weights_fit"]:
        yield "The weights fit in memory."
    else:
        yield "The weights do not fit in memory. They are read from disk as they are needed, which is slower."
    yield _judge_cache(plan)
    if plan["weights_fit"] and not plan["both_fit"] and plan["kv_memory_needed"] < plan["available_memory"]:
        yield "A cache of that size leaves too little memory for the weights, so the process may run out."
    if not plan["cache_fits"]:
        yield f"--kv-dir DIR runs it from a disk with {format_size(plan['cache_bytes'])} free, more slowly."
    if not plan["cache_fits"] and plan["kv_cache_dtype"] not in ("fp8", "int8"):
        smaller = "fp8" if plan["model_type"].startswith("deepseek") or options.dtype == "float32" else "int8"
        yield f"--kv-cache-dtype {smaller} makes the cache smaller."
    if plan["context"] > plan["max_model_len"]:
        limit, remedy = (
            ("the model's length", "--hf-overrides extends it with YaRN")
            if options.max_model_len is None
            else ("--max-model-len", "that is raised")
        )
        yield f"The context is past {limit}, {plan['max_model_len']:,}, and is refused unless {remedy}."


def _judge_cache(plan: Plan) -> str:
    if plan["cache_fits"]:
        return "The cache fits."
    needed = plan["kv_memory_needed"]
    if needed >= plan["available_memory"]:
        return f"The cache does not fit in memory: it needs {format_size(needed)}."
    return (
        f"The cache does not fit its budget, which holds {plan['kv_capacity_tokens']:,} tokens. "
        f"A longer request is refused; --kv-memory {needed >> 20}MiB makes room."
    )
