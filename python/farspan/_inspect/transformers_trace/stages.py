"""Where each tap lies in a layer of transformers, for each family. Its batch of one is taken off here.

T tokens; H heads. In transformers, heads come before tokens from the projections to attention.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

Tensor: TypeAlias = Any  # torch.Tensor
Stages = dict[str, Tensor]

_DEINTERLEAVING_ROPE = "apply_rotary_pos_emb_interleave"
ROPE_FUNCTIONS = {"apply_rotary_pos_emb", _DEINTERLEAVING_ROPE}


class Rotation(NamedTuple):
    function: str
    inputs: tuple[Any, ...]
    output: Any


@dataclass
class LayerRecord:
    """What went through a layer, by the names of its modules. The layer's own is ""."""

    config: Any
    tokens: int
    modules: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    rotations: dict[str, list[Rotation]] = field(default_factory=dict)  # by the module that calls

    def input(self, module: str) -> Tensor:
        return self.inputs[module][0][0]

    def output(self, module: str) -> Tensor:
        return self.outputs[module][0]

    @property
    def ratio(self) -> int:
        """Tokens for each compressed entry and index key."""
        compressor = self.modules.get("self_attn.compressor")
        return 1 if compressor is None else int(compressor.compress_rate)


def _by_token(heads_first: Tensor) -> Tensor:
    """[1, H, T, width] -> [T, H, width]"""
    return heads_first[0].transpose(0, 1)


def _common(record: LayerRecord, *, output_projection: str, after_attention: str) -> Stages:
    stages = {
        "x_input": record.input(""),
        "x_normed": record.output("input_layernorm"),
        "attn_out": record.input(output_projection).flatten(1),
        "final_out": record.input(after_attention),
        "out": record.output(""),
    }
    if "mlp.gate" in record.outputs:
        _, _, stages["experts"] = record.outputs["mlp.gate"]
    return stages


def _chosen_keys(record: LayerRecord, indexer: str) -> Tensor:
    """[T, index_topk]: ascending, then -1. Some releases fill a short list with keys that they mask later."""
    chosen, unused = record.output(indexer), record.tokens
    visible = torch.arange(1, record.tokens + 1)[:, None] // record.ratio
    chosen = chosen.where((chosen >= 0) & (chosen < visible), unused).sort().values
    padding = record.config.index_topk - chosen.shape[1]
    return torch.nn.functional.pad(chosen.where(chosen != unused, -1), (0, padding), value=-1)


def _grouped_query(record: LayerRecord) -> Stages:
    [rope] = record.rotations["self_attn"]
    q, k = map(_by_token, rope.output)
    v = record.output("self_attn.v_proj").view(k.shape)
    return {
        **_common(record, output_projection="self_attn.o_proj", after_attention="post_attention_layernorm"),
        "q_normed": _by_token(rope.inputs[0]),
        "k_normed": _by_token(rope.inputs[1]),
        "q_roped": q,
        "k_roped": k,
        "v": v,
        "qkv": torch.cat([q, k, v], 1),
    }


def _latent(record: LayerRecord) -> Stages:
    [rope] = record.rotations["self_attn"]
    q_rope, k_rope = map(_by_token, rope.output)
    if rope.function == _DEINTERLEAVING_ROPE:  # it returns the even channels, then the odd ones
        q_rope, k_rope = (torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in (q_rope, k_rope))
    q = record.output("self_attn.q_b_proj" if record.config.q_lora_rank else "self_attn.q_proj")
    q = q.unflatten(1, (record.config.num_attention_heads, -1))
    return {
        **_common(record, output_projection="self_attn.o_proj", after_attention="post_attention_layernorm"),
        "q_normed": q,
        "q_roped": torch.cat([q[..., : record.config.qk_nope_head_dim], q_rope], -1),
        "latent": torch.cat([record.output("self_attn.kv_a_layernorm"), k_rope[:, 0]], -1),
    }


def _sparse_latent(record: LayerRecord) -> Stages:
    indexer, rope_width = "self_attn.indexer", record.config.qk_rope_head_dim
    [rope] = record.rotations[indexer]
    q_rope, k_rope = rope.output  # [1, T, heads, rope_width]
    q = record.output(f"{indexer}.wq_b").unflatten(1, (record.config.index_n_heads, -1))
    return {
        **_latent(record),
        "index_q": torch.cat([q_rope[0], q[..., rope_width:]], -1),
        "index_k": torch.cat([k_rope[0, :, 0], record.output(f"{indexer}.k_norm")[:, rope_width:]], -1),
        "topk": _chosen_keys(record, indexer),
    }


def _compressed(record: LayerRecord) -> Stages:
    q, entry, _ = record.rotations["self_attn"]  # the last turns the output back
    stages = {
        **_common(record, output_projection="self_attn.o_a_proj", after_attention="ffn_hc"),
        "q_normed": _by_token(q.inputs[0]),
        "q_roped": _by_token(q.output),
        "window_entry": entry.output[0, 0],
    }
    compressor, indexer = "self_attn.compressor", "self_attn.compressor.indexer"
    finished = record.tokens // record.ratio  # transformers also has a row for the unfinished group
    if compressor in record.outputs:
        entries, _ = record.outputs[compressor]
        stages["compressed"] = entries[0, 0, :finished]
    if indexer in record.outputs:
        queries, keys, _ = record.inputs[f"{indexer}.scorer"]
        stages |= {
            "index_q": queries[0],
            "index_k": keys[0, :finished],
            "topk": _chosen_keys(record, indexer),
        }
    return stages


STAGES: dict[str, Callable[[LayerRecord], Stages]] = {
    "llama": _grouped_query,
    "qwen2": _grouped_query,
    "qwen3": _grouped_query,
    "qwen3_moe": _grouped_query,
    "deepseek_v3": _latent,
    "deepseek_v32": _sparse_latent,
    "deepseek_v4": _compressed,
}
