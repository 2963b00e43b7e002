"""Times Farspan and its peers against this machine's ceilings, and prints the results as Markdown."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from bench import machine, process
from bench.markdown import figure, table
from bench.suites import (
    Suite,
    accuracy,
    engines,
    gguf,
    gguf_accuracy,
    kernels,
    layers,
    mtp,
    positive,
    ranks,
    say,
    scaling,
    server,
    sources,
    speculative,
    structured,
    tiers,
    turns,
)

SUITES: dict[str, Suite] = {
    "engines": engines,
    "gguf": gguf,
    "speculative": speculative,
    "structured": structured,
    "sources": sources,
    "mtp": mtp,
    "kernels": kernels,
    "layers": layers,
    "scaling": scaling,
    "tiers": tiers,
    "turns": turns,
    "server": server,
    "ranks": ranks,
    "accuracy": accuracy,
    "gguf-accuracy": gguf_accuracy,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--suites", nargs="*", choices=SUITES, default=list(SUITES), help="with none, only the ceilings")
    add("--threads", type=positive, default=machine.default_threads(), help="for every engine")
    add("--json", type=Path, default=process.ROOT / "build/bench.json", help="where every sample is written")
    add("--avx2", action="store_true", help="hold the engines and the ceilings to AVX2")
    add("--ceilings-from", type=Path, help="an earlier run's JSON, in place of the first measurement")
    for name, suite in SUITES.items():
        suite.add_arguments(parser.add_argument_group(name, suite.__doc__).add_argument)
    return parser.parse_args()


def ceiling_table(ceilings: machine.Ceilings) -> str:
    rows = [["Ceiling", "Rate", "Reached with"]]
    for name, ceiling in ceilings.items():
        unit = "GB/s" if name.startswith("memory") else "GFLOP/s"
        rows.append([name, f"{figure(ceiling.per_second / 1e9)} {unit}", ceiling.method])
    return table(rows)


def first_ceilings(arguments: argparse.Namespace) -> machine.Ceilings:
    if not arguments.ceilings_from:
        say("Measuring the ceilings")
        return machine.measure_ceilings(arguments.threads)
    record = json.loads(arguments.ceilings_from.read_bytes())
    if (record["machine"], record["threads"]) != (machine.describe(), arguments.threads):
        sys.exit(f"bench: {arguments.ceilings_from} is of {record['machine']}; threads: {record['threads']}")
    return {name: machine.Ceiling(**fields) for name, fields in record["ceilings"].items()}


def main() -> int:
    arguments = parse_arguments()
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    if arguments.avx2:
        os.environ.update(machine.AVX2_ENVIRONMENT)
    ceilings = first_ceilings(arguments)
    results = {name: SUITES[name].run(arguments) for name in arguments.suites}
    if results:
        # A ceiling taken in a slow moment would flatter every figure that is compared with it.
        say("Measuring the ceilings again")
        ceilings = machine.measure_ceilings(arguments.threads, ceilings)

    record = {
        "format": 2,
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
