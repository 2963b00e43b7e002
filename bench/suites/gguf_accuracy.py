"""KL divergence from a GGUF file's own values in float32, of Farspan, llama.cpp and ik_llama.cpp."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from bench import process
from bench.checkpoints import absolute
from bench.contenders import LeftOutError
from bench.contenders.ik_llama_cpp import IkLlamaCpp
from bench.contenders.llama_build import LlamaBuild
from bench.contenders.llama_cpp import LlamaCpp
from bench.machine import Ceilings
from bench.markdown import table
from bench.suites import positive, say
from bench.suites.gguf import MODEL, find_file, short_name


@dataclass
class GgufAccuracyResults:
    tokens: int
    divergences: dict[str, dict[str, float]] = field(default_factory=dict)  # by file, then by engine
    notes: list[str] = field(default_factory=list)
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        columns = self.divergences.values()
        titles = dict.fromkeys(title for kl in columns for title in kl)
        rows = [[title, *(f"{kl[title]:.2e}" if title in kl else "" for kl in columns)] for title in titles]
        head = f"Mean KL divergence from the dequantised file in float32, over {self.tokens} tokens."
        return "\n\n".join([head, table([["", *self.divergences], *rows]), *self.notes])


def add_arguments(add: Callable[..., object]) -> None:
    add("--gguf-accuracy-model", default=MODEL, help="the dense checkpoint that the files are made from")
    add("--gguf-accuracy-files", nargs="+", default=["Q4_K_M", "Q8_0"], help="paths, or types to make")
    add("--gguf-accuracy-tokens", type=positive, default=512, help="how many tokens of the text are scored")


def find_peers(arguments: argparse.Namespace, results: GgufAccuracyResults) -> list[LlamaBuild]:
    builds = []
    for peer in (LlamaCpp(arguments.llama_bench), IkLlamaCpp(arguments.ik_llama_bench)):
        if peer.name in arguments.only:
            try:
                peer.build.require_driver()
            except LeftOutError as reason:
                results.notes.append(f"Left out: {peer.name}: {reason}.")
            else:
                results.notes.append(f"{peer.name}: {peer.build.version()}.")
                builds.append(peer.build)
    return builds


def run(arguments: argparse.Namespace) -> GgufAccuracyResults:
    results = GgufAccuracyResults(arguments.gguf_accuracy_tokens)
    model = absolute(arguments.gguf_accuracy_model)
    job = {
        "model": model,
        "tokens": results.tokens,
        "text": arguments.accuracy_text,
        "threads": arguments.threads,
        "ours": "farspan" in arguments.only,
        "peers": [[str(build.path), build.is_ik] for build in find_peers(arguments, results)],
    }
    for given in arguments.gguf_accuracy_files:
        name = short_name(given, arguments.gguf_accuracy_files)
        is_type = given.isidentifier() and not Path(given).is_file()
        for title, planted in ((name, False), (f"{name}, outliers planted", True)):
            say(f"Measuring the accuracy on {title}")
            try:
                job["file"] = str(find_file(f"{model}:{given}" if is_type else given, arguments.llama_bench))
                # Planting needs llama.cpp's quantiser.
                job["plant with"] = planted and str(LlamaBuild.of_llama_cpp(arguments.llama_bench).path)
                outcome = process.run_module(
                    "bench.gguf_accuracy", json.dumps(job), threads=arguments.threads
                )
            except (LeftOutError, process.ChildError) as error:
                say(str(error))
                results.notes.append(f"Left out: {title}: {process.last_line(error)}.")
                results.failed = True
            else:
                results.divergences[title] = json.loads(outcome.lines[-1])
    return results
