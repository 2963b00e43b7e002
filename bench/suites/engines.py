"""Whole models: prefill, decode, time to the first token and peak memory, one engine at a time."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bench import process
from bench.checkpoints import SHAPES, read_config
from bench.contenders import Contender, Job, LeftOutError, Measurement
from bench.contenders.farspan_engine import Farspan
from bench.contenders.llama_cpp import LlamaCpp
from bench.contenders.transformers_peer import Transformers
from bench.suites import positive, say
from bench.suites.engine_tables import EngineResults, speed
from bench.workload import DECODE_TOKENS, Case, Costs, standard_cases


def add_arguments(add: Callable[..., object]) -> None:
    model = os.environ.get("FARSPAN_TEST_MODEL") or "random-qwen3-0.6b"
    add("--model", default=model, help=f"a folder, a hub name, or one of {', '.join(SHAPES)}")
    engines = [Farspan.name, Transformers.name, LlamaCpp.name]
    add("--only", nargs="+", choices=engines, default=engines, help="the engines to run")
    cases = [case.name for case in standard_cases(long=1, repeats=1, long_repeats=1)]
    add("--cases", nargs="+", choices=cases, default=cases, help="the cases to run")
    add("--long", type=positive, default=8192, help="tokens of the long cases, if the model has room")
    add("--repeats", type=positive, default=5, help="runs of each case")
    add("--long-repeats", type=positive, default=2, help="runs of the long prefill")
    add("--exhaustive", action="store_true", help="choose the peers' settings on each case in full")
    add("--llama-bench", type=os.path.abspath, help="path of llama.cpp's llama-bench")


def measure_at_best(contender: Contender, job: Job, trial: Case) -> tuple[Measurement, list[Measurement]]:
    """The job under the settings that are fastest on `trial`, and the trials that chose them."""

    def measure(job: Job) -> Measurement:
        measurement = contender.measure(job)
        say(f"{contender.name}, {job.case.title} {job.settings or ''}: {speed(measurement)}")
        return measurement

    axes = contender.axes(job.case)
    best = {name: value for axis in axes for name, value in axis[0].items()}
    trials: list[Measurement] = []
    for axis in axes:
        for settings in (best | choice for choice in axis):
            if all(settings != earlier.settings for earlier in trials):
                trials.append(measure(replace(job, case=trial, settings=settings)))
        best = min(trials, key=lambda measurement: min(measurement.seconds)).settings
    return measure(replace(job, settings=best)), trials


def run(arguments: argparse.Namespace) -> EngineResults:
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

    results = EngineResults(
        model=arguments.model,
        costs=Costs.from_config(config),
        cases=[case for case in cases if case.name in arguments.cases],
    )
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
                results.failed = True
            else:
                results.measurements.setdefault(contender.name, {})[case.name] = measurement
                results.trials.setdefault(contender.name, []).extend(trials)
    return results
