"""Whole models: prefill, decode, time to the first token and peak memory, one engine at a time."""

import argparse
import os
from collections.abc import Callable
from dataclasses import replace

from bench import process
from bench.checkpoints import SHAPES, prepared, read_config
from bench.contenders import Contender, Job, LeftOutError, Measurement, Settings
from bench.contenders.farspan_engine import Farspan
from bench.contenders.llama_cpp import LlamaCpp
from bench.contenders.transformers_peer import Transformers
from bench.suites import positive, say
from bench.suites.engine_tables import EngineResults, speed
from bench.workload import DECODE_TOKENS, Costs, standard_cases


def add_arguments(add: Callable[..., object]) -> None:
    model = os.environ.get("FARSPAN_TEST_MODEL") or "random-qwen3-0.6b"
    add("--model", default=model, help=f"a folder, a hub name, or one of {', '.join(SHAPES)}")
    engines = [Farspan.name, Transformers.name, LlamaCpp.name]
    add("--only", nargs="+", choices=engines, default=engines, help="the engines to run")
    cases = [case.name for case in standard_cases(long=1, repeats=1, long_repeats=1)]
    add("--cases", nargs="+", choices=cases, default=cases, help="the cases to run")
    add("--long", type=positive, default=8192, help="tokens of the long cases, if the model has room")
    add("--repeats", type=positive, default=5, help="runs of each case, at most")
    add("--long-repeats", type=positive, default=2, help="runs of the long prefill, at most")
    add("--patience", type=positive, default=20, help="seconds beyond which a peer's case is not repeated")
    add("--exhaustive", action="store_true", help="choose the peers' settings on each case in full")
    add("--llama-bench", type=os.path.abspath, help="path of llama.cpp's llama-bench")


def measure(contender: Contender, job: Job, *, label: str = "") -> Measurement:
    measurement = contender.measure(job)
    say(f"{label}{contender.name}, {job.case.title} {job.settings or ''}: {speed(measurement)}")
    return measurement


def fastest(trials: list[Measurement]) -> Measurement:
    return min(trials, key=lambda trial: min(trial.seconds))


def try_settings(contender: Contender, job: Job, axes: list[list[Settings]]) -> list[Measurement]:
    best = {name: value for axis in axes for name, value in axis[0].items()}
    trials: list[Measurement] = []
    for axis in axes:
        for settings in (best | choice for choice in axis):
            if all(settings != earlier.settings for earlier in trials):
                trials.append(measure(contender, replace(job, settings=settings), label="  trial of "))
        best = fastest(trials).settings
    return trials


def trial_job(contender: Contender, job: Job) -> Job:
    """Arithmetic bounds prefill, so a few layers rank the settings. Decode on so few would run from cache."""
    folder = prepared("shallow", str(job.folder)) if job.case.kind == "prefill" else job.folder
    return replace(job, folder=folder, case=contender.trial(job.case))


def work(job: Job) -> float:
    """In floating-point operations."""
    costs = Costs.from_config(read_config(job.folder))
    return job.case.tokens * (costs.linear_flop + costs.flop_per_key * job.case.keys_seen)


def measure_at_best(
    contender: Contender, job: Job, results: EngineResults, arguments: argparse.Namespace
) -> Measurement:
    case = job.case
    earlier = results.measurements.get(contender.name, {}).values()
    shorter = next((found.settings for found in earlier if found.case.kind == case.kind), {})
    if axes := contender.axes(case, {} if arguments.exhaustive else shorter):
        trial = job if arguments.exhaustive else trial_job(contender, job)
        trials = try_settings(contender, trial, axes)
        results.trials.setdefault(contender.name, []).extend(trials)
        best = fastest(trials)
        seconds_at_least = min(best.seconds) * work(job) / work(trial)
        repeats = min(case.repeats, max(1, int(arguments.patience / seconds_at_least)))
        job = replace(job, case=replace(case, repeats=repeats), settings=best.settings)
    return measure(contender, job)


def run(arguments: argparse.Namespace) -> EngineResults:
    model = os.path.abspath(arguments.model) if os.path.isdir(arguments.model) else arguments.model
    say(f"Preparing {model}")
    folder = prepared("folder", model)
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
        job = Job(folder, arguments.threads, case, {})
        for contender in list(contenders):
            try:
                measurement = measure_at_best(contender, job, results, arguments)
            except LeftOutError as reason:
                results.left_out.append(f"{contender.name}: {reason}.")
                contenders.remove(contender)
            except (process.ChildError, OSError) as error:
                say(str(error))
                results.left_out.append(f"{contender.name} failed on {case.title}.")
                results.failed = True
            else:
                results.measurements.setdefault(contender.name, {})[case.name] = measurement
    return results
