"""Runs clang-tidy over a build's sources: a folder at a time, and only where something has changed.

clang-tidy spends most of its time in the headers that every file includes, so the files of a folder are
checked as one translation unit. A batch that passed is remembered by the contents of all that it read.
"""

import argparse
import hashlib
import json
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CONFIG = ROOT / ".clang-tidy"


@dataclass(frozen=True)
class Batch:
    files: tuple[Path, ...]
    compiler: str
    flags: tuple[str, ...]


def portable_flags(arguments: list[str]) -> tuple[str, ...]:
    """Without the input, the output and GCC's precompiled header, which clang cannot read."""
    flags = []
    remaining = iter(arguments)
    for argument in remaining:
        if argument in ("-c", "-o", "-include"):
            next(remaining)
        elif argument not in ("-Winvalid-pch", "-fpch-preprocess"):
            flags.append(argument)
    return tuple(flags)


def read_batches(build: Path) -> list[Batch]:
    groups: dict[tuple[Path, str, tuple[str, ...]], list[Path]] = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        file = Path(entry["file"])
        if file.is_relative_to(ROOT) and not file.is_relative_to(build):
            compiler, *arguments = shlex.split(entry["command"])
            groups[file.parent, compiler, portable_flags(arguments)].append(file)
    return [Batch(tuple(sorted(files)), compiler, flags) for (_, compiler, flags), files in groups.items()]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")


def fingerprint(batch: Batch, unit: Path) -> str:
    """Of everything that the findings depend on. It is the same in every checkout."""
    rule = run(batch.compiler, *batch.flags, "-M", unit).stdout
    headers = [Path(word) for word in shlex.split(rule.replace("\\\n", ""))[2:]]
    digest = hashlib.sha256(run("clang-tidy", "--version").stdout.encode())
    digest.update(" ".join(batch.flags).replace(str(ROOT), "").encode())
    for file in (CONFIG, Path(__file__), *batch.files, *headers):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def findings(batch: Batch, cache: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        unit = Path(folder, "batch.cpp")
        unit.write_text("".join(f'#include "{file}"\n' for file in batch.files))
        passed = cache / fingerprint(batch, unit)
        if passed.exists():
            return ""
        result = run("clang-tidy", "--quiet", f"--config-file={CONFIG}", unit, "--", *batch.flags)
    report = result.stdout + result.stderr if result.returncode else ""
    if "[clang-diagnostic-error]" in report and len(batch.files) > 1:
        # Files may give one name to different things of their own.
        middle = len(batch.files) // 2
        halves = (batch.files[:middle], batch.files[middle:])
        report = "".join(findings(replace(batch, files=half), cache) for half in halves)
    elif result.returncode:
        report += f"clang-tidy ended with {result.returncode} in {batch.files[0].parent}\n"
    if not report:
        passed.touch()
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder of compile_commands.json")
    parser.add_argument("--cache", type=Path, required=True, help="where batches that passed are remembered")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    batches = sorted(read_batches(arguments.build.resolve()), key=lambda batch: -len(batch.files))
    if not batches:
        sys.exit(f"{arguments.build} compiles no file of {ROOT}")
    failed = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for report in pool.map(lambda batch: findings(batch, arguments.cache), batches):
            print(report, end="", flush=True)
            failed += bool(report)
    files = sum(len(batch.files) for batch in batches)
    print(f"clang-tidy: {files} files in {len(batches)} batches, of which {failed} have findings")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
