"""What this machine is, and what it can do at most."""

import json
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from bench import process

CEILINGS_PROGRAM = process.ROOT / "build/dev/bench/bench_ceilings"
# These variables hold Farspan, PyTorch, oneDNN, MKL and OpenVINO to AVX2.
AVX2_ENVIRONMENT = {
    "FARSPAN_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "OV_CPU_MAX_ISA": "AVX2",
}


@dataclass(frozen=True)
class Ceiling:
    per_second: float  # operations or bytes
    method: str


Ceilings = dict[str, Ceiling]  # "fp32", "int16", "memory" and "memory, typically"


def default_threads() -> int:
    """As many as an engine takes: the physical cores that affinity and the cgroup allow."""
    return int(
        json.loads("".join(process.run_module("farspan", "info", "--json", threads=1).lines))["threads"]
    )


def held_to_avx2() -> bool:
    return AVX2_ENVIRONMENT.items() <= os.environ.items()


def _cpu_facts() -> dict[str, str]:
    return dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))


def has_beyond_avx2(*flags: str) -> bool:
    """Whether engines may use any of these extensions, named as in /proc/cpuinfo."""
    return not held_to_avx2() and not set(flags).isdisjoint(_cpu_facts().get("flags", "").split())


def measure_ceilings(threads: int, earlier: Ceilings | None = None) -> Ceilings:
    """Each ceiling is the higher of this measurement and an `earlier` one."""
    command = [str(CEILINGS_PROGRAM), str(threads), *(["avx2"] if held_to_avx2() else [])]
    [line] = process.run(command, threads=threads).lines
    ceilings = {name: Ceiling(**fields) for name, fields in json.loads(line).items()}
    for name, ceiling in (earlier or {}).items():
        if ceiling.per_second > ceilings[name].per_second:
            ceilings[name] = ceiling
    return ceilings


def describe() -> str:
    cpu = _cpu_facts()
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    if held_to_avx2():
        name += " held to AVX2"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return f"{name}, {os.cpu_count()} logical cores, {memory / 2**30:.0f} GiB, Linux {platform.release()}"
