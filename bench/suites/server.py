"""`farspan serve` under many clients, beside `generate` and llama-server, in a prefill, and overloaded."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field

from bench import process
from bench.checkpoints import prepared
from bench.contenders.llama_cpp import LlamaCpp
from bench.machine import Ceilings
from bench.server import MODEL, latency, overload, soak, throughput
from bench.suites import positive, say


@dataclass
class ServerResults:
    cases: dict[str, soak.Soak | throughput.Throughput | latency.Latency | overload.Overload] = field(
        default_factory=dict
    )
    errors: dict[str, str] = field(default_factory=dict)  # of the cases that did not reach their end
    failed: bool = False

    def markdown(self, ceilings: Ceilings) -> str:
        errors = [
            f"**The {name} case failed:** {error.splitlines()[0]}" for name, error in self.errors.items()
        ]
        return "\n\n".join([f"Serving {MODEL}.", *(case.markdown() for case in self.cases.values()), *errors])


def add_arguments(add: Callable[..., object]) -> None:
    cases = ["soak", "throughput", "latency", "overload"]
    add("--server-cases", nargs="+", choices=cases, default=cases, help="latency computes 16K tokens")
    add("--server-soak-seconds", type=positive, default=600, help="for which the clients send new requests")
    add("--server-overload-seconds", type=positive, default=12, help="for each kind of costly request")


def run(arguments: argparse.Namespace) -> ServerResults:
    results = ServerResults()
    folder, threads = prepared("folder", MODEL), arguments.threads
    for name in dict.fromkeys(arguments.server_cases):
        try:
            if name == "soak":
                results.cases[name] = soak.measure(folder, threads, arguments.server_soak_seconds)
            elif name == "throughput":
                results.cases[name] = throughput.measure(folder, threads, LlamaCpp(arguments.llama_bench))
            elif name == "overload":
                results.cases[name] = overload.measure(folder, threads, arguments.server_overload_seconds)
            else:
                results.cases[name] = latency.measure(folder, threads)
        except process.ChildError as error:
            say(str(error))
            results.errors[name] = str(error)
    results.failed = bool(results.errors) or any(case.failed for case in results.cases.values())
    return results
