"""Single DeepSeek layers after a deep cache, beside transformers, and decode from FP8 and FP4 weights."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from bench import process
from bench.layers.cases import DEPTHS, LAYERS, MODELS, PHASES, SHALLOW
from bench.layers.results import Case, LayerResults, Steps, Stream, Trial
from bench.layers.weights import bytes_of_decode
from bench.suites import positive, say

PROGRAM = process.ROOT / "build/dev/bench/bench_layers"


def add_arguments(add: Callable[..., object]) -> None:
    add("--layer-cases", nargs="+", choices=MODELS, default=list(MODELS), help="fp8 and fp4: bandwidth")
    add("--layer-phases", nargs="+", choices=PHASES, default=list(PHASES), help="of the single layers")
    add("--layer-depths", nargs="+", choices=DEPTHS, default=list(DEPTHS), help="of the single layers")
    add("--layer-rounds", type=positive, default=5, help="of Farspan: each is a prefill or 16 decodes")
    add("--layer-no-peer", action="store_true", help="time Farspan alone, which leaves its values unchecked")
    add("--layer-peer-seconds", type=positive, default=30, help="time limit for a step of transformers")
    add("--layer-peer-gib", type=positive, help="memory limit for such a step (default: all that is free)")


def run_module(module: str, options: list[str], arguments: argparse.Namespace) -> list[str]:
    return process.run_module(f"bench.layers.{module}", *options, threads=arguments.threads).lines


def time_steps(folder: Path, phase: str, depths: list[int], arguments: argparse.Namespace) -> list[Steps]:
    numbers = [arguments.threads, PHASES[phase], arguments.layer_rounds, *depths]
    command = [str(PROGRAM), str(folder), *map(str, numbers)]
    say(" ".join(command))
    return [
        Steps(json.loads(line)["steps"]) for line in process.run(command, threads=arguments.threads).lines
    ]


def measure_layer(name: str, folder: Path, results: LayerResults, arguments: argparse.Namespace) -> None:
    phases = [phase for phase in PHASES if phase in arguments.layer_phases]
    depths = [depth for depth in DEPTHS if depth in arguments.layer_depths and LAYERS[name].reaches(depth)]
    if not depths:
        return
    cases = {}
    for phase in phases:
        found = time_steps(folder, phase, [DEPTHS[depth] for depth in depths], arguments)
        for depth, steps in zip(depths, found, strict=True):
            cases[phase, depth] = Case(name, phase, depth, steps)
    results.cases += cases.values()
    if arguments.layer_no_peer:
        return

    say(f"transformers on {LAYERS[name].title}")
    options = [name, "--phases", *phases, "--depths", *depths, f"--threads={arguments.threads}"]
    options.append(f"--seconds={arguments.layer_peer_seconds}")
    if arguments.layer_peer_gib:
        options.append(f"--gib={arguments.layer_peer_gib}")
    results.peer_version, *lines = run_module("peer_trials", options, arguments)
    for line in lines:
        trial = Trial(**json.loads(line))
        cases[trial.phase, trial.depth].trials.append(trial)


def run(arguments: argparse.Namespace) -> LayerResults:
    results = LayerResults()
    for name in dict.fromkeys(arguments.layer_cases):
        try:
            folder = Path(run_module("weights", [name], arguments)[-1])
            if name in LAYERS:
                measure_layer(name, folder, results, arguments)
            else:
                [steps] = time_steps(folder, "decode", [SHALLOW], arguments)
                results.streams.append(Stream(name, steps, bytes_of_decode(folder)))
        except process.ChildError as error:
            say(str(error))
            results.failures.append(MODELS[name].title)
            results.failed = True
    return results
