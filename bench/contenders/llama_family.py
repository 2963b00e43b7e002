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

TINY_VOCABULARY = 512  # of the shapes that stand for a few of a model's layers


def needs_all_logits(job: Job) -> bool:
    """Unless asked for all logits, these skip a prompt's last experts: much of a shallow model's work."""
    config = read_config(job.folder)
    is_shallow = config["num_hidden_layers"] <= SHALLOW_LAYERS or config["vocab_size"] <= TINY_VOCABULARY
    return expert_count(config) > 0 and is_shallow


def batch_axis(job: Job) -> list[Settings]:
    case = job.case
    several = case.kind == "batch" or (case.kind == "prefill" and case.tokens > SHORT_PROMPT)
    return [{"batch": "512"}, {"batch": "2048"}] if several else [{"batch": "512"}]


def either(name: str, first: str) -> list[Settings]:
    return [{name: first}, {name: "off" if first == "on" else "on"}]


class LlamaFamily(Contender):
    times_concurrent = True
    switches: tuple[str, ...] = ("huge pages",)  # each is tried off and on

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

    def file_axes(self, job: Job, shorter: Settings) -> list[list[Settings]]:
        """The axes for a GGUF file. Its weights are given, and the cache has 16 bits."""
        attention = either("flash attention", "on")
        if not shorter:
            switches = [] if job.case.kind == "start" else self.switches
            repack = either("repack", "off" if job.case.kind == "start" else "on")
            return [
                [{"cache": "f16"}],
                repack,
                attention,
                batch_axis(job),
                *(either(name, "off") for name in switches),
            ]
        if job.case.kind == "prefill":
            # A short prompt has compared them, and only flash attention gains with length.
            return [[shorter], [shorter, shorter | attention[0]], batch_axis(job)]
        # The kernels change with the number of tokens in a step.
        repack = [shorter] if job.case.kind == "decode" else either("repack", shorter["repack"])
        return [[shorter], repack, attention, batch_axis(job)]

    def command(self, job: Job) -> list[str]:
        options = {
            "model": job.file or self.build.gguf(job.folder, job.settings["weights"]),
            "threads": job.threads,
            "patience": job.patience,
            "all logits": "on" if needs_all_logits(job) else "off",
        }
        # ik_llama.cpp's own -thp needs pages that the administrator has set aside.
        huge = (
            ["env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"] if job.settings.get("huge pages") == "on" else []
        )
        return [*huge, *self.build.driver_command(options | asdict(job.case) | job.settings)]

    def parse(self, lines: list[str]) -> Timings:
        result = json.loads(lines[-1])
        seconds = [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]
        return Timings(seconds, self.build.version(result.get("build_number")))
