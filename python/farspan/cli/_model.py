"""The model that a command opens. Every argument of `LLM` is a flag."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from farspan import LLM, SamplingParams
from farspan.cli import _flags
from farspan.cli._flags import switch, value
from farspan.cli._values import count, json_value, limit

ENGINE_FLAGS = {
    "revision": value(str, "NAME", "a branch, tag or commit of a model on the hub"),
    "dtype": value(
        str,
        "TYPE",
        "the tuned path: auto, bfloat16 (12 bits stored) or float16 (16); or float32",
    ),
    "device": value(str, "NAME", "auto, which is the CPU, cpu or cuda"),
    "threads": value(int, "N", "default: what affinity and the cgroup allow"),
    "max_model_len": value(limit, "N", "tokens of a prompt and its answer; default: the model's length"),
    "max_num_seqs": value(count, "N", "requests that run at once; default 64"),
    "max_num_batched_tokens": value(count, "N", "the most tokens of one step; default 2048"),
    "kvcache_block_size": value(count, "N", "tokens per page; default 128"),
    "enable_prefix_caching": switch("reuse the computed start of an earlier prompt; on by default"),
    "kv_cache_dtype": value(str, "TYPE", "auto; float16; or in 8 bits int8, or for DeepSeek fp8"),
    "kv_memory": value(str, "SIZE", "the cache's RAM, such as 512MiB; default: sized from free memory"),
    "kv_dir": value(
        str, "DIR", "a folder where the cache goes on beyond --kv-memory, and outlives the process"
    ),
    "kv_disk": value(str, "SIZE", "the most that --kv-dir holds; default: four fifths of the free space"),
    "hf_overrides": value(json_value, "JSON", "an object laid over config.json, for YaRN say"),
    "enable_cpu_offload": switch("keep the cache in RAM, and stream it through the GPU"),
    "num_gpu_blocks": value(int, "N", "the GPU's slots for that; without it, the pages of the cache"),
    "gpu_memory_utilization": value(float, "SHARE", "of the GPU's memory; default 0.9"),
    "enforce_eager": switch("decode without CUDA graphs"),
    "tensor_parallel_size": value(
        int, "N", "ranks that share the model, each with its threads and cache; needs MPI"
    ),
    "launcher": value(
        str, "COMMAND", "what starts them, such as 'mpirun --host a,b' or srun; default: all here"
    ),
    "quantization": value(str, "TYPE", "int8: round the weights as they are loaded, for speed and memory"),
    "speculative": value(str, "METHOD", "ngram: draft tokens from the context; the output is the same"),
}


def add_model_arguments(
    parser: argparse.ArgumentParser, *, optional: bool = False, flags: _flags.Flags = ENGINE_FLAGS
) -> None:
    nargs = "?" if optional else None
    parser.add_argument("model", metavar="MODEL", nargs=nargs, help="a folder or a hub name")
    _flags.add(parser, "engine", flags)


def hide_downloads_if_quiet(arguments: argparse.Namespace) -> None:
    """Their bars are hidden from a log too, where every redraw would stay."""
    if arguments.quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # read when a hub name imports the library


@contextmanager
def interruptible_load(ranks: int) -> Iterator[None]:
    """Python's handler would run only after the load, which without ranks has nothing to clean up."""
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler and ranks == 1:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def open_model(arguments: argparse.Namespace) -> LLM:
    hide_downloads_if_quiet(arguments)
    keywords = _flags.given(arguments, ENGINE_FLAGS)
    with interruptible_load(keywords.get("tensor_parallel_size", 1)):
        return LLM(arguments.model, **keywords)


def require_room(llm: LLM, prompt_tokens: int, params: SamplingParams) -> None:
    """Has the engine refuse a request that can never fit, before time goes into it or into shorter ones."""
    llm.stream([0] * prompt_tokens, params).close()
