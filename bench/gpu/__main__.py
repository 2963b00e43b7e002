"""Prints the speed table. The status is 1 if a figure is missing or a result wrong, and not for slowness."""

import argparse
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from dataclasses import dataclass, replace

import torch

from bench import markdown
from bench.gpu import ceilings, offload
from bench.gpu.attention import Fp8Mla, Gqa, Problem, Sizes, SparseMla
from bench.gpu.timing import Figure, Place


@dataclass(frozen=True)
class Case:
    title: str
    measure: Callable[[Place], Iterable[Figure]]
    ceiling: str = ""


def attention(kind: Callable[[Place, Sizes], Problem], sizes: Sizes) -> Callable[[Place], Iterable[Figure]]:
    queries = 32 if sizes.queries == sizes.context else min(sizes.queries, 2)
    tiny = replace(sizes, context=32, queries=queries, heads=4, top_k=8, page_rows=16)
    tiny = replace(tiny, sequences=min(sizes.sequences, 2), kv_heads=min(sizes.kv_heads, 2))
    return lambda place: kind(place, tiny if place.simulated else sizes).figures()


CASES = {
    "ceilings": Case("Ceilings", ceilings.measure),
    "prefill": Case(
        "Causal GQA prefill, 16K, 32 heads over 8",
        attention(Gqa, Sizes(1, 16384, 16384, heads=32, kv_heads=8)),
        ceilings.PRODUCT,
    ),
    "decode": Case(
        "GQA decode, 32 sequences of 8K",
        attention(Gqa, Sizes(32, 8192, 1, heads=32, kv_heads=8)),
        ceilings.COPY,
    ),
    "mla-prefill": Case(
        "Sparse MLA prefill, 4K queries, 128 heads, 2K of 16K rows",
        attention(SparseMla, Sizes(1, 16384, 4096, heads=128, top_k=2048)),
        ceilings.PRODUCT,
    ),
    "mla-decode": Case(
        "Sparse FP8 decode, 128 sequences, 2 queries each, 2K of 8K rows",
        attention(Fp8Mla, Sizes(128, 8192, 2, heads=128, top_k=2048, page_rows=64)),
        ceilings.PRODUCT,
    ),
    "offload": Case(
        "Prefill of 32K, four layers of Qwen3-4B",
        offload.measure,
        offload.RESIDENT,
    ),
}
HEAD = ["Case", "Run by", "ms", "Speed", "Share of the ceiling"]


def measure(name: str, place: Place) -> list[Figure]:
    figures: list[Figure] = []
    try:
        for figure in CASES[name].measure(place):
            figures.append(figure)
    except Exception as error:
        traceback.print_exc(limit=-3)
        figures.append(Figure("", fault=repr(error)))
    return figures


def measure_apart(name: str, place: Place) -> list[Figure]:
    """A fault on the GPU spoils its process. This one never starts CUDA, so it may fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(measure, name, place).result()
        except BrokenExecutor:
            return [Figure("", fault="the process died")]


def cells(case: Case, figure: Figure, rates: dict[str, float]) -> list[str]:
    if figure.fault:
        return [figure.runner, "", f"FAILED: {figure.fault.splitlines()[0][:200]}", ""]
    fraction = f"{figure.rate / rates[case.ceiling]:.0%}" if case.ceiling in rates else ""
    speed = f"{markdown.figure(figure.rate)} {figure.unit}"
    return [figure.runner, markdown.figure(1000 * figure.seconds), speed, fraction]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--simulator", action="store_true", help="try the benchmark itself, at tiny sizes")
    arguments = parser.parse_args()
    if arguments.simulator:
        print("At tiny sizes, in the simulator or on the CPU: these figures say nothing about any GPU.\n")
    else:
        print(f"PyTorch {torch.__version__}.\n")
    print(markdown.table([HEAD]), flush=True)

    failed = False
    ceiling_rates: dict[str, float] = {}
    for name in dict.fromkeys(["ceilings", *arguments.cases]):
        figures = measure_apart(name, Place(arguments.simulator))
        rates = ceiling_rates | {figure.runner: figure.rate for figure in figures if not figure.fault}
        ceiling_rates = rates if name == "ceilings" else ceiling_rates
        for figure in figures:
            title = CASES[name].title if figure is figures[0] else ""
            print(f"| {' | '.join([title, *cells(CASES[name], figure, rates)])} |", flush=True)
            failed |= bool(figure.fault)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
