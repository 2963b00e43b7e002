"""Farspan, llama.cpp and ik_llama.cpp on the same GGUF files. Most options of `engines` apply here too."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench import hybrid_gguf
from bench.checkpoints import absolute, prepared, prepared_gguf, read_config
from bench.contenders import Job, LeftOutError
from bench.contenders.ik_llama_cpp import IkLlamaCpp
from bench.contenders.llama_build import LlamaBuild
from bench.contenders.llama_cpp import LlamaCpp
from bench.machine import Ceilings
from bench.markdown import figure, table
from bench.process import ChildError, last_line
from bench.suites import say
from bench.suites.engine_settings import Chooser, earlier_runs
from bench.suites.engine_tables import MIB, EngineResults
from bench.suites.engines import chosen_cases, compare
from bench.workload import Case, Costs

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILES = [
    *(f"{MODEL}:{weights}" for weights in ("Q4_K_M", "IQ4_XS", "Q8_0")),
    "random-qwen3-30b-a3b-layers:Q4_K_M",
    "random-qwen3.5-0.8b:Q4_K_M",
    "random-qwen3.5-35b-a3b-layers:Q4_K_M",
]


@dataclass
class GgufResults:
    files: dict[str, EngineResults] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        parts = [
            "Farspan's speed over that of the faster peer, on the same file and threads.",
            table(summary_rows(self, ceilings)),
            *(f"Left out: {reason}" for reason in self.left_out),
        ]
        for results in self.files.values():
            size = f"a file of {results.costs.weight_bytes / MIB:.0f} MiB"
            parts.append(results.tables(ceilings, size, "The file and the 16-bit cache in use"))
        return "\n\n".join(parts)


def summary_cell(results: EngineResults, case: Case, ceilings: Ceilings) -> str:
    if not (ours := results.of_case(case).get("farspan")):
        return ""
    notes = {
        "decode": f"{results.share(case, ceilings)} of the bandwidth",
        "start": f"{figure(ours.median_seconds)} s",
    }
    return "; ".join(filter(None, [results.lead(case), notes.get(case.kind)]))


def summary_rows(results: GgufResults, ceilings: Ceilings) -> Iterable[list[str]]:
    yield ["Case", *results.files]
    rows: dict[str, dict[str, str]] = {}  # by title and file
    for name, of_file in results.files.items():
        for case in of_file.cases:
            rows.setdefault(case.title, {})[name] = summary_cell(of_file, case, ceilings)
    for name, of_file in results.files.items():
        for engine, cases in of_file.measurements.items():
            for found in (each for each in cases.values() if each.case.name == "decode-short"):
                cells = rows.setdefault(f"{engine}: peak memory in decode, over the file's size", {})
                cells[name] = f"{found.peak_bytes / of_file.costs.weight_bytes:.2f}"
    for title, cells in rows.items():
        yield [title, *(cells.get(name, "") for name in results.files)]


def find_file(given: str, llama_bench: str | None) -> Path:
    """A file's path, or MODEL:TYPE, which is converted and quantised once."""
    model, _, weights = given.rpartition(":")
    if Path(given).is_file():
        return Path(given).resolve()
    if not model:
        raise LeftOutError("it is neither a file nor MODEL:TYPE")
    if model in hybrid_gguf.SHAPES:
        if weights != "Q4_K_M":
            raise LeftOutError("these shapes come only in Q4_K_M")
        return prepared(model, module=hybrid_gguf.__name__)
    return LlamaBuild.of_llama_cpp(llama_bench).gguf(prepared("folder", absolute(model)), weights)


def short_name(given: str, among: list[str]) -> str:
    """A file's name without its folder, unless another has the same."""
    name = Path(given).name
    return name if sum(Path(other).name == name for other in among) == 1 else given


def add_arguments(add: Callable[..., object]) -> None:
    add("--gguf-files", nargs="+", default=FILES, help="paths, or MODEL:TYPE with a model as for --model")


def measure(arguments: argparse.Namespace, name: str, file: Path) -> EngineResults:
    folder, file = prepared_gguf(file, arguments.layers)
    config = read_config(folder)
    sizes = {"weight_bytes_read": config["weight_bytes_read"], "weight_bytes": file.stat().st_size}
    results = EngineResults(
        model=name,
        layers=config["num_hidden_layers"],
        costs=replace(Costs.from_config(config), **sizes),
        cases=chosen_cases(arguments, config["max_position_embeddings"], usually_without="batch"),
    )
    runs = earlier_runs(arguments.settings_from, "gguf")
    chooser = Chooser(arguments, results, (run["files"][name] for run in runs if name in run["files"]))
    peers = [LlamaCpp(arguments.llama_bench), IkLlamaCpp(arguments.ik_llama_bench)]
    jobs = [Job(folder, arguments.threads, case, {}, file=file) for case in results.cases]
    compare(arguments, jobs, peers, results, chooser)
    return results


def run(arguments: argparse.Namespace) -> GgufResults:
    results = GgufResults()
    for given in arguments.gguf_files:
        say(f"Preparing {given}")
        name = short_name(given, arguments.gguf_files)
        try:
            results.files[name] = measure(arguments, name, find_file(given, arguments.llama_bench))
        except (LeftOutError, ChildError) as reason:
            results.left_out.append(f"{given}: {last_line(reason)}.")
    results.failed = bool(results.left_out) or any(each.failed for each in results.files.values())
    return results
