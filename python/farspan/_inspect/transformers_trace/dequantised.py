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

_ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "qwen3_moe": "QWEN3MOE"}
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
    state = {name: file.take(name).to(empty.dtype) for name, empty in model.named_parameters()}
    state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    file.refuse_unread()
    model.load_state_dict(state, assign=True)
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    if divisors:
        model.model.rotary_emb.inv_freq /= torch.tensor(divisors)
    return model.eval()


class _File:
    def __init__(self, path: Path, config: Any) -> None:
        self._config = config
        architecture = gguf.MODEL_ARCH[_ARCHITECTURES[config.model_type]]
        self._names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        readers = [gguf.GGUFReader(path.with_name(part)) for part in parts_of(path.name)]
        self._unread = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self._unread.pop("rope_freqs.weight", None)  # The config has its values.

    def take(self, parameter: str) -> Any:
        """A parameter of transformers' model, by its name there."""
        if parameter.endswith("experts.gate_up_proj"):
            halves = [self.take(parameter.replace("gate_up", half)) for half in ("gate", "up")]
            return torch.cat(halves, dim=1)
        module, suffix = (parameter, "weight") if ".experts." in parameter else parameter.rsplit(".", 1)
        stored = self._names.get_name(module)
        values = self._decode(f"{stored}.{suffix}")
        if suffix == "weight" and f"{stored}.scale" in self._unread:  # NVFP4 has one for each matrix.
            values *= self._decode(f"{stored}.scale").reshape(-1, *[1] * (values.ndim - 1))
        if self._config.model_type == "llama" and module.endswith(("q_proj", "k_proj")):
            # The two channels that RoPE turns together are neighbours in the file.
            values = values.unflatten(0, (-1, self._config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        return values

    def refuse_unread(self) -> None:
        for name in self._unread:
            if not (layer := _LAYER.match(name)) or int(layer[1]) < self._config.num_hidden_layers:
                raise ValueError(f"it has no place for the tensor {name}")

    def _decode(self, name: str) -> Any:
        if (tensor := self._unread.pop(name, None)) is None:
            raise ValueError(f"it needs the tensor {name}, and does not take fused ones")
        return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type), dtype=torch.float32)
