"""KL divergence from float32 on real weights and text, beside that of transformers' bfloat16."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

from bench import process
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.suites import positive, say

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
COLUMNS = {
    "tuned": "Farspan",
    "planted": "Farspan, outliers planted",
    "fp8": "FP8 cache",
    "fp8, planted": "FP8 cache, outliers planted",
}


def _share(ratio: float) -> str:
    return f"1/{figure(1 / ratio)}" if 0 < ratio < 1 else f"{figure(ratio)}×"


@dataclass
class AccuracyResults:
    tokens: int
    divergences: dict[str, dict[str, float]] = field(default_factory=dict)  # by model
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        rows = [["Model", "transformers, bfloat16", *COLUMNS.values()]]
        for model, kl in self.divergences.items():
            ours = [f"{kl[run]:.1e} ({_share(kl[run] / kl['bfloat16'])})" for run in COLUMNS]
            rows.append([model, f"{kl['bfloat16']:.1e}", *ours])
        return f"Mean KL divergence from float32 over {self.tokens} tokens.\n\n{table(rows)}"


def add_arguments(add: Callable[..., object]) -> None:
    chosen = os.environ.get("FARSPAN_TEST_MODEL")
    add("--accuracy-models", nargs="+", default=[chosen] if chosen else MODELS, help="folders or hub names")
    add("--accuracy-tokens", type=positive, default=2048, help="how many tokens of the text are scored")
    add("--accuracy-text", type=os.path.abspath, help="a UTF-8 file, in place of Python's language reference")


def run(arguments: argparse.Namespace) -> AccuracyResults:
    results = AccuracyResults(arguments.accuracy_tokens)
    text = [arguments.accuracy_text] if arguments.accuracy_text else []
    for model in arguments.accuracy_models:
        say(f"Measuring the accuracy on {model}")
        source = os.path.abspath(model) if os.path.isdir(model) else model
        command = [
            sys.executable,
            "-m",
            "bench.accuracy",
            source,
            str(results.tokens),
            str(arguments.threads),
        ]
        try:
            outcome = process.run([*command, *text], threads=arguments.threads)
        except process.ChildError as error:
            say(str(error))
            results.failed = True
        else:
            results.divergences[model] = json.loads(outcome.lines[-1])
    return results
