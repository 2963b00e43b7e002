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
# The functions, in a model's source, that lie between two taps and are no modules.
WATCHED_FUNCTIONS = {
    "apply_rotary_pos_emb",
    _DEINTERLEAVING_ROPE,
    "causal_conv1d_forward",
    "torch_chunk_gated_delta_rule",
}
_STATE_TOKENS = 32  # for each row of `state`


class Call(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    output: Any


@dataclass
class LayerRecord:
    """What went through a layer, by the names of its modules. The layer's own is ""."""

    config: Any
    tokens: int
    modules: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    calls: dict[str, list[Call]] = field(default_factory=dict)  # by the module that calls

    def input(self, module: str) -> Tensor:
        return self.inputs[module][0][0]

    def output(self, module: str) -> Tensor:
        return self.outputs[module][0]

    @property
    def ratio(self) -> int:
        """Tokens for each compressed entry, index key and state."""
        if "linear_attn" in self.modules:
            return _STATE_TOKENS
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
    [rope] = record.calls["self_attn"]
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


def _gated(record: LayerRecord) -> Stages:
    by_head = record.output("self_attn.q_proj").unflatten(1, (record.config.num_attention_heads, 2, -1))
    return {**_grouped_query(record), "gate": by_head[:, :, 1]}


def _states(rule: Call, tokens: int) -> Tensor:
    """[groups, Hv, Dk * Dv]. The layer keeps no state, so its rule runs once more, group by group."""
    inputs = [*rule.inputs, rule.keywords["g"], rule.keywords["beta"]]
    states, state = [], None
    for end in range(_STATE_TOKENS, tokens + 1, _STATE_TOKENS):
        *qkv, g, beta = (x[:, end - _STATE_TOKENS : end] for x in inputs)
        own = {"g": g, "beta": beta, "initial_state": state, "output_final_state": True}
        _, state = rule.function(*qkv, **rule.keywords | own)
        states.append(state[0].flatten(1))
    return torch.stack(states) if states else torch.empty(0)


def _delta_net(record: LayerRecord) -> Stages:
    convolution, rule = record.calls["linear_attn"]
    read, _ = rule.output
    _, gate = record.inputs["linear_attn.norm"]
    return {
        **_common(
            record, output_projection="linear_attn.out_proj", after_attention="post_attention_layernorm"
        ),
        "conv_in": convolution.inputs[1][0].T,
        "conv_out": convolution.output[0].T,
        "beta": rule.keywords["beta"][0],
        "log_decay": rule.keywords["g"][0],
        "state": _states(rule, record.tokens),
        "delta_out": read[0],
        "gate": gate.reshape(read[0].shape),
    }


def _hybrid(record: LayerRecord) -> Stages:
    return _delta_net(record) if "linear_attn" in record.modules else _gated(record)


def _latent(record: LayerRecord) -> Stages:
    [rope] = record.calls["self_attn"]
    q_rope, k_rope = map(_by_token, rope.output)
    if rope.name == _DEINTERLEAVING_ROPE:  # it returns the even channels, then the odd ones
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
    [rope] = record.calls[indexer]
    q_rope, k_rope = rope.output  # [1, T, heads, rope_width]
    q = record.output(f"{indexer}.wq_b").unflatten(1, (record.config.index_n_heads, -1))
    return {
        **_latent(record),
        "index_q": torch.cat([q_rope[0], q[..., rope_width:]], -1),
        "index_k": torch.cat([k_rope[0, :, 0], record.output(f"{indexer}.k_norm")[:, rope_width:]], -1),
        "topk": _chosen_keys(record, indexer),
    }


def _compressed(record: LayerRecord) -> Stages:
    q, entry, _ = record.calls["self_attn"]  # the last turns the output back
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
    "qwen3_5_text": _hybrid,
    "qwen3_5_moe_text": _hybrid,
    "qwen3_next": _hybrid,
    "deepseek_v3": _latent,
    "deepseek_v32": _sparse_latent,
    "deepseek_v4": _compressed,
}
