"""One build of llama.cpp or of ik_llama.cpp, found from its llama-bench or folder, and the files it runs."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench import gguf_writer, process
from bench.checkpoints import CACHE, identity_of, made_once, read_config
from bench.contenders import LeftOutError

FLOATS = ("f16", "bf16", "f32")
DRIVER_SOURCES = [Path(__file__).with_name(name) for name in ("llama_driver.cpp", "llama_session.h")]


def float_gguf(folder: Path, weights: str, *flags: str) -> Path:
    if (model_type := read_config(folder)["model_type"]) not in gguf_writer.MODEL_TYPES:
        raise LeftOutError(f"this benchmark does not convert {model_type} to GGUF")

    def write(path: Path) -> None:
        process.run_module(gguf_writer.__name__, folder, path, weights, *flags, threads=1)

    return made_once(f"{weights}.gguf", (identity_of(folder), flags), write)


@dataclass(frozen=True)
class LlamaBuild:
    path: Path  # an installation or CMake's build folder, or the llama-bench in its bin/
    is_ik: bool = False

    @classmethod
    def of_llama_cpp(cls, given: str | None) -> "LlamaBuild":
        """The build given, else the one on PATH, else conda-forge's."""
        if program := given or shutil.which("llama-bench"):
            return cls(Path(program).resolve())
        prefix = CACHE / "llama.cpp"
        installed = prefix / "bin" / "llama-bench"
        if not installed.exists() and shutil.which("micromamba"):
            create = ["micromamba", "create", "-y", "-q", "-p", str(prefix), "-c", "conda-forge"]
            subprocess.run(
                [*create, "--override-channels", "llama.cpp=*=cpu*"], stdout=sys.stderr, check=False
            )
        if not installed.exists():
            raise LeftOutError("no llama-bench on PATH or in --llama-bench, and none through micromamba")
        return cls(installed)

    def __post_init__(self) -> None:
        if not self.path.exists():
            raise LeftOutError(f"{self.path} does not exist")

    @property
    def prefix(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parents[1]

    def program(self, name: str) -> Path:
        folder = self.path / "bin" if self.path.is_dir() else self.path.parent
        if not (program := folder / name).exists():
            raise LeftOutError(f"no {name} in {folder}")
        return program

    def library(self, name: str) -> Path | None:
        paths = (self.prefix / folder / f"lib{name}.so" for folder in ("lib", "bin", "src", "ggml/src"))
        return next(filter(Path.exists, paths), None)

    @cached_property
    def sources(self) -> Path:
        """The folder above include/llama.h."""
        cache = self.prefix / "CMakeCache.txt"
        home = re.search(r"CMAKE_HOME_DIRECTORY:INTERNAL=(.+)", cache.read_text()) if cache.exists() else None
        return Path(home[1]) if home else self.prefix

    @cached_property
    def instruction_sets(self) -> list[str] | None:
        """The instruction sets that ggml's CPU kernels were compiled for, which decide its speed."""
        if not (library := self.library("ggml" if self.is_ik else "ggml-cpu")):
            return None
        ggml = ctypes.CDLL(str(library))
        names = ("sse3", "avx2", "avx_vnni", "avx512", "avx512_bf16", "amx_int8", "neon", "sve")
        return [name for name in names if getattr(ggml, f"ggml_cpu_has_{name}", int)()]

    def version(self, build_number: object = None) -> str:
        # conda-forge's program takes itself for build 1.
        package = next(self.prefix.glob("conda-meta/llama.cpp-*.json"), None)
        notes = self.prefix / "src/llama-version.h", self.sources / "common/build-info.cpp"
        commit = re.search(
            r'LLAMA_COMMIT[ =]+"(.+)"', "".join(map(Path.read_text, filter(Path.exists, notes)))
        )
        build = package.stem if package else f"build {build_number or (commit[1] if commit else 'unknown')}"
        if self.instruction_sets is None:
            return f"{build}, own kernels built for unknown instruction sets"
        return f"{build}, own kernels built for {', '.join(self.instruction_sets).upper() or 'the baseline'}"

    def gguf(self, folder: Path, weights: str) -> Path:
        """The model as GGUF. `weights` is one of FLOATS, or a type that this build's llama-quantize knows."""
        if weights in FLOATS:
            return float_gguf(folder, weights)

        def write(path: Path) -> None:
            source = float_gguf(folder, "bf16")
            process.run([str(self.program("llama-quantize")), str(source), str(path), weights], threads=1)

        # The two projects agree on Q8_0.
        return made_once(f"{weights}.gguf", identity_of(folder), write)

    @property
    def has_driver(self) -> bool:
        return (self.sources / "include/llama.h").exists() and all(map(self.library, ("llama", "ggml")))

    def require_driver(self) -> None:
        if not self.has_driver:
            raise LeftOutError(f"its llama.h and shared libraries were not found from {self.path}")

    @cached_property
    def driver(self) -> Path:
        self.require_driver()
        libraries = [path for name in ("llama", "ggml", "ggml-base") if (path := self.library(name))]
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", str(DRIVER_SOURCES[0])]
        command += [f"-I{self.sources}/include", f"-I{self.sources}/ggml/include", *map(str, libraries)]
        command += [f"-Wl,-rpath,{library.parent}" for library in libraries]
        command += ["-Wl,--allow-shlib-undefined", *(["-DIK_LLAMA"] if self.is_ik else [])]
        identity = command, [path.stat().st_mtime_ns for path in (*DRIVER_SOURCES, *libraries)]
        return made_once(
            "llama_driver", identity, lambda path: process.run([*command, "-o", str(path)], threads=1)
        )

    def driver_command(self, options: Mapping[str, object]) -> list[str]:
        return [str(self.driver), *(f"{name}={value}" for name, value in options.items())]
