"""What this machine is, and what it can do at most."""

import json
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from bench import process

CEILINGS_PROGRAM = process.ROOT / "build/dev/bench/bench_ceilings"


@dataclass(frozen=True)
class Ceiling:
    per_second: float  # operations or bytes
    method: str


Ceilings = dict[str, Ceiling]  # "fp32", "int16", "memory" and "memory, typically"


def measure_ceilings(threads: int, earlier: Ceilings | None = None) -> Ceilings:
    """None comes out lower than in an `earlier` measurement."""
    [line] = process.run([str(CEILINGS_PROGRAM), str(threads)], threads=threads).lines
    ceilings = {name: Ceiling(**fields) for name, fields in json.loads(line).items()}
    for name, ceiling in (earlier or {}).items():
        if ceiling.per_second > ceilings[name].per_second:
            ceilings[name] = ceiling
    return ceilings


def describe() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        name += f" (family {cpu['cpu family']}, model {cpu['model']})"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return f"{name}, {os.cpu_count()} logical cores, {memory / 2**30:.0f} GiB, Linux {platform.release()}"
