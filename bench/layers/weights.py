"""Writes a model's random checkpoint, unless it is in the cache folder already, and prints its folder."""

import argparse
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.checkpoints import made_once, read_config
from bench.layers.cases import MODELS, Model

if TYPE_CHECKING:
    import torch

FILE = "model.safetensors"
SCALES = "_scale_inv"  # Scales have the name of their matrix with this suffix.
_UNQUANTISED = re.compile(r"embed|head|_hc\.|weights_proj|\.gate\.|(compressor|indexer)\.(kv|gate)_proj|bias")


def float_config(folder: Path) -> Any:
    """The config without its quantisation, since transformers gets dequantised weights."""
    from transformers import AutoConfig

    config = read_config(folder)
    del config["quantization_config"]
    return AutoConfig.for_model(**config)


def _shapes(folder: Path) -> Iterator[tuple[str, "torch.Size"]]:
    """Each tensor's name in transformers and its shape. Experts come one by one, as they are published."""
    import torch
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(float_config(folder)).state_dict()
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tensor.shape
            continue
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                yield f"{module}.{index}.{part}.weight", matrix.shape


def _write(model: Model, folder: Path) -> None:
    import numpy as np
    import torch
    from safetensors.torch import save_file

    from bench.layers.codes import random_fp4, random_fp8

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(model.config))
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    tensors = {}
    for name, shape in _shapes(folder):
        if name.endswith(("norm.weight", "scale")):
            tensors[name] = torch.ones(shape)
        elif len(shape) == 1:
            tensors[name] = torch.zeros(shape)
        elif _UNQUANTISED.search(name):
            spread = 1 if "embed" in name else shape[1] ** -0.5
            dtype = torch.float32 if name.endswith(("fn", "bias")) else torch.bfloat16
            tensors[name] = (spread * torch.randn(shape)).to(dtype)
        elif set(model.fp4_modules) & set(name.split(".")):
            tensors[name], tensors[name + SCALES] = random_fp4(shape, random)
        else:
            codes, scales = random_fp8(shape, random)
            # V3.2 keeps its powers of two in float32.
            tensors[name], tensors[name + SCALES] = codes, scales if model.fp4_modules else scales.float()
    save_file(tensors, folder / FILE)


def model_folder(name: str) -> Path:
    model = MODELS[name]
    return made_once(
        f"layers-{name}", (model.config, model.fp4_modules), lambda folder: _write(model, folder)
    )


def bytes_of_decode(folder: Path) -> dict[str, float]:
    """The bytes of stored weights that one decode step reads: in all, and in its experts alone."""
    with (folder / FILE).open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    config = read_config(folder)
    chosen = config["num_experts_per_tok"] / config["n_routed_experts"]
    read = {
        name: (entry["data_offsets"][1] - entry["data_offsets"][0]) * (chosen if ".experts." in name else 1)
        for name, entry in header.items()
        if name != "__metadata__" and "embed" not in name
    }
    return {"Step": sum(read.values()), "Experts": sum(read[name] for name in read if "experts." in name)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.layers.weights", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    print(model_folder(parser.parse_args().model))
