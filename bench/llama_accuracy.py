"""How far llama.cpp's Q8_0 weights and cache are from transformers' float32. The figures are computed once.

python -m bench.llama_accuracy LLAMA_BENCH MODEL TOKENS THREADS [TEXT_FILE]   prints the divergences as JSON
"""

import json
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from bench import accuracy, process
from bench.checkpoints import identity_of, made_once
from bench.contenders import Settings
from bench.contenders.llama_build import LlamaBuild

# From 32 tokens on, a build with BLAS widens the weights and leaves the activations unrounded. Fewer keep to
# llama.cpp's own kernels, which all decode and a default build's prefill use.
OWN_KERNELS_BATCH = 16
CONTROL_TOKENS = 256
SETTINGS = {
    "f32": {"cache": "f32", "batch": "512", "flash attention": "off"},
    "q8_0": {"cache": "q8_0", "batch": str(OWN_KERNELS_BATCH), "flash attention": "on"},
}


def planted_folder(folder: Path) -> Path:
    return made_once("planted", identity_of(folder), lambda path: accuracy.plant_outliers(folder, path))


def llama_logits(
    build: LlamaBuild, model: Path, ids: Sequence[int], threads: int, settings: Settings
) -> torch.Tensor:
    """llama.cpp's logits [tokens, vocabulary], from a GGUF file."""
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Path(scratch, name) for name in ("ids", "logits")}
        files["ids"].write_text(" ".join(map(str, ids)))
        options = {"kind": "logits", "model": model, "threads": threads}
        process.run(build.driver_command(options | settings | files), threads=threads)
        return torch.frombuffer(bytearray(files["logits"].read_bytes()), dtype=torch.float32).view(
            len(ids), -1
        )


def divergences(build: LlamaBuild, folder: Path, ids: Sequence[int], threads: int) -> dict[str, float]:
    """The KL divergences of `q8_0` without and with outliers, and of `f32`, which checks the conversion."""
    reference = accuracy.oracle_logits(folder, ids)

    def of_llama(model: Path, numbers: str, tokens: int = len(ids)) -> float:
        logits = llama_logits(build, build.gguf(model, numbers), ids[:tokens], threads, SETTINGS[numbers])
        return accuracy.mean_divergence(reference[:tokens], logits)

    return {
        "llama.cpp f32": of_llama(folder, "f32", CONTROL_TOKENS),
        "q8_0": of_llama(folder, "q8_0"),
        "q8_0, planted": of_llama(planted_folder(folder), "q8_0"),
    }


def main(llama_bench: str, model: str, tokens: str, threads: str, text_file: str | None = None) -> None:
    build = LlamaBuild(Path(llama_bench))
    folder, ids = accuracy.model_and_tokens(model, int(tokens), text_file)

    def write(path: Path) -> None:
        path.write_text(json.dumps(divergences(build, folder, ids, int(threads))))

    identity = build.version(), build.path.stat().st_mtime_ns, identity_of(folder), ids
    print(made_once("divergences.json", identity, write).read_text())


if __name__ == "__main__":
    if len(sys.argv) not in (5, 6):
        sys.exit(__doc__)
    main(*sys.argv[1:])
