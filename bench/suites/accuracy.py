"""KL divergence from float32 on real weights and text, beside bfloat16's and that of llama.cpp's Q8_0."""

import argparse
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from bench import process
from bench.checkpoints import absolute
from bench.contenders import LeftOutError
from bench.contenders.llama_build import LlamaBuild
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.suites import positive, say

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
ROWS = {
    "bfloat16": "transformers, bfloat16",
    "tuned": "Farspan",
    "planted": "Farspan, outliers planted",
    "float16": "16-bit weights and cache",
    "float16, planted": "16-bit weights and cache, outliers planted",
    "fp8": "FP8 cache",
    "fp8, planted": "FP8 cache, outliers planted",
    "int8": "int8 weights and cache",
    "int8, planted": "int8 weights and cache, outliers planted",
    "q8_0": "llama.cpp, Q8_0 weights and cache",
    "q8_0, planted": "llama.cpp, Q8_0 weights and cache, outliers planted",
    "llama.cpp f32": "llama.cpp, float32: a check of the conversion, on the first tokens",
}


def _ratio(ratio: float) -> str:
    return f"1/{figure(1 / ratio)}" if 0 < ratio < 1 else f"{figure(ratio)}×"


@dataclass
class AccuracyResults:
    tokens: int
    divergences: dict[str, dict[str, float]] = field(default_factory=dict)  # by model
    peer_note: str = ""
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        def cell(kl: dict[str, float], run: str) -> str:
            if run not in kl:
                return ""
            beside = (
                f" ({_ratio(kl[run] / kl['bfloat16'])})" if run != "bfloat16" and "bfloat16" in kl else ""
            )
            return f"{kl[run]:.2e}{beside}"

        rows = [[title, *(cell(kl, run) for kl in self.divergences.values())] for run, title in ROWS.items()]
        head = (
            f"Mean KL divergence from float32 over {self.tokens} tokens, and its ratio to that of bfloat16."
        )
        return "\n\n".join([head, table([["", *self.divergences], *rows]), self.peer_note])


def add_arguments(add: Callable[..., object]) -> None:
    chosen = os.environ.get("FARSPAN_TEST_MODEL")
    add("--accuracy-models", nargs="+", default=[chosen] if chosen else MODELS, help="folders or hub names")
    add("--accuracy-tokens", type=positive, default=2048, help="how many tokens of the text are scored")
    add("--accuracy-text", type=os.path.abspath, help="a UTF-8 file, in place of Python's language reference")


def run(arguments: argparse.Namespace) -> AccuracyResults:
    results = AccuracyResults(arguments.accuracy_tokens)
    text = [arguments.accuracy_text] if arguments.accuracy_text else []
    children = [["bench.accuracy"]]
    try:
        build = LlamaBuild.of_llama_cpp(arguments.llama_bench)
        build.require_driver()
    except LeftOutError as reason:
        results.peer_note = f"Left out: llama.cpp: {reason}."
    else:
        results.peer_note = f"llama.cpp: {build.version()}."
        children.append(["bench.llama_accuracy", str(build.path)])
    for model in arguments.accuracy_models:
        say(f"Measuring the accuracy on {model}")
        job = [absolute(model), results.tokens, arguments.threads, *text]
        for module, *options in children:
            try:
                outcome = process.run_module(module, *options, *job, threads=arguments.threads)
            except process.ChildError as error:
                say(str(error))
                results.failed = True
            else:
                results.divergences.setdefault(model, {}).update(json.loads(outcome.lines[-1]))
    return results
