"""Checks that includes point one way, from the engine down to the core."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

CORE = ("core/", "farspan/error.h", "farspan/sampling.h", "farspan/tensor.h")
# What a file may include, by the longest prefix of its path.
ALLOWED: dict[str, tuple[str, ...]] = {
    "include/farspan/": ("farspan/",),
    "src/core/": CORE,
    "src/ops/": (*CORE, "ops/"),
    "src/backends/no_cuda.cpp": (*CORE, "backends/cuda/cuda_backend.h"),
    "src/backends/reference/": (*CORE, "ops/", "backends/reference/"),
    "src/backends/cpu/": (*CORE, "ops/", "backends/cpu/"),
    "src/backends/cuda/": (*CORE, "ops/", "backends/cuda/"),
    "src/checkpoint/": (*CORE, "checkpoint/"),
    "src/cache/": (*CORE, "ops/", "cache/"),
    "src/cache/ledger": (*CORE, "cache/ledger", "cache/prefix_index.h"),
    "src/cache/prefix_index": (*CORE, "cache/prefix_index.h"),
    "src/cache/track_handle.h": (*CORE, "ops/"),
    "src/models/": (*CORE, "ops/", "checkpoint/", "cache/track_handle.h", "models/"),
    "src/scheduler/": (*CORE, "cache/ledger", "scheduler/"),
    "src/library/": (*CORE, "farspan/", "ops/", "backends/", "library/"),
    "src/parallel/": (*CORE, "ops/", "cache/ledger_tiers.h", "parallel/"),
    "src/engine/": (
        *CORE,
        "farspan/",
        "ops/",
        "backends/",
        "checkpoint/",
        "cache/",
        "models/",
        "scheduler/",
        "parallel/",
        "engine/",
    ),
    "src/worker/": (*CORE, "backends/cuda/cuda_backend.h", "parallel/", "engine/ranks/worker.h", "worker/"),
    "src/inspect/": ("",),
}
INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def violations(root: Path) -> Iterator[str]:
    search_path = (root / "src", root / "include")
    for file in sorted(file for folder in search_path for file in folder.rglob("*") if file.is_file()):
        name = file.relative_to(root).as_posix()
        layer = max((prefix for prefix in ALLOWED if name.startswith(prefix)), key=len, default=None)
        if layer is None:
            yield f"{name}: is in no layer that scripts/check_includes.py knows"
            continue
        for number, line in enumerate(file.read_text(encoding="utf-8-sig").splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            bracket, header = match.groups()
            ours = any((folder / header).is_file() for folder in search_path)
            if ".." in header or (bracket == '"' and not ours):
                yield f"{name}:{number}: {header} is not a path from src/ or include/"
            elif ours and not header.startswith(ALLOWED[layer]):
                yield f"{name}:{number}: {layer} may not include {header}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1])) or 0)
