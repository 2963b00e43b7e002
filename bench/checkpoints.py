"""The files that the contenders load. What is slow to make is written once, under the cache folder.

python -m bench.checkpoints folder MODEL              prints the folder of a shape, a folder or a hub name
python -m bench.checkpoints shallow FOLDER [LAYERS]   prints that of a random model with a few such layers
"""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from bench import process

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "farspan"
SHALLOW_LAYERS = 3

_QWEN3 = {
    "model_type": "qwen3",
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}
_QWEN3_8B = {
    **_QWEN3,
    "tie_word_embeddings": False,
    "num_hidden_layers": 36,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
# Models with random weights. Speed depends on the shapes alone.
SHAPES: dict[str, dict[str, Any]] = {
    "random-qwen3-0.6b": {
        **_QWEN3,
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "random-qwen3-8b": _QWEN3_8B,
    "random-qwen3-8b-layer": {**_QWEN3_8B, "num_hidden_layers": 1, "vocab_size": 512},
    # This has two of the model's 48 layers, and next to no vocabulary.
    "random-qwen3-30b-a3b-layers": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "tie_word_embeddings": False,
        "num_hidden_layers": 2,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 512,
    },
    # This has the 27B's 48 layers of linear attention, and as little else as can be.
    "random-qwen3.5-27b-state": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 49,
        "layer_types": ["linear_attention"] * 48 + ["full_attention"],
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "vocab_size": 256,
        "max_position_embeddings": 262144,
    },
    # This one serves to check the benchmark itself.
    "random-tiny": {
        **_QWEN3,
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "vocab_size": 1024,
    },
}


def read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config


def absolute(model: str) -> str:
    """A child runs in another folder, so a relative path is resolved first. A name stays as it is."""
    return os.path.abspath(model) if os.path.isdir(model) else model


def made_once(name: str, identity: object, write: Callable[[Path], object]) -> Path:
    """The file or folder that `write` makes at the path that it is given, or made in an earlier run."""
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    path = CACHE / "bench" / f"{digest}-{name}"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=path.parent, suffix=".partial") as scratch:
            write(Path(scratch, name))
            Path(scratch, name).rename(path)
    return path


def identity_of(model: Path) -> object:
    """A value that changes whenever the checkpoint does, which is a folder or a GGUF file."""
    files = [model / "config.json", *sorted(model.glob("*.safetensors"))] if model.is_dir() else [model]
    return [(str(file), file.stat().st_mtime_ns) for file in files]


def random_folder(name: str, config: dict[str, Any]) -> Path:
    def write(folder: Path) -> None:
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
        model.save_pretrained(folder)

    return made_once(name, config, write)


def shallow_folder(folder: Path, kept_layers: int = SHALLOW_LAYERS) -> Path:
    """The vocabulary shrinks with the layers, so that the output head keeps its fraction of the work."""
    config = read_config(folder)
    layers = config["num_hidden_layers"]
    if layers <= kept_layers:
        return folder
    kept = {key: value for key, value in config.items() if not key.endswith(("_token_id", "layer_types"))}
    # Interleaved formats take whole groups of the head's rows.
    vocabulary = -(-config["vocab_size"] * kept_layers // (layers * 64)) * 64
    sizes = {"num_hidden_layers": kept_layers, "vocab_size": vocabulary}
    return random_folder("shallow", kept | sizes)


def model_folder(model: str) -> Path:
    if model in SHAPES:
        return random_folder(model, SHAPES[model])
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))


@cache
def prepared(*arguments: str, module: str = "bench.checkpoints") -> Path:
    """Runs the module in a child, so that PyTorch never swells the caller's memory."""
    outcome = process.run_module(module, *arguments, threads=len(os.sched_getaffinity(0)))
    return Path(outcome.lines[-1])


def prepared_gguf(file: Path, layers: int | None = None) -> tuple[Path, Path]:
    """The folder of a GGUF file's description, and the file, which is first cut to so many layers."""
    if layers:
        file = prepared("shallow", str(file), str(layers), module="bench.gguf_files")
    return prepared("described", str(file), module="bench.gguf_files"), file


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["folder", model]:
            print(model_folder(model))
        case ["shallow", folder, *layers]:
            print(shallow_folder(Path(folder), *map(int, layers)))
        case _:
            sys.exit(__doc__)
