"""Checks that includes point one way, from the engine down to the core."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

CORE = ("core/", "farspan/error.h", "farspan/sampling.h", "farspan/tensor.h")
FORMATS = (*CORE, "formats/")
PLATFORM = (*FORMATS, "platform/")
OPS = (*PLATFORM, "ops/")
PAGE_MANAGER = (
    "cache/page_manager",
    "cache/window_manager",
    "cache/state_manager",
    "cache/lower_tiers.h",
    "cache/next_unit.h",
    "cache/prefix_index.h",
)
MODELS = (*OPS, "checkpoint/", "cache/track_handle.h", "models/")
PLAN = (*MODELS, "farspan/", "backends/", "cache/", "scheduler/", "parallel/process_group.h", "plan/")
ENGINE = (*PLAN, "sampling/", "parallel/", "engine/")
# What a file may include, by the longest prefix of its path.
ALLOWED: dict[str, tuple[str, ...]] = {
    "include/farspan/": ("farspan/",),
    "src/core/": CORE,
    "src/formats/": FORMATS,
    "src/platform/": PLATFORM,
    "src/ops/": OPS,
    "src/backends/no_cuda.cpp": (*CORE, "backends/cuda/cuda_backend.h"),
    "src/backends/reference/": (*OPS, "backends/reference/"),
    "src/backends/cpu/": (*OPS, "backends/cpu/"),
    "src/backends/cuda/": (*OPS, "backends/cuda/"),
    "src/library/": (*OPS, "farspan/", "backends/", "library/"),
    "src/checkpoint/": (*PLATFORM, "checkpoint/"),
    "src/cache/": (*OPS, "cache/"),
    **{f"src/{prefix}": (*FORMATS, *PAGE_MANAGER) for prefix in PAGE_MANAGER},
    "src/cache/track_handle.h": OPS,
    "src/models/": MODELS,
    "src/scheduler/": (*FORMATS, *PAGE_MANAGER, "scheduler/"),
    "src/sampling/": (*PLATFORM, "sampling/"),
    "src/plan/": PLAN,
    "src/engine/": ENGINE,
    "src/parallel/": (*OPS, "cache/lower_tiers.h", "parallel/"),
    "src/parallel/ranks/": ENGINE,
    "src/parallel/worker/": (*CORE, "backends/cuda/cuda_backend.h", "parallel/"),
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
