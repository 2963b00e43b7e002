"""Small random checkpoints, saved by transformers, and ways to edit a saved one."""

import contextlib
import json
import random
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from farspan import LLM

logging.disable_progress_bar()

# The relative error that logits may have against transformers', by `dtype`.
TOLERANCES = {"float32": 2e-4, "auto": 2e-3}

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

_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_LATENT = {
    **_SHARED,
    **_EXPERTS,
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 40,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 20,
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
}
# ReLU zeroes the score of a key that no head likes. With few heads such keys would tie at the cut.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 32, "index_topk": 8}
WINDOW, CSA, HCA = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
DEEPSEEK = {
    "deepseek_v3": _LATENT,
    "deepseek_v32": {**_LATENT, **_INDEXER},
    "deepseek_v4": {
        **{key: value for key, value in _SHARED.items() if key != "intermediate_size"},
        **_EXPERTS,
        **_INDEXER,
        "num_hidden_layers": 3,
        "num_key_value_heads": 1,
        "head_dim": 40,
        "partial_rotary_factor": 0.2,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 24,
        "layer_types": [WINDOW, CSA, HCA],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {CSA: 2, HCA: 8},
        "sliding_window": 6,
        "swiglu_limit": 1.5,  # low enough to be reached
    },
}
REAL_RATES = {"compress_rates": {CSA: 4, HCA: 128}, "sliding_window": 128}

# With as many value heads as key heads, or with one key head, a wrong pairing of them would go unseen.
LINEAR, FULL = "linear_attention", "full_attention"
_HYBRID = {
    **_SHARED,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
_AXES = {
    "rope_parameters": _HYBRID["rope_parameters"] | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
}
_GATED_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
HYBRID = {
    "qwen3_5_text": _HYBRID | _AXES,
    "qwen3_5_moe_text": _HYBRID | _AXES | _GATED_EXPERTS,
    "qwen3_next": _HYBRID | _GATED_EXPERTS,
}


def _randomise(name, tensor, config, generator):
    if name.endswith(("A_log", "dt_bias")):  # heads then remember for about 3 to 1,000 tokens
        tensor.copy_(torch.linspace(*((-3, 1) if name.endswith("A_log") else (-4.5, -2.5)), len(tensor)))
    elif config.model_type in HYBRID and name.endswith("norm.weight") and "linear_attn" not in name:
        tensor.uniform_(-0.5, 0.5, generator=generator)  # the model adds 1
    elif name.endswith(("norm.weight", "scale")):
        tensor.uniform_(0.5, 1.5, generator=generator)
    elif name.endswith("tid2eid"):
        order = torch.rand(len(tensor), config.n_routed_experts, generator=generator).argsort()
        tensor.copy_(order[:, : tensor.shape[1]])
    elif name.endswith("e_score_correction_bias"):
        tensor.normal_(0, 0.1, generator=generator)  # more would pick the same experts for all tokens
    elif name.endswith(("bias", "base", "sinks")):
        tensor.normal_(0, 0.5, generator=generator)
    else:
        tensor.normal_(0, tensor.shape[-1] ** -0.5, generator=generator)


def random_model(family, seed=0, **config):
    settings = {**(FAMILIES | DEEPSEEK | HYBRID)[family], **config}
    settings = json.loads(json.dumps(settings))  # transformers edits nested values
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    generator = torch.Generator().manual_seed(seed)
    stored = model.state_dict()
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in stored:
                _randomise(name, tensor, model.config, generator)
    return model


def random_checkpoint(family, folder, *, seed=0, dtype="float32", max_shard_size="50GB", **config):
    """Saves a model of `family` with `config` laid over the sizes above, and returns the folder.

    It has no tokenizer, and no end-of-text id unless given one. Norms and biases are random too, and
    matrices are large enough for attention to be far from uniform, so that a fault shows in the logits.
    """
    model = random_model(family, seed, **config)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def random_tokens(count):
    return random.Random(0).choices(range(_SHARED["vocab_size"]), k=count)


def logits_of(folder, ids, **options):
    with LLM(folder, **options) as llm:
        return llm.logits(ids)


def relative_errors(logits, expected):
    """In the L2 norm, for each position."""
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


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
    save_tensors(folder, tensors)


def save_tensors(folder, tensors):
    path = folder / "model.safetensors"
    path.unlink(missing_ok=True)  # an engine may still have it mapped
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
