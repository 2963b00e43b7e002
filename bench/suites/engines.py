"""Whole models: prefill, decode, a batch, time to the first token and peak memory, one engine at a time."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from bench import process
from bench.checkpoints import CACHE, SHAPES, absolute, prepared, read_config
from bench.contenders import Contender, Job, LeftOutError, Measurement
from bench.contenders.farspan_engine import Farspan
from bench.contenders.ik_llama_cpp import IkLlamaCpp
from bench.contenders.llama_cpp import LlamaCpp
from bench.contenders.openvino_peer import OpenVino
from bench.contenders.transformers_peer import Transformers
from bench.suites import positive, say
from bench.suites.engine_settings import Chooser, earlier_runs, pin
from bench.suites.engine_tables import EngineResults, speed
from bench.workload import DECODE_TOKENS, Case, Costs, standard_cases


def add_arguments(add: Callable[..., object]) -> None:
    model = os.environ.get("FARSPAN_TEST_MODEL") or "random-qwen3-0.6b"
    add("--model", default=model, help=f"a folder, a hub name, or one of {', '.join(SHAPES)}")
    add("--layers", type=positive, help="run only so many layers of the model's shapes, with random weights")
    add("--bits", type=int, choices=(16, 8), default=16, help="8, or 16 and up against our defaults")
    engines = [engine.name for engine in (Farspan, Transformers, LlamaCpp, IkLlamaCpp, OpenVino)]
    add("--only", nargs="+", choices=engines, default=engines, help="the engines to run")
    cases = [case.name for case in standard_cases(lengths=[1], repeats=1, long_repeats=1)]
    add("--cases", nargs="+", choices=cases, help="the cases to run, in place of the suite's own")
    add("--long", nargs="+", type=positive, default=[8192], help="tokens of the long cases, if there is room")
    add("--rounds", type=positive, default=1, help="turns of each engine on a case, each with its repeats")
    add("--repeats", type=positive, default=5, help="runs of each case, at most")
    add("--long-repeats", type=positive, default=2, help="runs of the long prefill and the batch, at most")
    add("--patience", type=positive, default=20, help="seconds beyond which a peer's case is not repeated")
    add("--exhaustive", action="store_true", help="choose the peers' settings on each case in full")
    add("--pin", nargs="+", type=pin, default=[], metavar="ENGINE:NAME=VALUE,...", help="settings to keep")
    add("--settings-from", nargs="+", type=Path, default=[], help="earlier runs' JSON, in place of trials")
    add("--llama-bench", type=os.path.abspath, help="llama.cpp's llama-bench, or its build folder")
    add("--ik-llama-bench", type=os.path.abspath, help="the same of ik_llama.cpp")
    add("--openvino", type=os.path.abspath, default=CACHE / "openvino", help="its Python environment")


def measure(contender: Contender, job: Job, results: EngineResults, chooser: Chooser) -> list[Measurement]:
    """A decode at depth goes on from the long prefill, if it would need the same prefill again."""
    contender.check(job)
    job = replace(job, settings=chooser.settings(contender, job))
    if contender.prefills_for_depth and job.case.name == "prefill-long":
        for case in results.cases:
            if case.kind == "decode" and case.depth == job.case.tokens:
                # The prefill's batch size has no effect on a decode.
                settings = chooser.settings(contender, replace(job, case=case))
                if settings | {"batch": ""} == job.settings | {"batch": ""}:
                    job = replace(job, then=case)
    return contender.measure(job)


def chosen_cases(arguments: argparse.Namespace, positions: int, usually_without: str) -> list[Case]:
    room = positions - (arguments.repeats + 1) * DECODE_TOKENS
    lengths = sorted({min(length, room) for length in arguments.long})
    cases = standard_cases(lengths=lengths, repeats=arguments.repeats, long_repeats=arguments.long_repeats)
    names = arguments.cases or {case.name for case in cases} - {usually_without}
    return [case for case in cases if case.name in names]


def run(arguments: argparse.Namespace) -> EngineResults:
    model = absolute(arguments.model)
    say(f"Preparing {model}")
    folder = prepared("folder", model)
    if arguments.layers:
        folder = prepared("shallow", str(folder), str(arguments.layers))
    config = read_config(folder)
    results = EngineResults(
        model=arguments.model,
        layers=config["num_hidden_layers"],
        costs=Costs.from_config(config, arguments.bits),
        cases=chosen_cases(arguments, config["max_position_embeddings"], usually_without="concurrent"),
    )
    runs = earlier_runs(arguments.settings_from, "engines")
    chooser = Chooser(arguments, results, (run for run in runs if run["costs"].get("bits") == arguments.bits))
    peers = [
        Transformers(),
        LlamaCpp(arguments.llama_bench),
        IkLlamaCpp(arguments.ik_llama_bench),
        OpenVino(Path(arguments.openvino)),
    ]
    jobs = [Job(folder, arguments.threads, case, {}, arguments.bits) for case in results.cases]
    compare(arguments, jobs, peers, results, chooser)
    return results


def compare(
    arguments: argparse.Namespace,
    jobs: Sequence[Job],
    peers: Sequence[Contender],
    results: EngineResults,
    chooser: Chooser,
) -> None:
    """All engines run one job before the next, so that compared figures are taken close in time."""
    contenders = [contender for contender in (Farspan(), *peers) if contender.name in arguments.only]
    for job in jobs:
        case = job.case
        waiting = [each for each in contenders if each.name not in results.of_case(case)]
        for contender in [
            each for each in waiting if case.kind == "concurrent" and not each.times_concurrent
        ]:
            results.left_out.append(f"{contender.name}: it has no case of {case.title}.")
            waiting.remove(contender)
        for contender in (each for each in waiting * arguments.rounds if each in waiting):
            its_job = replace(job, patience=arguments.patience) if contender in peers else job
            try:
                for found in measure(contender, its_job, results, chooser):
                    say(f"{contender.name}, {found.case.title} {found.settings or ''}: {speed(found)}")
                    results.add(contender.name, found)
            except LeftOutError as reason:
                results.left_out.append(f"{contender.name}: {reason}.")
                contenders.remove(contender)
                waiting.remove(contender)
            except (process.ChildError, OSError) as error:
                say(str(error))
                results.left_out.append(
                    f"{contender.name} failed on {case.title}: {process.last_line(error)}"
                )
                results.failed = True
                waiting.remove(contender)
