"""How far Farspan, llama.cpp and ik_llama.cpp are from a GGUF file's values in float32.

python -m bench.gguf_accuracy JOB   prints the divergences as JSON; bench/suites/gguf_accuracy.py writes JOB

Only Farspan's figures are computed anew each time.
"""

import ctypes
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import farspan
from bench import accuracy, gguf_files, gguf_writer
from bench.checkpoints import identity_of, made_once, read_config
from bench.contenders import Settings
from bench.contenders.llama_build import LlamaBuild
from bench.llama_accuracy import OWN_KERNELS_BATCH, llama_logits, planted_folder
from bench.workload import head_width

OURS: dict[str, dict[str, Any]] = {
    "Farspan": {},
    'Farspan, dtype="float16"': {"dtype": "float16"},
    'Farspan, quantization="int8"': {"quantization": "int8"},
}
# ik_llama.cpp changes its arithmetic with the number of tokens in a step, and with repacking.
FEW_TOKENS = {"cache": "f16", "flash attention": "on", "batch": str(OWN_KERNELS_BATCH)}
LLAMA_CPP = {f"llama.cpp, {OWN_KERNELS_BATCH} tokens a step": FEW_TOKENS}
IK_LLAMA_CPP = {
    f"ik_llama.cpp, {OWN_KERNELS_BATCH} tokens a step": FEW_TOKENS,
    "ik_llama.cpp, 512 tokens a step": FEW_TOKENS | {"batch": "512"},
    "ik_llama.cpp, 512 tokens a step, repacked": FEW_TOKENS | {"batch": "512", "repack": "on"},
}


def dequantised(path: Path, folder: Path) -> Any:
    """The model of the checkpoint in `folder`, in float32 and with the values of the file."""
    config = read_config(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    tensors, gguf_name = gguf_files.File(path).tensors, gguf_writer.namer(config)
    parameters = {gguf_name(name): parameter for name, parameter in model.named_parameters()}
    if odd := (parameters.keys() ^ tensors.keys()) - {"rope_freqs.weight"}:
        raise ValueError(f"{path} is not made from a dense model in {folder}: only one has {min(odd)}")
    for name, parameter in parameters.items():
        values = torch.tensor(gguf.dequantize(*tensors[name]))
        if config["model_type"] == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            values = values.unflatten(0, (-1, head_width(config) // 2, 2)).transpose(1, 2)
        parameter.copy_(values.reshape(parameter.shape))
    return model


def reference_logits(path: Path, folder: Path, ids: Sequence[int]) -> torch.Tensor:
    def write(destination: Path) -> None:
        torch.save(dequantised(path, folder)(torch.tensor([ids]), use_cache=False).logits[0], destination)

    return torch.load(made_once("logits.pt", (identity_of(path), identity_of(folder), ids), write))


def quantiser(build: LlamaBuild) -> Callable[[Any, gguf.GGMLQuantizationType], Any]:
    """llama.cpp's own, from float32 [blocks, weights] to [blocks, bytes]."""
    quantise_chunk = ctypes.CDLL(str(build.library("ggml-base"))).ggml_quantize_chunk
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    quantise_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]

    def quantise(values: Any, kind: gguf.GGMLQuantizationType) -> Any:
        blocks = np.empty((len(values), gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        quantise_chunk(kind, values.ctypes.data, blocks.ctypes.data, 0, *values.shape, None)
        return blocks

    return quantise


def planted_file(path: Path, folder: Path, build: LlamaBuild) -> Path:
    """The file of the checkpoint with outliers. Blocks are quantised one by one, so most can be kept."""

    def named(checkpoint: Path) -> dict[str, Any]:
        config = read_config(checkpoint)
        gguf_name = gguf_writer.namer(config)
        return {gguf_name(name): tensor for name, tensor in gguf_writer.tensors_of(checkpoint, config)}

    def write(destination: Path) -> None:
        file, before, quantise = gguf_files.File(path), named(folder), quantiser(build)
        tensors = dict(file.tensors)
        for name, after in named(planted_folder(folder)).items():
            origin = name if name in before else "token_embd.weight"  # Planting unties the head.
            stored, kind = file.tensors[origin]
            data = np.array(stored)
            weights, size = gguf.GGML_QUANT_SIZES[kind]
            changed = (after != before[origin]).reshape(-1, weights).any(dim=1)
            blocks = quantise(after.reshape(-1, weights)[changed].float().numpy(), kind)
            data.view(np.uint8).reshape(-1, size)[changed.numpy()] = blocks
            tensors[name] = data, kind
        file.write_with(destination, tensors, {})

    return made_once("planted.gguf", (identity_of(path), identity_of(folder)), write)


def divergences(
    path: Path, folder: Path, ids: Sequence[int], threads: int, peers: Sequence[LlamaBuild], *, ours: bool
) -> Iterator[tuple[str, float]]:
    reference = reference_logits(path, folder, ids)

    def of_peer(build: LlamaBuild, settings: Settings) -> float:
        def write(destination: Path) -> None:
            logits = llama_logits(build, path, ids, threads, settings)
            destination.write_text(repr(accuracy.mean_divergence(reference, logits)))

        identity = build.driver, settings, identity_of(path), identity_of(folder), ids
        return float(made_once("divergence", identity, write).read_text())

    for title, options in OURS.items() if ours else ():
        with farspan.LLM(path, threads=threads, **options) as llm:
            yield title, accuracy.mean_divergence(reference, torch.from_numpy(llm.logits(ids)))
    for build in peers:
        for title, settings in (IK_LLAMA_CPP if build.is_ik else LLAMA_CPP).items():
            yield title, of_peer(build, settings)


def main(job: dict[str, Any]) -> None:
    folder, ids = accuracy.model_and_tokens(job["model"], job["tokens"], job["text"])
    peers = [LlamaBuild(Path(path), is_ik) for path, is_ik in job["peers"]]
    path = Path(job["file"])
    if job["plant with"]:
        path, folder = planted_file(path, folder, LlamaBuild(Path(job["plant with"]))), planted_folder(folder)
    print(json.dumps(dict(divergences(path, folder, ids, job["threads"], peers, ours=job["ours"]))))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(json.loads(sys.argv[1]))
