"""A GGUF file as a model of transformers, with the values that the gguf package decodes.

transformers' own `gguf_file=` would lose RoPE's scaling and some biases without a word.
"""

import re
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM

from farspan._sources.gguf_names import parts_of

_HYBRID = {"qwen3_5_text": "QWEN35", "qwen3_5_moe_text": "QWEN35MOE", "qwen3_next": "QWEN3NEXT"}
_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE", **_HYBRID}
_BESIDE_TEXT = ("v.", "mm.", "mtp.")  # Ollama's vision tower and draft head
_LAYER = re.compile(r"blk\.(\d+)\.")


def require_family(path: Path, model_type: object) -> None:
    if model_type not in _ARCHITECTURES:
        raise ValueError(
            f"{path}: a GGUF file of {model_type} cannot be compared with transformers; run `farspan trace` "
            "on it and on the original checkpoint, and compare the two with `farspan diff`"
        )


def load_dequantised(path: Path, config: Any, divisors: list[float] | None, **options: Any) -> Any:
    """`config` may have fewer layers than the file. `divisors` are those of RoPE's frequencies."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, **options)
    file = _File(path, config)
    # Of two tied matrices, only the embedding is listed.
    state = {name: _like(empty, file.take(name)) for name, empty in model.named_parameters()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    file.refuse_unread()
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    if divisors:
        model.model.rotary_emb.inv_freq /= torch.tensor(divisors)
    return model.eval()


def _like(parameter: Any, values: Any) -> Any:
    """A file may lack the axes of length 1."""
    fits = values.squeeze().shape == parameter.squeeze().shape
    return (values.reshape(parameter.shape) if fits else values).to(parameter.dtype)


class _File:
    def __init__(self, path: Path, config: Any) -> None:
        self._config = config
        architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        readers = [gguf.GGUFReader(path.with_name(part)) for part in parts_of(path.name)]
        self._unread = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self._unread.pop("rope_freqs.weight", None)  # The config has its values.
        stated = readers[0].get_field(f"{gguf.MODEL_ARCH_NAMES[architecture]}.ssm.v_head_reordered")
        self._is_tiled = stated.contents() if stated else config.model_type != "qwen3_next"

    def take(self, parameter: str) -> Any:
        """A parameter of transformers' model, by its name there."""
        if parameter.endswith("experts.gate_up_proj"):
            halves = [self.take(parameter.replace("gate_up", half)) for half in ("gate", "up")]
            return torch.cat(halves, dim=1)
        if ".linear_attn." in parameter:
            return self._of_linear_attention(parameter)
        values = self._named(parameter)
        if self._config.model_type in _HYBRID and parameter.endswith("norm.weight"):
            values -= 1  # The converter has added what transformers adds.
        return values

    def _named(self, parameter: str) -> Any:
        module, suffix = (parameter, "weight") if ".experts." in parameter else parameter.rsplit(".", 1)
        stored = self._names.get_name(module)
        values = self._decode(f"{stored}.{suffix}")
        if suffix == "weight" and f"{stored}.scale" in self._unread:  # NVFP4 has one for each matrix.
            values *= self._decode(f"{stored}.scale").reshape(-1, *[1] * (values.ndim - 1))
        if self._config.model_type == "llama" and module.endswith(("q_proj", "k_proj")):
            # The two channels that RoPE turns together are neighbours in the file.
            values = values.unflatten(0, (-1, self._config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return values

    def _of_linear_attention(self, parameter: str) -> Any:
        layer, name = parameter.split(".linear_attn.")
        prefix, c = f"{layer}.linear_attn.", self._config
        if name == "in_proj_qkvz.weight":  # transformers has these rows by key head
            qkv, z = (self._named(f"{prefix}in_proj_{part}.weight") for part in ("qkv", "z"))
            keys = c.linear_num_key_heads * c.linear_key_head_dim
            parts = [*qkv.split([keys, keys, len(z)]), z]
            return torch.cat([x.unflatten(0, (c.linear_num_key_heads, -1)) for x in parts], 1).flatten(0, 1)
        if name == "A_log":
            values = self._decode(self._names.get_name(parameter)).neg().log()
        elif name == "dt_bias":
            stored = self._names.get_name(f"{prefix}dt_proj")
            values = self._decode(stored if stored in self._unread else f"{stored}.bias")
        else:
            values = self._named(parameter)
        if not self._is_tiled or name == "norm.weight":
            return values
        # The value heads end their axis. The file has each key head's first, then each one's second.
        axis = 1 if name == "out_proj.weight" else 0
        width = 1 if values.shape[axis] == c.linear_num_value_heads else c.linear_value_head_dim
        places = torch.arange(values.shape[axis])
        of_values = places[-c.linear_num_value_heads * width :]
        of_values[:] = of_values.view(-1, c.linear_num_key_heads, width).transpose(0, 1).flatten().clone()
        return values.index_select(axis, places)

    def refuse_unread(self) -> None:
        for name in self._unread:
            if self._config.model_type in _HYBRID and name.startswith(_BESIDE_TEXT):
                continue
            if not (layer := _LAYER.match(name)) or int(layer[1]) < self._config.num_hidden_layers:
                raise ValueError(f"it has no place for the tensor {name}")

    def _decode(self, name: str) -> Any:
        if (tensor := self._unread.pop(name, None)) is None:
            raise ValueError(f"it needs the tensor {name}, and does not take fused ones")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=torch.float32)
