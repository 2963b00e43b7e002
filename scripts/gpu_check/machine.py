"""Finds the GPU and CUDA's tools."""

import ctypes
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from . import CheckError

CAPABILITY_MAJOR, CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    bytes: int

    @property
    def architecture(self) -> str:
        """The value for CMAKE_CUDA_ARCHITECTURES."""
        return "90a-real" if self.capability == 90 else f"{self.capability}-real"


def first_gpu() -> Gpu:
    """Asks the driver, which heeds CUDA_VISIBLE_DEVICES and needs no context for this."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise CheckError("there is no GPU: no NVIDIA driver was found") from None

    def call(function: str, *arguments: object) -> None:
        if status := getattr(driver, function)(*arguments):
            reason = ctypes.c_char_p()
            driver.cuGetErrorString(status, ctypes.byref(reason))
            raise CheckError(f"there is no GPU: {function} gave {status}, {(reason.value or b'').decode()}")

    device, major, minor, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetAttribute", ctypes.byref(major), CAPABILITY_MAJOR, device)
    call("cuDeviceGetAttribute", ctypes.byref(minor), CAPABILITY_MINOR, device)
    call("cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    gpu = Gpu(name.value.decode(), 10 * major.value + minor.value, memory.value)
    if gpu.capability < 80:
        raise CheckError(f"{gpu.name} is sm_{gpu.capability}, and the kernels need sm_80 or later")
    return gpu


def find_tool(name: str) -> Path:
    folders = [*os.get_exec_path(), str(Path(sys.executable).parent)]
    for toolkit in filter(None, (os.environ.get("CUDA_HOME"), "/usr/local/cuda")):
        folders += [f"{toolkit}/bin", f"{toolkit}/compute-sanitizer"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(found).absolute()
    raise CheckError(f"{name} is neither on PATH nor under CUDA_HOME")


def require_packages(*names: str) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise CheckError(f"{sys.executable} lacks {', '.join(missing)}; set PYTHON to another")


def cublas_from_wheel(nvcc: Path) -> list[str]:
    """CMake's options for the cuBLASLt that came with PyTorch, if the toolkit was installed without it."""
    wheels = importlib.util.find_spec("nvidia")
    if wheels is None or (nvcc.resolve().parents[1] / "include/cublasLt.h").exists():
        return []
    for folder in wheels.submodule_search_locations or []:
        for library in sorted(Path(folder).glob("*/lib/libcublasLt.so.*"), reverse=True):
            headers = library.parents[1] / "include"
            return [f"-DCUDA_cublasLt_LIBRARY={library}", f"-DCMAKE_CXX_FLAGS=-idirafter {headers}"]
    return []
