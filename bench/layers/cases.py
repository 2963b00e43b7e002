"""The models of the suite, and where they are timed."""

from dataclasses import dataclass
from typing import Any

DEPTHS = {"4K": 4 << 10, "32K": 32 << 10, "128K": 128 << 10, "1M": 1 << 20}
PHASES = {"prefill": 256, "decode": 1}  # tokens in a step
SHALLOW = 128  # a depth at which attention costs next to nothing

# The configs are as published, but for the number of experts and the vocabulary.
_SHARED = {
    "n_routed_experts": 16,
    "vocab_size": 256,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "norm_topk_prob": True,
    "qk_rope_head_dim": 64,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "tie_word_embeddings": False,
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
}
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}


def _v32(layers: int) -> dict[str, Any]:
    scales = {"mscale": 1.0, "mscale_all_dim": 1.0}
    return _SHARED | {
        "model_type": "deepseek_v32",
        "num_hidden_layers": layers,
        "first_k_dense_replace": 0,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "index_topk": 2048,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "max_position_embeddings": 163840,
        "rope_scaling": _YARN | scales | {"factor": 40, "original_max_position_embeddings": 4096},
    }


def _v4_flash(ratios: list[int]) -> dict[str, Any]:
    return _SHARED | {
        "model_type": "deepseek_v4",
        "num_hidden_layers": len(ratios),
        "compress_ratios": ratios,
        "num_hash_layers": 0,
        "hidden_size": 4096,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_sinkhorn_iters": 20,
        "num_experts_per_tok": 6,
        "expert_dtype": "fp4",
        "scoring_func": "sqrtsoftplus",
        "routed_scaling_factor": 1.5,
        "swiglu_limit": 10.0,
        "max_position_embeddings": 1048576,
        "compress_rope_theta": 160000,
        "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
    }


@dataclass(frozen=True)
class Model:
    title: str
    config: dict[str, Any]
    fp4_modules: tuple[str, ...] = ()
    growing_part: str = ""  # the part of a step whose time may grow with depth

    def reaches(self, depth: str) -> bool:
        return bool(DEPTHS[depth] <= self.config["max_position_embeddings"])


LAYERS = {
    "v3.2": Model("V3.2", _v32(1), growing_part="Indexer"),
    "csa": Model("V4-Flash CSA", _v4_flash([4]), ("experts",), growing_part="Indexer"),
    "hca": Model("V4-Flash HCA", _v4_flash([128]), ("experts",), growing_part="Attention"),
}
# Each stack has about 2 GB, so that no CPU cache holds it. The shared expert is published in FP8. Here it
# is in FP4, so that the experts' part of a step reads one format.
STACKS = {
    "fp8": Model("2 layers of V3.2", _v32(2)),
    "fp4": Model("6 layers of V4-Flash", _v4_flash([4, 128] * 3), ("experts", "shared_experts")),
}
MODELS = LAYERS | STACKS
