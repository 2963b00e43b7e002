"""How often an answer's first source holds its fact, beside a search by words, and what sources cost."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import process
from bench.checkpoints import absolute, prepared
from bench.machine import Ceilings
from bench.markdown import table
from bench.suites import positive, say

MODELS = ["HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
_METHODS = {
    "attention": "Attention",
    "question": "BM25 on the question",
    "question and answer": "BM25 on the question and the answer",
}

Answer = dict[str, Any]  # as bench.sources prints it


@dataclass
class SourcesResults:
    half: str
    answers: dict[str, list[Answer]] = field(default_factory=dict)  # by model
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        if not self.answers:
            return "Sources were not measured: that needs --books."
        rows = [["Model", "Wording", "Right answers", *_METHODS.values(), "The model's added time"]]
        for model, answers in self.answers.items():
            timed = [answer for answer in answers if answer["is_timed"]]
            cost = sum(one["seconds"] for one in timed) / sum(one["plain_seconds"] for one in timed) - 1
            for wording in ("shared", "other"):
                asked = [answer for answer in answers if answer["wording"] == wording]
                right = [answer for answer in asked if answer["is_right"]]
                found = [str(sum(answer["found"][method] for answer in right)) for method in _METHODS]
                rows.append([model, wording, f"{len(right)} of {len(asked)}", *found, f"{cost:.0%}"])
        return f"Right answers whose first source holds the fact, in the {self.half} half.\n\n{table(rows)}"


def add_arguments(add: Callable[..., object]) -> None:
    add("--books", nargs="*", type=Path, default=[], metavar="FILE", help="six novels, as plain text")
    add("--sources-models", nargs="+", default=MODELS, metavar="MODEL", help="folders or hub names")
    add("--sources-half", choices=["tuning", "test"], default="test", help="change the method on tuning only")
    add("--sources-characters", type=positive, default=20000, help="taken from each book")


def run(arguments: argparse.Namespace) -> SourcesResults:
    results = SourcesResults(arguments.sources_half)
    for model in arguments.sources_models if arguments.books else []:
        say(f"Sources, with {model}")
        job = {
            "model": str(prepared("folder", absolute(model))),
            "threads": arguments.threads,
            "half": results.half,
            "books": [str(path.resolve()) for path in arguments.books],
            "characters": arguments.sources_characters,
        }
        try:
            lines = process.run_module("bench.sources", json.dumps(job), threads=arguments.threads).lines
        except process.ChildError as error:
            say(str(error))
            results.failed = True
        else:
            results.answers[model] = list(map(json.loads, lines))
    return results
