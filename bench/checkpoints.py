"""The files that the contenders load. What is slow to make is written once, under the cache folder.

python -m bench.checkpoints folder MODEL         prints the folder of a shape, a folder or a hub name
python -m bench.checkpoints shallow FOLDER       prints the folder of a random model with a few such layers
python -m bench.checkpoints gguf FOLDER FORMAT   prints the path of its weights as GGUF, in f16, bf16 or f32
python -m bench.checkpoints served FOLDER FORMAT the same with a made-up vocabulary, which llama-server needs
"""

import hashlib
import json
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from bench import process
from bench.workload import head_width

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "farspan"
GGUF_MODEL_TYPES = ("llama", "qwen2", "qwen3")
SHALLOW_LAYERS = 3

_QWEN3 = {
    "model_type": "qwen3",
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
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
    # For checking the benchmark itself.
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


def cached_path(name: str, identity: object) -> Path:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    (CACHE / "bench").mkdir(parents=True, exist_ok=True)
    return CACHE / "bench" / f"{digest}-{name}"


def random_folder(name: str, config: dict[str, Any]) -> Path:
    folder = cached_path(name, config)
    if not folder.exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16)
        partial = Path(f"{folder}.partial")
        model.save_pretrained(partial)
        partial.rename(folder)
    return folder


def shallow_folder(folder: Path) -> Path:
    """The vocabulary shrinks with the layers, so that the output head keeps its share of the work."""
    config = read_config(folder)
    layers = config["num_hidden_layers"]
    if layers <= SHALLOW_LAYERS:
        return folder
    kept = {key: value for key, value in config.items() if not key.endswith(("_token_id", "layer_types"))}
    sizes = {
        "num_hidden_layers": SHALLOW_LAYERS,
        "vocab_size": config["vocab_size"] * SHALLOW_LAYERS // layers,
    }
    return random_folder("shallow", kept | sizes)


def model_folder(model: str) -> Path:
    if model in SHAPES:
        return random_folder(model, SHAPES[model])
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.jinja"]))


def add_made_up_vocabulary(writer: Any, size: int) -> None:
    """All in ASCII, so that any sequence of tokens is valid text."""
    from gguf import TokenType

    tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(128)}
    tokens |= {"▁": TokenType.NORMAL}  # SentencePiece's space
    tokens |= {f"▁{index}": TokenType.NORMAL for index in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))


def write_gguf(folder: Path, path: Path, weight_format: str, *, with_vocabulary: bool) -> None:
    """For timing only: without the model's vocabulary and RoPE scaling, and in transformers' row order."""
    import gguf
    import torch
    from safetensors.torch import load_file

    config = read_config(folder)
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    width = head_width(config)
    dtype, file_type = {
        "f16": (torch.float16, "MOSTLY_F16"),
        "bf16": (torch.bfloat16, "MOSTLY_BF16"),
        "f32": (torch.float32, "ALL_F32"),
    }[weight_format]
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 10000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if with_vocabulary:
        add_made_up_vocabulary(writer, config["vocab_size"])
    else:
        writer.add_tokenizer_model("no_vocab")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config["model_type"].upper()], layers)
    for shard in sorted(folder.glob("*.safetensors")):
        for name, tensor in load_file(shard).items():
            if name == "lm_head.weight" and config.get("tie_word_embeddings"):
                continue
            gguf_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if tensor.ndim == 1:
                writer.add_tensor(gguf_name, tensor.float().numpy())
            else:
                raw_dtype = gguf.GGMLQuantizationType[weight_format.upper()]
                writer.add_tensor(gguf_name, tensor.to(dtype).view(torch.uint8).numpy(), raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def gguf_file(folder: Path, weight_format: str, *, with_vocabulary: bool) -> Path:
    files = [folder / "config.json", *sorted(folder.glob("*.safetensors"))]
    name = f"served-{weight_format}.gguf" if with_vocabulary else f"{weight_format}.gguf"
    path = cached_path(name, [(str(file), file.stat().st_mtime_ns) for file in files])
    if not path.exists():
        partial = Path(f"{path}.partial")
        write_gguf(folder, partial, weight_format, with_vocabulary=with_vocabulary)
        partial.rename(path)
    return path


@cache
def prepared(*arguments: str) -> Path:
    """Runs this module in a child, so that PyTorch never swells the caller's memory."""
    command = [sys.executable, "-m", "bench.checkpoints", *arguments]
    return Path(process.run(command, threads=len(os.sched_getaffinity(0))).lines[-1])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["folder", model]:
            print(model_folder(model))
        case ["shallow", folder]:
            print(shallow_folder(Path(folder)))
        case ["gguf" | "served" as kind, folder, weight_format]:
            print(gguf_file(Path(folder), weight_format, with_vocabulary=kind == "served"))
        case _:
            sys.exit(__doc__)
