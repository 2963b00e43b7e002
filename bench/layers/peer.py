"""One layer in transformers: its weights widened, its own cache filled with noise, and its steps timed."""

import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open

from bench.layers.codes import widened
from bench.layers.weights import FILE, SCALES, float_config
from farspan import LLM

CHECKED_TOKENS = 16


def load(folder: Path, dtype: torch.dtype) -> Any:
    config = float_config(folder)
    with safe_open(folder / FILE, "pt") as file:
        stored = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 - it is no dict

    def values(name: str) -> torch.Tensor:
        return (
            widened(stored[name], stored[name + SCALES], dtype) if name + SCALES in stored else stored[name]
        )

    def stacked(*parts: str) -> torch.Tensor:
        names = [f"{experts}.{i}.{part}.weight" for i in range(config.n_routed_experts) for part in parts]
        return torch.stack([values(name) for name in names]).unflatten(0, (-1, len(parts))).flatten(1, 2)

    experts = "model.layers.0.mlp.experts"
    tensors = {name: values(name) for name in stored if not re.search(rf"^{experts}|{SCALES}$", name)}
    tensors[f"{experts}.gate_up_proj"] = stacked("gate_proj", "up_proj")
    tensors[f"{experts}.down_proj"] = stacked("down_proj")
    architecture = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return architecture.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype)


def difference_from_farspan(model: Any, folder: Path) -> float:
    """The relative error in a short prompt's logits. The median ignores tokens where the routers differ."""
    ids = list(range(CHECKED_TOKENS))
    with torch.inference_mode():
        theirs = model(torch.tensor([ids])).logits[0].float().numpy()
    with LLM(folder, max_model_len=2 * CHECKED_TOKENS) as llm:
        ours = llm.logits(ids)
    return float(np.median(np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)))


def _compressed_widths(config: Any) -> tuple[int, dict[str, int]]:
    """Tokens for each row, and the widths of the rows by transformers' name for their stream."""
    if config.model_type == "deepseek_v32":
        return 1, {"indexer": config.index_head_dim}
    [kind] = config.layer_types
    indexer = {"indexer": config.index_head_dim} if kind == "compressed_sparse_attention" else {}
    return config.compress_rates[kind], {"compressor": config.head_dim, **indexer}


def min_bytes(model: Any, tokens: int, depth: int) -> int:
    """A step holds at least the indexer's scores before and after ReLU, and V3.2's expanded latents."""
    config = model.config
    ratio, widths = _compressed_widths(config)
    total: int = 2 * 4 * tokens * config.index_n_heads * depth // ratio if "indexer" in widths else 0
    if config.model_type == "deepseek_v32":
        per_head = 2 * config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim
        total += depth * config.num_attention_heads * per_head * model.lm_head.weight.element_size()
    return total


def _filled_cache(model: Any, depth: int) -> Any:
    """The compressors have no unfinished group, and transformers takes a missing one for zeros."""
    config, dtype = model.config, model.lm_head.weight.dtype
    cache = transformers.DynamicCache(config=config)
    [layer] = cache.layers
    if config.model_type == "deepseek_v32":
        widths = (config.kv_lora_rank, config.qk_rope_head_dim)
        layer.update(*(torch.randn(1, 1, depth, width, dtype=dtype) for width in widths))
    else:
        window = torch.randn(1, 1, config.sliding_window, config.head_dim, dtype=dtype)
        layer.update(window, window)
        layer.cumulative_length = depth
    ratio, streams = _compressed_widths(config)
    for name, width in streams.items():
        layer.compressed_states[name] = torch.randn(1, depth // ratio, width, dtype=dtype)
    return cache


def timed_steps(model: Any, tokens: int, depth: int) -> Iterator[float]:
    """Yields steps' seconds for ever. Each prefill is at the same depth, and decodes follow one another."""
    with torch.inference_mode():
        cache = None
        while True:
            if cache is None or tokens > 1:
                cache = _filled_cache(model, depth)
            ids = torch.randint(model.config.vocab_size, (1, tokens))
            begin = time.perf_counter()
            output = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
            seconds = time.perf_counter() - begin
            if not output.logits.isfinite().all() or cache.get_seq_length() < depth + tokens:
                raise RuntimeError(f"transformers did not compute a step at depth {depth}")
            yield seconds
