"""Runs one child process, and measures it from outside.

A child's peak memory starts at its parent's, so the parent must stay small: it imports no engine.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


class ChildError(Exception):
    pass


def last_line(error: Exception) -> str:
    """The last line that a failed child printed."""
    return str(error).strip().rpartition("\n")[2]


@dataclass(frozen=True)
class Outcome:
    lines: list[str]
    seconds_to_first_line: float
    peak_bytes: int


def environment(threads: int) -> dict[str, str]:
    return os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def proc_bytes(file: str, key: str) -> int:
    """A size from a file under /proc, such as VmHWM from self/status."""
    [kib] = re.findall(rf"{key}:\s*(\d+)", Path("/proc", file).read_text())
    return int(kib) * 1024


def run_module(module: str, *arguments: object, threads: int) -> Outcome:
    return run([sys.executable, "-m", module, *map(str, arguments)], threads=threads)


def run(command: list[str], *, threads: int) -> Outcome:
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        begin = time.perf_counter()
        with subprocess.Popen(
            command, cwd=ROOT, env=environment(threads), stdout=subprocess.PIPE, stderr=errors, text=True
        ) as child:
            assert child.stdout
            output = child.stdout.readline()
            seconds = time.perf_counter() - begin
            output += child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode:
            errors.seek(0)
            raise ChildError(f"{' '.join(command)} ended with {child.returncode}:\n{errors.read()[-2000:]}")
    return Outcome(output.splitlines(), seconds, usage.ru_maxrss * 1024)
