"""The programs and modules that the stages run, for a GPU or for the simulator."""

import os
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from enum import Enum, auto
from pathlib import Path

from . import ROOT, CheckError, bundle, machine
from .jobs import Job


class Product(Enum):
    TESTS = auto()
    MODULE = auto()
    BENCH_MODULE = auto()


class Build(ABC):
    device: str  # for FARSPAN_TEST_DEVICE
    folder: Path
    python_path: list[Path]  # the first has the modules
    tests: Path

    @abstractmethod
    def steps(self, products: Collection[Product], cores: int) -> list[Job]:
        """The jobs that build the products. Each needs the one before it."""

    def files(self, product: Product) -> list[Path]:
        modules = self.python_path[0]
        folder, pattern = {
            Product.TESTS: (self.tests.parent, self.tests.name),
            Product.MODULE: (modules / "farspan", "_core.*so"),
            Product.BENCH_MODULE: (modules, "bench_attention.*so"),
        }[product]
        return list(folder.glob(pattern))

    def environment(self) -> dict[str, str]:
        paths = [*map(str, self.python_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        return os.environ | {
            "FARSPAN_TEST_DEVICE": self.device,
            "PYTHON": sys.executable,
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "CCACHE_BASEDIR": str(ROOT),
            "CCACHE_NOHASHDIR": "1",
        }


class SimulatorBuild(Build):
    """The build that `make build-simulated` makes."""

    device = "simulator"

    def __init__(self) -> None:
        self.folder = ROOT / "build/dev"
        self.python_path = [self.folder / "simulated"]
        self.tests = self.folder / "tests/backends/cuda/farspan_cuda_tests"

    def steps(self, products: Collection[Product], cores: int) -> list[Job]:
        targets = {
            Product.TESTS: "farspan_cuda_tests",
            Product.MODULE: "_core_simulated",
            Product.BENCH_MODULE: "bench_attention_simulated",
        }
        return [Job("compile", [ROOT / "scripts/compile.sh", "dev", *map(targets.get, products)])]


class GpuBuild(Build):
    device = "cuda"

    def __init__(self, architectures: str, libraries: Path | None) -> None:
        self.folder = ROOT / "build/gpu-check"
        self.python_path = [self.folder / "python", self.folder / "packages"]
        self.tests = self.folder / "tests/backends/cuda/farspan_gpu_tests"
        self._cmake = machine.find_tool("cmake")
        nvcc = machine.find_tool(os.environ.get("CUDACXX", "nvcc"))
        self._options = [
            *(f"-DFARSPAN_{part}=ON" for part in ("CUDA", "PYTHON", "TESTS", "PROGRAMS")),
            f"-DFARSPAN_BUNDLE={libraries or ''}",
            f"-DCMAKE_CUDA_ARCHITECTURES={architectures}",
            f"-DCMAKE_CUDA_COMPILER={nvcc}",
            f"-DPython_EXECUTABLE={sys.executable}",
            *machine.cublas_from_wheel(nvcc),
        ]
        ccache = shutil.which("ccache") or ""
        self._options += [f"-DCMAKE_{language}_COMPILER_LAUNCHER={ccache}" for language in ("CXX", "CUDA")]
        try:
            self._options += ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={machine.find_tool('ninja')}"]
            self._keep_going = ["-k", "0"]
        except CheckError:
            self._options += ["-GUnix Makefiles"]
            self._keep_going = ["-k"]
        if libraries:
            bundle.unpack_missing_packages(libraries, self.python_path[1])

    def steps(self, products: Collection[Product], cores: int) -> list[Job]:
        """Builds all products as one target, since Make would build several in turn."""
        compile_all = ["--build", self.folder, "--parallel", cores, "--target", "gpu_check"]
        return [
            Job("configure", [self._cmake, "-S", ROOT, "-B", self.folder, *self._options]),
            Job("compile", [self._cmake, *compile_all, "--", *self._keep_going]),
        ]
