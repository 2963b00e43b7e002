"""Small random checkpoints, saved by transformers, and ways to edit a saved one."""

import contextlib
import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

logging.disable_progress_bar()

_SHARED = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 320,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Qwen3's heads are not hidden / heads wide. With hidden = 2 × an expert's width, shapes hide a transpose.
FAMILIES = {
    "qwen3": {**_SHARED, "head_dim": 32},
    "qwen3_moe": {
        **_SHARED,
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
    },
    "llama": _SHARED,
    "qwen2": _SHARED,
}


def random_checkpoint(family, folder, *, seed=0, dtype="float32", max_shard_size="50GB", **config):
    """Saves a model of `family` with `config` laid over FAMILIES' sizes, and returns the folder.

    It has no tokenizer, and no end-of-text id unless given one. Norms and biases are random too, and
    matrices are large enough for attention to be far from uniform, so that a fault shows in the logits.
    """
    settings = json.loads(json.dumps({**FAMILIES[family], **config}))  # transformers edits nested values
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("norm.weight"):
                parameter.uniform_(0.5, 1.5, generator=generator)
            elif name.endswith("bias"):
                parameter.normal_(0, 0.5, generator=generator)
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def random_tokens(count):
    return random.Random(0).choices(range(_SHARED["vocab_size"]), k=count)


@contextlib.contextmanager
def edit_json(path):
    content = json.loads(path.read_bytes())
    yield content
    path.write_text(json.dumps(content), encoding="utf-8")


@contextlib.contextmanager
def edit_tensors(folder):
    """The tensors of a checkpoint that is one file, by name."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    yield tensors
    path.unlink()  # an engine may still have it mapped
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
