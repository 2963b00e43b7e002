"""Describes a GGUF file, and makes altered copies of it. What is made is kept in the cache folder.

python -m bench.gguf_files described FILE        prints a folder whose config.json has the file's shapes
python -m bench.gguf_files shallow FILE LAYERS   prints the path of a copy with so many layers
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf

from bench.checkpoints import identity_of, made_once, read_config
from bench.gguf_writer import MODEL_TYPES, finish

# config.json's key: the file's, which follows the architecture's name.
KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "full_attention_interval": "full_attention_interval",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "mtp_num_hidden_layers": "nextn_predict_layers",
}
ARCHITECTURES = [*(name.replace("_", "") for name in MODEL_TYPES), "qwen35", "qwen35moe"]

Tensors = dict[str, tuple[Any, gguf.GGMLQuantizationType]]  # a quantised tensor is bytes, [..., row's bytes]


class File:
    def __init__(self, path: Path) -> None:
        reader = gguf.GGUFReader(path)
        self._fields = {name: field for name, field in reader.fields.items() if not name.startswith("GGUF.")}
        self.architecture = self._fields.pop("general.architecture").contents()
        if self.architecture not in ARCHITECTURES:
            raise ValueError(f"{path}: this benchmark does not cover {self.architecture}")
        if "split.count" in self._fields:
            raise ValueError(f"{path}: this benchmark does not cover split files")
        fields = {name: self._fields.get(f"{self.architecture}.{key}") for name, key in KEYS.items()}
        self.config: dict[str, Any] = {name: field.contents() for name, field in fields.items() if field}
        self.tensors: Tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}

    def write_with(self, path: Path, tensors: Tensors, config: Mapping[str, int]) -> None:
        """Writes a file that has other tensors, and other values for some of KEYS."""
        changed = {f"{self.architecture}.{KEYS[name]}": value for name, value in config.items()}
        writer = gguf.GGUFWriter(path, self.architecture)
        for name, field in self._fields.items():
            if name != "general.alignment":
                writer.add_key_value(name, changed.get(name, field.contents()), *field.types[:2])
        for name, (data, kind) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        finish(writer)


def describe(file: File) -> dict[str, Any]:
    """The shapes by config.json's names, the type that has most bytes, and the bytes that one token reads."""
    config, is_tied = file.config, "output.weight" not in file.tensors
    layers = config["num_hidden_layers"] - config.get("mtp_num_hidden_layers", 0)
    by_type: Counter[str] = Counter()
    bytes_read = 0
    for name, (data, kind) in file.tensors.items():
        by_type[kind.name] += data.nbytes
        if name.startswith(f"blk.{layers}."):
            continue
        if "_exps." in name:
            bytes_read += data.nbytes * config["num_experts_per_tok"] // config["num_experts"]
        elif is_tied or name != "token_embd.weight":
            bytes_read += data.nbytes
    return config | {
        "num_hidden_layers": layers,
        "moe_intermediate_size": config.get("moe_intermediate_size") or config["intermediate_size"],
        "vocab_size": len(file.tensors["token_embd.weight"][0]),
        "tie_word_embeddings": is_tied,
        "main_type": by_type.most_common(1)[0][0],
        "weight_bytes_read": bytes_read,
    }


def described(path: Path) -> Path:
    def write(folder: Path) -> None:
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(describe(File(path))))

    return made_once("described", identity_of(path), write)


def shallow(path: Path, kept_layers: int) -> Path:
    """The layers are taken at even intervals, since a mix gives its first and last ones finer types."""
    config = read_config(described(path))
    layers, period = config["num_hidden_layers"], config.get("full_attention_interval", 1)
    if layers <= kept_layers:
        return path
    # A layer's place tells which kind of attention it has.
    places = {
        (layers - 1) * place // max(kept_layers - 1, 1) // period * period + place % period: place
        for place in range(kept_layers)
    }

    def write(destination: Path) -> None:
        file = File(path)
        tensors: Tensors = {}
        for name, tensor in file.tensors.items():
            if not (layer := re.fullmatch(r"blk\.(\d+)\.(.+)", name)):
                tensors[name] = tensor
            elif int(layer[1]) in places:
                tensors[f"blk.{places[int(layer[1])]}.{layer[2]}"] = tensor
        file.write_with(destination, tensors, {"num_hidden_layers": kept_layers, "mtp_num_hidden_layers": 0})

    return made_once("shallow.gguf", (identity_of(path), kept_layers), write)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["described", path]:
            print(described(Path(path)))
        case ["shallow", path, count]:
            print(shallow(Path(path), int(count)))
        case _:
            sys.exit(__doc__)
