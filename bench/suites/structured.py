"""Decode under a JSON Schema against free decode, and whether the answers validate, on real weights."""

import argparse
import json
import os
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import process
from bench.checkpoints import absolute, prepared
from bench.machine import Ceilings
from bench.markdown import table, with_range
from bench.suites import positive, say

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Answer = dict[str, Any]  # as bench.structured prints it


@dataclass
class StructuredResults:
    model: str
    answers: list[Answer] = field(default_factory=list)
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        rows = [["Answer", "Tokens", "Steps", "Free, tokens/s", "Constrained", "Ratio"]]
        for task in dict.fromkeys(answer["task"] for answer in self.answers if "task" in answer):
            rows.append([task, *cells([answer for answer in self.answers if answer.get("task") == task])])
        verdicts = Counter(answer["verdict"] for answer in self.answers if "verdict" in answer)
        counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        text = f"{self.model}, greedy. Medians, with the range of the runs.\n\n{table(rows)}"
        return f"{text}\n\nOf {verdicts.total()} schemas: {counts}." if verdicts else text


def cells(answers: list[Answer]) -> list[str]:
    """The ratio is the median of those of neighbouring runs, since the machine's speed drifts."""
    free, bound = ([one["seconds"] for one in answers if one["constrained"] == on] for on in (False, True))
    first = next(answer for answer in answers if answer["constrained"])
    ratio = statistics.median(one / other for one, other in zip(free, bound, strict=True))
    speeds = (with_range(side, lambda seconds: first["tokens"] / seconds) for side in (free, bound))
    return [str(first["tokens"]), str(first["steps"]), *speeds, f"{ratio:.2f}×"]


def add_arguments(add: Callable[..., object]) -> None:
    add(
        "--structured-model",
        default=os.environ.get("FARSPAN_TEST_MODEL") or MODEL,
        help="a folder or a hub name",
    )
    add("--structured-tokens", type=positive, default=128, help="of a timed answer, at most")
    add("--structured-rounds", type=int, default=7, help="timed pairs of answers to each task")
    add(
        "--schemas",
        nargs="*",
        type=Path,
        default=[],
        metavar="FILE",
        help="JSON Schemas to answer and validate",
    )


def run(arguments: argparse.Namespace) -> StructuredResults:
    results = StructuredResults(arguments.structured_model)
    say("Structured output")
    job = {
        "model": str(prepared("folder", absolute(results.model))),
        "threads": arguments.threads,
        "tokens": arguments.structured_tokens,
        "rounds": arguments.structured_rounds,
        "schemas": [str(path.resolve()) for path in arguments.schemas],
    }
    try:
        lines = process.run_module("bench.structured", json.dumps(job), threads=arguments.threads).lines
    except process.ChildError as error:
        say(str(error))
        results.failed = True
    else:
        results.answers = list(map(json.loads, lines))
    results.failed |= any(answer.get("verdict") == "invalid" for answer in results.answers)
    return results
