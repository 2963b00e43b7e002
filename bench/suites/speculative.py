"""Decode with speculative="ngram" against plain decode, on real weights and a long prompt."""

import argparse
import json
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from bench import process
from bench.checkpoints import absolute, prepared
from bench.machine import Ceilings
from bench.markdown import table, with_range
from bench.suites import positive, say

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
MIB = 2**20

Answer = dict[str, Any]  # as bench.drafts prints it


@dataclass
class SpeculativeResults:
    model: str
    answers: dict[str, list[Answer]] = field(default_factory=dict)  # by where the cache is
    failed: bool = False

    def groups(self) -> Iterable[tuple[str, list[Answer]]]:
        for place, answers in self.answers.items():
            for task in dict.fromkeys(answer["task"] for answer in answers):
                yield f"{task}, {place}", [answer for answer in answers if answer["task"] == task]

    def markdown(self, ceilings: Ceilings) -> str:
        head = ["Task", "Tokens in, out", "Plain, tokens/s", "Speculative", "Ratio", "Drafts accepted"]
        rows = [[*head, "Plain reads, MiB a step", "Same tokens"]]
        rows += [[title, *cells(answers)] for title, answers in self.groups()]
        return f"{self.model}, greedy. Medians, with the range of the runs.\n\n{table(rows)}"


def same_tokens(answers: list[Answer]) -> bool:
    return all(answer["token_ids"] == answers[0]["token_ids"] for answer in answers)


def cells(answers: list[Answer]) -> list[str]:
    plain, drafting = ([each for each in answers if each["speculative"] == on] for on in (False, True))
    tokens = len(plain[0]["token_ids"])
    seconds = [[answer["seconds"] for answer in side] for side in (plain, drafting)]
    return [
        f"{plain[0]['prompt_tokens']}, {tokens}",
        *(with_range(side, lambda one: (tokens - 1) / one) for side in seconds),
        f"{statistics.median(seconds[0]) / statistics.median(seconds[1]):.2f}×",
        f"{drafting[0]['accepted_drafts']} of {drafting[0]['drafted_tokens']}",
        f"{plain[0]['disk_bytes_read'] / max(plain[0]['steps'], 1) / MIB:.0f}",
        "yes" if same_tokens(answers) else "**no**",
    ]


def add_arguments(add: Callable[..., object]) -> None:
    add("--draft-model", default=os.environ.get("FARSPAN_TEST_MODEL") or MODEL, help="a folder or a hub name")
    add("--draft-prompt", type=positive, default=7000, help="tokens of the prompts, roughly")
    add("--draft-tokens", type=positive, default=128, help="of an answer, at most; half as many on disk")
    add("--draft-rounds", type=positive, default=3, help="turns of each engine on each task")
    add("--draft-budget", type=positive, default=48, help="kv_memory in MiB, for the cache on disk")


def run(arguments: argparse.Namespace) -> SpeculativeResults:
    results = SpeculativeResults(arguments.draft_model)
    model = absolute(results.model)
    places: dict[str, tuple[int, dict[str, int]]] = {
        "in memory": (arguments.draft_tokens, {}),
        "on disk": (-(-arguments.draft_tokens // 2), {"kv_memory": arguments.draft_budget * MIB}),
    }
    arguments.tier_dir.mkdir(parents=True, exist_ok=True)
    # Every engine finds the document there, once the first has computed it.
    with tempfile.TemporaryDirectory(dir=arguments.tier_dir) as kv_dir:
        for place, (new_tokens, budget) in places.items():
            say(f"Speculative decoding, {place}")
            job = {
                "model": str(prepared("folder", model)),
                "tokens": arguments.draft_prompt,
                "new_tokens": new_tokens,
                "rounds": arguments.draft_rounds,
                "options": {"threads": arguments.threads, "kv_dir": kv_dir, **budget},
            }
            try:
                lines = process.run_module("bench.drafts", json.dumps(job), threads=arguments.threads).lines
            except process.ChildError as error:
                say(str(error))
                results.failed = True
            else:
                results.answers[place] = list(map(json.loads, lines))
    results.failed |= not all(same_tokens(answers) for _, answers in results.groups())
    return results
