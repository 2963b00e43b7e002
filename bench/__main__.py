"""Times Farspan and its peers, one process at a time, against this machine's ceilings."""

import argparse
import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path

from bench import machine, process, report
from bench.checkpoints import SHAPES, read_config
from bench.contenders import Contender, Job, LeftOutError, Measurement
from bench.contenders.farspan_engine import Farspan
from bench.contenders.llama_cpp import LlamaCpp
from bench.contenders.transformers_peer import Transformers
from bench.workload import DECODE_TOKENS, Case, Costs, standard_cases


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    model = os.environ.get("FARSPAN_TEST_MODEL") or "random-qwen3-0.6b"
    add("--model", default=model, help=f"a folder, a hub name, or one of {', '.join(SHAPES)}")
    engines = [Farspan.name, Transformers.name, LlamaCpp.name]
    add("--only", nargs="+", choices=engines, default=engines, help="the engines to run")
    cases = [case.name for case in standard_cases(long=1, repeats=1, long_repeats=1)]
    add("--cases", nargs="+", choices=cases, default=cases, help="the cases to run")
    add("--long", type=positive, default=8192, help="tokens of the long cases, if the model has room")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)), help="for every engine")
    add("--repeats", type=positive, default=5, help="runs of each case")
    add("--long-repeats", type=positive, default=2, help="runs of the long prefill")
    add("--exhaustive", action="store_true", help="try the peers' settings on the long cases at full length")
    add("--llama-bench", type=os.path.abspath, help="path of llama.cpp's llama-bench")
    add("--json", type=Path, default=process.ROOT / "build/bench.json", help="where every sample is written")
    return parser.parse_args()


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def measure_at_best(contender: Contender, job: Job, trial: Case) -> tuple[Measurement, list[Measurement]]:
    """The job under the settings that are fastest on `trial`, and the trials that chose them."""

    def measure(job: Job) -> Measurement:
        measurement = contender.measure(job)
        say(f"{contender.name} {job.settings or ''} {job.case.title}: {report.speed(measurement)}")
        return measurement

    if len(contender.choices) == 1:
        return measure(replace(job, settings=contender.choices[0])), []
    trials = [measure(replace(job, case=trial, settings=settings)) for settings in contender.choices]
    best = min(trials, key=lambda measurement: measurement.median_seconds)
    return best if trial == job.case else measure(replace(job, settings=best.settings)), trials


def main() -> int:
    arguments = parse_arguments()
    threads = arguments.threads
    model = os.path.abspath(arguments.model) if os.path.isdir(arguments.model) else arguments.model
    say(f"Preparing {model}")
    prepare = [sys.executable, "-m", "bench.checkpoints", "folder", model]
    folder = Path(process.run(prepare, threads=threads).lines[-1])
    config = read_config(folder)
    long = min(arguments.long, config["max_position_embeddings"] - 2 * DECODE_TOKENS)
    cases = standard_cases(long=long, repeats=arguments.repeats, long_repeats=arguments.long_repeats)
    contenders = [Farspan(), Transformers(), LlamaCpp(arguments.llama_bench)]
    contenders = [contender for contender in contenders if contender.name in arguments.only]

    say("Measuring the ceilings")
    results = report.Results(
        model=arguments.model,
        machine=machine.describe(),
        threads=threads,
        costs=Costs.from_config(config),
        ceilings=machine.measure_ceilings(threads),
        cases=[case for case in cases if case.name in arguments.cases],
    )
    status = 0
    # Case by case, so that the figures which are compared are taken close in time.
    for case in results.cases:
        for contender in list(contenders):
            trial = case if arguments.exhaustive else contender.trial(case)
            try:
                measurement, trials = measure_at_best(contender, Job(folder, threads, case, {}), trial)
            except LeftOutError as reason:
                results.left_out.append(f"{contender.name}: {reason}.")
                contenders.remove(contender)
            except (process.ChildError, OSError) as error:
                say(str(error))
                results.left_out.append(f"{contender.name} failed on {case.title}.")
                status = 1
            else:
                results.measurements.setdefault(contender.name, {})[case.name] = measurement
                results.trials.setdefault(contender.name, []).extend(trials)
    # A ceiling taken in a slow moment would flatter every share.
    say("Measuring the ceilings again")
    results.ceilings = machine.measure_ceilings(threads, results.ceilings)

    print(report.markdown(results))
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(asdict(results), indent=1) + "\n")
    say(f"Wrote {arguments.json}")
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except process.ChildError as error:
        sys.exit(str(error))
