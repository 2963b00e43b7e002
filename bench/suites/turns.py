"""How many tokens each turn of an agent computes, with Qwen3.5-27B's recurrent state."""

import argparse
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from bench import process
from bench.checkpoints import CACHE
from bench.machine import Ceilings
from bench.markdown import table
from bench.suites import positive

MIB = 2**20


@dataclass
class TurnsResults:
    turns: list[dict[str, float]]  # as bench.turns prints them
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        rows = [["Turn", "Prompt", "New tokens", "Computed", "Seconds", "Memory, MiB", "Disk, MiB"]]
        for number, turn in enumerate(self.turns, 1):
            counts = [number, turn["prompt"], turn["added"], turn["computed"], turn["seconds"]]
            rows.append([f"{cell:,.0f}" for cell in (*counts, turn["memory"] / MIB, turn["disk"] / MIB)])
        return table(rows)


def add_arguments(add: Callable[..., object]) -> None:
    add("--turns", type=positive, default=20)
    add("--turns-memory", default="2GiB", metavar="SIZE", help="the kv_memory of the agent's engine")
    add("--turns-restart", action="store_true", help="give each turn a new engine, with one kv_dir")


def run(arguments: argparse.Namespace) -> TurnsResults:
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        options = [
            str(arguments.turns),
            arguments.turns_memory,
            *([folder] if arguments.turns_restart else []),
        ]
        outcome = process.run_module("bench.turns", *options, threads=arguments.threads)
    return TurnsResults([json.loads(line) for line in outcome.lines])
