"""Times one kernel case and prints its measurement as JSON. Run it by itself to tune or profile a kernel."""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import asdict

import torch

from bench.kernels import memory
from bench.kernels.cases import CASES, SHRINK_FACTORS, Case
from bench.kernels.compressed import Csa, Hca
from bench.kernels.gqa import Decode, Prefill
from bench.kernels.indexer import Indexer
from bench.kernels.mla import SparseMla
from bench.kernels.problem import Problem
from bench.kernels.results import Measurement, settings_text, summary
from bench.kernels.timing import DisagreementError, Search, Timer, checked_peer, take_rounds
from bench.suites import positive, say
from farspan import ops

PROBLEMS: dict[str, Callable[[Case], Problem]] = {
    "prefill": Prefill,
    "decode": Decode,
    "mla": SparseMla,
    "csa": Csa,
    "hca": Hca,
    "indexer": Indexer,
}


def measure(case: Case, *, threads: int, rounds: int, with_peer: bool) -> Measurement:
    torch.set_num_threads(threads)
    problem = PROBLEMS[case.kind](case)

    # Scratch is all that the threads and their first call add to the resident memory, less the result.
    resident = memory.reset_peak()
    ops.set_num_threads(threads)
    ours = Timer(problem, problem.farspan)
    scratch_bytes = memory.peak_bytes() - resident - ours.result.nbytes
    memory.keep_freed_memory()
    if not with_peer:
        take_rounds([ours], rounds)
        return Measurement(ours.rounds, scratch_bytes)

    trial = problem if case.stand_in() == case else PROBLEMS[case.kind](case.stand_in())
    search = Search(trial, trial.farspan(0))
    settings = search.fastest()
    peer = checked_peer(problem, settings, ours.result)
    take_rounds([ours, peer], rounds)
    return Measurement(
        ours.rounds,
        scratch_bytes,
        peer_seconds=peer.rounds,
        peer_settings=settings,
        peer_version=torch.__version__,
        peer_trials={settings_text(tried): seconds for seconds, tried in search.trials},
        difference=problem.difference(ours.result, peer.result),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    add = parser.add_argument
    add("case", choices=CASES)
    add("--threads", type=positive, default=ops.get_num_threads())
    add("--rounds", type=positive, default=7)
    add("--shrink", type=int, choices=SHRINK_FACTORS, default=1)
    add("--no-peer", action="store_true")
    arguments = parser.parse_args()
    case = CASES[arguments.case].shrunk(arguments.shrink)
    with torch.inference_mode():
        found = measure(
            case, threads=arguments.threads, rounds=arguments.rounds, with_peer=not arguments.no_peer
        )
    print(json.dumps(asdict(found)), flush=True)
    say(summary(case, found))


if __name__ == "__main__":
    try:
        main()
    except DisagreementError as error:
        sys.exit(str(error))
