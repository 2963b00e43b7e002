"""Decode with speculative="mtp" against plain decode, with a head whose share of right guesses is given."""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from bench import hybrid_gguf, process
from bench.checkpoints import prepared
from bench.machine import Ceilings
from bench.markdown import table, with_range
from bench.suites import positive, say

MODEL = "random-qwen3.5-9b"
RATES = [0, 40, 60, 80, 95]

Turn = dict[str, Any]  # as bench.head_drafts prints it


@dataclass
class MtpResults:
    turns: list[Turn] = field(default_factory=list)
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        rows = [["Right guesses", "Plain, tokens/s", "With drafts", "Ratio", "Tokens a step", "Accepted"]]
        for rate in dict.fromkeys(turn["rate"] for turn in self.turns):
            rows.append([f"{rate}%", *cells([turn for turn in self.turns if turn["rate"] == rate])])
        return f"{MODEL} in Q4_K_M, greedy. Medians, with the range of the runs.\n\n{table(rows)}"


def cells(turns: list[Turn]) -> list[str]:
    seconds = [[turn[side]["seconds_per_token"] for turn in turns] for side in ("plain", "drafting")]
    total = {name: sum(turn["drafting"][name] for turn in turns) for name in turns[0]["drafting"]}
    return [
        *(with_range(side, lambda one: 1 / one) for side in seconds),
        f"{statistics.median(seconds[0]) / statistics.median(seconds[1]):.2f}×",
        f"{total['tokens'] / total['steps']:.2f}",
        f"{total['accepted_drafts']} of {total['drafted_tokens']}",
    ]


def add_arguments(add: Callable[..., object]) -> None:
    add("--mtp-tokens", type=positive, default=100, help="of a run with drafts")
    add("--mtp-rounds", type=positive, default=3, help="turns of each engine at each rate")


def run(arguments: argparse.Namespace) -> MtpResults:
    say("Drafts from the model's own head")
    job = {
        "file": str(prepared(MODEL, *map(str, RATES), module=hybrid_gguf.__name__)),
        "rates": RATES,
        "tokens": arguments.mtp_tokens,
        "rounds": arguments.mtp_rounds,
        "threads": arguments.threads,
    }
    try:
        lines = process.run_module("bench.head_drafts", json.dumps(job), threads=arguments.threads).lines
    except process.ChildError as error:
        say(str(error))
        return MtpResults(failed=True)
    return MtpResults(list(map(json.loads, lines)))
