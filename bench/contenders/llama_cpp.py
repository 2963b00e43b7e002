"""llama.cpp, through its own llama-bench."""

import ctypes
import json
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

from bench.checkpoints import CACHE, GGUF_MODEL_TYPES, prepared, read_config
from bench.contenders import Contender, Job, LeftOutError, Settings
from bench.workload import SHORT_PROMPT, Case


class LlamaCpp(Contender):
    name = "llama.cpp"

    def __init__(self, program: str | None) -> None:
        self._given_program = program

    @cached_property
    def program(self) -> str:
        """The one given, else the one on PATH, else conda-forge's."""
        if program := self._given_program or shutil.which("llama-bench"):
            return program
        prefix = CACHE / "llama.cpp"
        installed = prefix / "bin" / "llama-bench"
        if not installed.exists() and shutil.which("micromamba"):
            create = ["micromamba", "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge"]
            subprocess.run(
                [*create, "--override-channels", "llama.cpp=*=cpu*"], stdout=sys.stderr, check=False
            )
        if not installed.exists():
            raise LeftOutError("no llama-bench on PATH or in --llama-bench, and none through micromamba")
        return str(installed)

    def axes(self, case: Case, shorter: Settings) -> list[list[Settings]]:
        # Where a build has no instructions to convert 16-bit floats, f32 is faster. Length has no say in it.
        formats = [shorter["weights"]] if shorter else ["f16", "bf16", "f32"]
        weights = [{"weights": name} for name in formats]
        attention = [
            {"flash attention": on, "cache": name} for name in ("f16", "bf16") for on in ("on", "off")
        ]
        long_prompt = case.kind == "prefill" and case.tokens > SHORT_PROMPT
        return [weights, attention, *([[{"batch": "512"}, {"batch": "2048"}]] if long_prompt else [])]

    def instruction_sets(self) -> str:
        """Those that its own kernels were compiled for, which decide its speed."""
        folder = Path(self.program).resolve().parent
        for library in (folder / "libggml-cpu.so", folder.parent / "lib/libggml-cpu.so"):
            if library.exists():
                ggml = ctypes.CDLL(str(library))
                names = ("sse3", "avx2", "avx512", "amx_int8", "neon", "sve")
                found = [name for name in names if getattr(ggml, f"ggml_cpu_has_{name}")()]
                return ", ".join(found).upper() or "the baseline"
        return "unknown instruction sets"

    def command(self, job: Job) -> list[str]:
        if (model_type := read_config(job.folder)["model_type"]) not in GGUF_MODEL_TYPES:
            raise LeftOutError(f"this benchmark does not convert {model_type} to GGUF")
        command = [self.program, "-o", "jsonl", "-dev", "none", "-t", str(job.threads)]
        command += ["-m", str(prepared("gguf", str(job.folder), job.settings["weights"]))]
        command += ["-fa", str(int(job.settings["flash attention"] == "on"))]
        command += ["-ctk", job.settings["cache"], "-ctv", job.settings["cache"]]
        command += ["-ub", job.settings.get("batch", "512")]
        case = job.case
        command += ["-r", str(case.repeats)]
        if case.kind == "decode":
            # It fills the cache once, and restores it for each repeat.
            return [*command, "-p", "0", "-n", str(case.tokens), "-d", str(case.depth)]
        if case.kind == "start":
            return [*command, "-n", "0", "-p", str(case.tokens), "--no-warmup"]
        if case.tokens <= SHORT_PROMPT:
            return [*command, "-n", "0", "-p", str(case.tokens)]
        # Its own warm-up would be the whole prompt again; a short prompt goes first instead.
        return [*command, "-n", "0", "-p", f"{SHORT_PROMPT},{case.tokens}", "--no-warmup"]

    def parse(self, lines: list[str]) -> tuple[list[float], str]:
        result = json.loads(lines[-1])
        # conda-forge's program takes itself for build 1.
        packages = Path(self.program).resolve().parents[1].glob("conda-meta/llama.cpp-*.json")
        build = next((package.stem for package in packages), f"build {result['build_number']}")
        version = f"{build}, back ends {result['backends']}, own kernels built for {self.instruction_sets()}"
        return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]], version
