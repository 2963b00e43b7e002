"""Times Farspan and its peers against this machine's ceilings, and prints the results as Markdown."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from bench import machine, process
from bench.markdown import figure, table
from bench.suites import Suite, accuracy, engines, kernels, layers, positive, ranks, say, server, tiers

SUITES: dict[str, Suite] = {
    "engines": engines,
    "kernels": kernels,
    "layers": layers,
    "tiers": tiers,
    "server": server,
    "ranks": ranks,
    "accuracy": accuracy,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--suites", nargs="*", choices=SUITES, default=list(SUITES), help="with none, only the ceilings")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for every engine")
    add("--json", type=Path, default=process.ROOT / "build/bench.json", help="where every sample is written")
    for name, suite in SUITES.items():
        suite.add_arguments(parser.add_argument_group(name, suite.__doc__).add_argument)
    return parser.parse_args()


def ceiling_table(ceilings: machine.Ceilings) -> str:
    rows = [["Ceiling", "Rate", "Reached with"]]
    for name, ceiling in ceilings.items():
        unit = "GB/s" if name.startswith("memory") else "GFLOP/s"
        rows.append([name, f"{figure(ceiling.per_second / 1e9)} {unit}", ceiling.method])
    return table(rows)


def main() -> int:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    say("Measuring the ceilings")
    ceilings = machine.measure_ceilings(arguments.threads)
    results = {name: SUITES[name].run(arguments) for name in arguments.suites}
    if results:
        # A ceiling taken in a slow moment would flatter every share.
        say("Measuring the ceilings again")
        ceilings = machine.measure_ceilings(arguments.threads, ceilings)

    record = {
        "format": 1,
        "machine": machine.describe(),
        "threads": arguments.threads,
        "ceilings": ceilings,
        "suites": results,
    }
    arguments.json.write_text(json.dumps(record, default=asdict, indent=1) + "\n")
    say(f"Wrote {arguments.json}")
    sections = [result.markdown(ceilings) for result in results.values()]
    print(
        f"{record['machine']}; threads: {arguments.threads}.", ceiling_table(ceilings), *sections, sep="\n\n"
    )
    return int(any(result.failed for result in results.values()))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (process.ChildError, OSError) as error:
        sys.exit(f"bench: {error}")
