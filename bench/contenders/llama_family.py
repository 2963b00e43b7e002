"""What llama.cpp and ik_llama.cpp share as contenders: a build, whose library llama_driver.cpp runs."""

import json
from abc import abstractmethod
from dataclasses import asdict
from functools import cached_property

from bench.checkpoints import SHALLOW_LAYERS, read_config
from bench.contenders import Contender, Job, LeftOutError, Settings, Timings
from bench.contenders.llama_build import LlamaBuild
from bench.machine import held_to_avx2
from bench.workload import SHORT_PROMPT, expert_count


def needs_all_logits(job: Job) -> bool:
    """Unless asked for all logits, these skip a prompt's last experts: much of a shallow model's work."""
    config = read_config(job.folder)
    return expert_count(config) > 0 and config["num_hidden_layers"] <= SHALLOW_LAYERS


def batch_axis(job: Job) -> list[Settings]:
    case = job.case
    several = case.kind == "batch" or (case.kind == "prefill" and case.tokens > SHORT_PROMPT)
    return [{"batch": "512"}, {"batch": "2048"}] if several else [{"batch": "512"}]


class LlamaFamily(Contender):
    def __init__(self, llama_bench: str | None) -> None:
        self._llama_bench = llama_bench

    @abstractmethod
    def find_build(self, llama_bench: str | None) -> LlamaBuild: ...

    @cached_property
    def build(self) -> LlamaBuild:
        return self.find_build(self._llama_bench)

    def check(self, job: Job) -> None:
        built_for = self.build.instruction_sets
        if held_to_avx2() and (built_for is None or not {*built_for} <= {"sse3", "avx2"}):
            raise LeftOutError("its instruction set is fixed when it is built; pass a build for AVX2")

    def command(self, job: Job) -> list[str]:
        options = {
            "model": self.build.gguf(job.folder, job.settings["weights"]),
            "threads": job.threads,
            "patience": job.patience,
            "all logits": "on" if needs_all_logits(job) else "off",
        }
        return self.build.driver_command(options | asdict(job.case) | job.settings)

    def parse(self, lines: list[str]) -> Timings:
        result = json.loads(lines[-1])
        seconds = [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]
        return Timings(seconds, self.build.version(result.get("build_number")))
