"""Works out a model's memory at a context length, or the tokens, memory and time of some files.

It downloads no weights.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from farspan import _core
from farspan._options import OPTIONS
from farspan._sizes import format_size
from farspan._sources import find_config
from farspan.cli import _flags
from farspan.cli._estimate import Estimate
from farspan.cli._extension import Plan, extend, options_of, plan_for
from farspan.cli._input import add_file_arguments, read_files
from farspan.cli._model import ENGINE_FLAGS, TEXT_FLAGS, add_model_arguments, hide_downloads_if_quiet
from farspan.cli._output import print_json, print_table
from farspan.cli._prompt import add_template_arguments
from farspan.cli._values import count

# The command plans for a KV cache that needs no disk.
_LEFT_OUT = {"kv_dir", "kv_disk", "enforce_eager", "launcher"}
_FLAGS = {keyword: flag for keyword, flag in ENGINE_FLAGS.items() if keyword not in _LEFT_OUT} | {
    "context": _flags.value(
        count, "N", "tokens, such as 128K; default: what --file needs, or the model's length"
    )
}
_FOR_A_PROMPT = ("system", "think", "encoding", *TEXT_FLAGS)
# These keys of a footprint serve only the advice and the time left.
_INTERNAL = ("extension", "flops_per_token", "flops_per_key", "min_kv_memory", "model_len")
_SNAPSHOTS_FOR_A_TURN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, flags=_FLAGS)
    parser.add_argument("prompt", metavar="PROMPT", nargs="?", help="a question to count with the files")
    add_file_arguments(parser)
    add_template_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    keywords = _flags.given(arguments, _FLAGS)
    context = keywords.pop("context", None)
    options = options_of(keywords)
    has_prompt = bool(arguments.file or arguments.prompt)
    if not has_prompt and (unused := [n for n in _FOR_A_PROMPT if getattr(arguments, n, None) is not None]):
        raise ValueError(f"{_flags.spell(unused[0])} needs --file or a PROMPT")
    documents = read_files(arguments)
    hide_downloads_if_quiet(arguments)
    with find_config(arguments.model, keywords.get("revision"), with_tokenizer=has_prompt) as path:
        keywords, on_length = (keywords, []) if context is None else _extend(path, keywords, context)
        estimate = Estimate.of(path, arguments, keywords, documents) if has_prompt else None
        found = plan_for(path, keywords, context or (estimate.context if estimate else None))
    plan = {"model": arguments.model} | {key: found[key] for key in found if key not in _INTERNAL}
    notes = [
        *(_notes_for_cpu(plan, options) if plan["device"] == "cpu" else _notes_for_gpu(plan)),
        *on_length,
    ]
    if estimate and estimate.advice:
        notes.append(estimate.advice[0].upper() + estimate.advice[1:])
    if arguments.json:
        print_json({**plan, **(estimate.fields() if estimate else {}), "notes": notes})
    else:
        _print_plan(plan)
        print(*(estimate.lines(weights_fit=plan["weights_fit"]) if estimate else []), "", *notes, sep="\n")
    return 0


def _extend(path: Path, keywords: dict[str, Any], context: int) -> tuple[dict[str, Any], list[str]]:
    """The keywords that --context leads to in the other commands, and a note on them."""
    try:
        keywords, extension = extend(path, keywords, context)
    except ValueError as refusal:  # If the model is at fault, the plan raises it again.
        return keywords, [f"The other commands refuse this: {refusal}."]
    if extension is None:
        return keywords, []
    return keywords, [f"The context is past the model's length. With --context, {extension.describe()}."]


def _print_plan(plan: Plan) -> None:
    print(f"{plan['model']} ({plan['model_type']}), one sequence of {plan['context']:,} tokens\n")
    if (ranks := plan["tensor_parallel_size"]) > 1:
        print(f"For each of {ranks} ranks, were they all on this machine:\n")
    rows = [["track", "count", "keeps", "size"]]
    for track in plan["tracks"]:
        rows.append([track["name"], str(track["count"]), _kept(track), format_size(track["bytes"])])
    print_table(rows)
    growth = f"{plan['kv_cache_dtype']}, growing by {plan['kv_bytes_per_token']:,} bytes a token"
    print(f"\nDevice   {': '.join(filter(None, [plan['device'], plan['device_reason']]))}")
    print(f"Cache    {format_size(plan['cache_bytes'])} ({growth})")
    if state := plan["state_bytes"]:
        print(
            f"State    {format_size(state)} of that, at any length; each snapshot of it takes as much again"
        )
    stored, held = format_size(plan["weight_bytes"]), format_size(plan["weight_memory"])
    types = f" ({plan['weight_types']})" if plan["weight_types"] else ""
    memory, budget = format_size(plan["available_memory"]), format_size(plan["cache_budget"])
    if plan["device"] == "cpu":
        print(f"Weights  {stored} stored{types}, {held} if held in memory")
        print(f"Memory   {memory} available; the KV cache's budget is {budget}")
    else:
        loaded, on_gpu = format_size(plan["gpu_weight_memory"]), format_size(plan["gpu_memory"])
        print(f"Weights  {stored} stored{types}; loading takes {loaded} of the GPU")
        if first := plan["n_cpu_moe"]:
            layers = f"the first {first} of {plan['layers']} layers (--n-cpu-moe {first})"
            print(f"Experts  {held} in RAM, of {layers}")
        budget += ", on the GPU" if plan["cache_on_gpu"] else ", in pinned RAM"
        print(
            f"Memory   {on_gpu} of the GPU and {memory} of RAM available; the KV cache's budget is {budget}"
        )
    if ranks > 1:
        decode, prefill = (format_size(plan[f"{phase}_bytes_sent"]) for phase in ("decode", "prefill"))
        print(f"Traffic  {decode} sent for a generated token, and {prefill} for a token of a prompt")


def _kept(track: dict[str, Any]) -> str:
    if track["tokens_per_row"] == 0:
        return "one state"
    if track["bounded"]:
        return "the latest rows"
    return "a row a token" if track["tokens_per_row"] == 1 else f"a row per {track['tokens_per_row']} tokens"


def _notes_for_gpu(plan: Plan) -> Iterator[str]:
    if plan["gpu_shortfall"]:
        yield f"The GPU's memory is too small: {plan['gpu_shortfall']}."
        return
    if not plan["n_cpu_moe"]:
        yield "The weights fit on the GPU."
    elif plan["weights_fit"]:
        yield "The weights fit on the GPU and in RAM."
    else:
        yield "The experts do not fit in RAM. They are read from disk as they are needed, which is slower."
    if plan["cache_fits"] or not plan["cache_on_gpu"]:
        yield _judge_cache(plan)
        return
    yield f"The KV cache does not fit on the GPU, which holds {plan['kv_capacity_tokens']:,} tokens of it."
    yield "A longer request is refused; --enable-cpu-offload keeps the KV cache in RAM, which is slower."


def _notes_for_cpu(plan: Plan, options: _core.EngineOptions) -> Iterator[str]:
    if unused := [
        name for name in _FLAGS if name in OPTIONS and OPTIONS[name].for_gpu and getattr(options, name)
    ]:
        yield f"On the CPU these have no effect: {', '.join(map(_flags.spell, unused))}."
    if plan["weights_fit"]:
        yield "The weights fit in memory."
    else:
        yield "The weights do not fit in memory. They are read from disk as they are needed, which is slower."
    yield _judge_cache(plan)
    if plan["state_bytes"] and options.enable_prefix_caching:
        yield from _notes_for_snapshots(plan)
    if plan["weights_fit"] and not plan["both_fit"] and plan["kv_memory_needed"] < plan["available_memory"]:
        yield "A cache of that size leaves too little memory for the weights, so the process may run out."
    if not plan["cache_fits"]:
        yield f"--kv-dir DIR runs it from a disk with {format_size(plan['cache_bytes'])} free, more slowly."
    if not plan["cache_fits"] and plan["kv_cache_dtype"] not in ("fp8", "int8"):
        smaller = "fp8" if plan["model_type"].startswith("deepseek") or options.dtype == "float32" else "int8"
        yield f"--kv-cache-dtype {smaller} makes the KV cache smaller."


def _notes_for_snapshots(plan: Plan) -> Iterator[str]:
    """A request needs its pages and two slots. Snapshots have what is left, up to half of the budget."""
    needed = plan["kv_memory_needed"]
    slot = (needed - plan["cache_bytes"] + plan["state_bytes"]) // 2
    snapshots = _SNAPSHOTS_FOR_A_TURN * slot
    wanted = snapshots + max(needed, snapshots)
    if plan["cache_budget"] < wanted:
        yield (
            f"The next turn of such a conversation may read it again; --kv-memory {-(-wanted >> 20)}MiB "
            f"has room for {_SNAPSHOTS_FOR_A_TURN} snapshots too, and --kv-dir DIR keeps them on a disk."
        )


def _judge_cache(plan: Plan) -> str:
    if plan["cache_fits"]:
        return "The cache fits."
    needed = plan["kv_memory_needed"]
    if needed >= plan["available_memory"]:
        return f"The KV cache does not fit in memory: it needs {format_size(needed)}."
    return (
        f"The KV cache does not fit its budget, which holds {plan['kv_capacity_tokens']:,} tokens. "
        f"A longer request is refused; --kv-memory {needed >> 20}MiB makes room."
    )
