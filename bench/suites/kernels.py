"""The kernels of farspan.ops, each beside PyTorch at its fastest, and beside its ceiling."""

import argparse
import json
from collections.abc import Callable

from bench import process
from bench.kernels.cases import CASES, SHRINK_FACTORS
from bench.kernels.results import KernelResults, Measurement, summary
from bench.suites import positive, say


def add_arguments(add: Callable[..., object]) -> None:
    kinds = list(dict.fromkeys(case.kind for case in CASES.values()))
    names = [*kinds, *CASES]
    add("--kernel-cases", nargs="+", choices=names, default=kinds, metavar="CASE", help=", ".join(names))
    add("--kernel-no-peer", action="store_true", help="time Farspan alone, which leaves its values unchecked")
    add("--kernel-rounds", type=positive, default=7, help="rounds of each case, at most")
    add("--kernel-shrink", type=int, choices=SHRINK_FACTORS, default=1, help="divides sizes, for a dry run")


def run(arguments: argparse.Namespace) -> KernelResults:
    chosen = [case for case in CASES.values() if {case.name, case.kind} & set(arguments.kernel_cases)]
    shrink = arguments.kernel_shrink
    results = KernelResults([case.shrunk(shrink) for case in chosen])
    options = [f"--threads={arguments.threads}", f"--rounds={arguments.kernel_rounds}", f"--shrink={shrink}"]
    if arguments.kernel_no_peer:
        options.append("--no-peer")
    for case in results.cases:
        try:
            outcome = process.run_module("bench.kernels", case.name, *options, threads=arguments.threads)
        except process.ChildError as error:
            say(str(error))
            results.failed = True
        else:
            results.measurements[case.name] = Measurement(**json.loads(outcome.lines[-1]))
            say(summary(case, results.measurements[case.name]))
    return results
