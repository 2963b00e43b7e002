"""llama.cpp, through its own llama-bench and llama-server, or through its library for decode at depth."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bench import process
from bench.checkpoints import CACHE, GGUF_MODEL_TYPES, cached_path, prepared, read_config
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

    @property
    def prefix(self) -> Path:
        return Path(self.program).resolve().parents[1]

    @cached_property
    def deep_decode_program(self) -> Path | None:
        """Where llama.cpp is installed with its header. Else llama-bench fills the cache, by a prefill."""
        if not (self.prefix / "include/llama.h").exists():
            return None
        program = cached_path("llama_deep_decode", self.prefix)
        source = Path(__file__).with_name("llama_deep_decode.cpp")
        libraries = self.prefix / "lib"
        command = [os.environ.get("CXX", "c++"), "-O1", str(source), "-o", str(program)]
        command += [
            f"-I{self.prefix}/include",
            f"-L{libraries}",
            f"-Wl,-rpath,{libraries}",
            "-lllama",
            "-lggml",
        ]
        process.run([*command, "-Wl,--allow-shlib-undefined"], threads=1)
        return program

    def axes(self, case: Case, shorter: Settings) -> list[list[Settings]]:
        # Where a build has no instructions to convert 16-bit floats, f32 is faster.
        weights = [{"weights": name} for name in ("f16", "bf16", "f32")]
        attention = [
            {"flash attention": on, "cache": name} for name in ("f16", "bf16") for on in ("on", "off")
        ]
        if shorter:
            weights = [{"weights": shorter["weights"]}]
        if shorter and case.kind == "prefill":
            # A short prompt has ranked them, and only flash attention gains on the others with length.
            attention = [shorter, shorter | {"flash attention": "on"}]
        long_prompt = case.kind == "prefill" and case.tokens > SHORT_PROMPT
        return [weights, attention, *([[{"batch": "512"}, {"batch": "2048"}]] if long_prompt else [])]

    def trial(self, case: Case) -> Case:
        if case.depth > 4 * SHORT_PROMPT and not self.deep_decode_program:
            return replace(case.shortened(), depth=case.depth // 4)
        return case.shortened()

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
        case, cache = job.case, job.settings["cache"]
        model = str(prepared("gguf", str(job.folder), job.settings["weights"]))
        flash = str(int(job.settings["flash attention"] == "on"))
        if case.depth >= SHORT_PROMPT and (program := self.deep_decode_program):
            return list(
                map(str, (program, model, job.threads, flash, cache, case.depth, case.tokens, case.repeats))
            )
        command = [self.program, "-o", "jsonl", "-dev", "none", "-t", str(job.threads), "-m", model]
        command += ["-fa", flash, "-ctk", cache, "-ctv", cache, "-ub", job.settings.get("batch", "512")]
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

    def server_axes(self) -> list[list[Settings]]:
        """Short contexts leave room for a cache in f32, which needs no converting."""
        weights, attention = self.axes(Case("batch", "prefill", SHORT_PROMPT), {})
        return [weights, [*attention, {"flash attention": "off", "cache": "f32"}]]

    def server_command(
        self, folder: Path, threads: int, settings: Settings, slots: int, tokens: int
    ) -> list[str]:
        """Of the llama-server beside llama-bench, for `slots` greedy requests of `tokens` tokens in all."""
        program = Path(self.program).with_name("llama-server")
        if not program.exists():
            raise LeftOutError("no llama-server beside llama-bench")
        model, cache = str(prepared("served", str(folder), settings["weights"])), settings["cache"]
        command = [str(program), "-m", model, "--host", "127.0.0.1", "--port", "0", "--offline"]
        command += ["-dev", "none", "-t", str(threads), "--top-k", "1"]
        command += ["-fa", settings["flash attention"], "-ctk", cache, "-ctv", cache]
        # In a unified cache, each token would attend through the cells of every slot.
        command += ["-np", str(slots), "-c", str(slots * (tokens + 1)), "--no-kv-unified"]
        # No prompt comes twice, so saving them would be wasted.
        return [*command, "--cache-ram", "0", "--threads-http", str(slots + 2)]

    def version(self, build_number: object = "unknown") -> str:
        # conda-forge's program takes itself for build 1.
        package = next(self.prefix.glob("conda-meta/llama.cpp-*.json"), None)
        build = package.stem if package else f"build {build_number}"
        return f"{build}, own kernels built for {self.instruction_sets()}"

    def parse(self, lines: list[str]) -> tuple[list[float], str]:
        result = json.loads(lines[-1])
        version = self.version(result.get("build_number", "unknown"))
        return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]], version
