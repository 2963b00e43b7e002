"""Small random models as GGUF files, laid out as llama.cpp's converter does it, with their float32 twins."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from checkpoints import CSA, HCA, HYBRID, LINEAR, REAL_RATES, WINDOW, random_model

Type = gguf.GGMLQuantizationType

ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "deepseek_v3": "deepseek2",
    "deepseek_v32": "deepseek32",
    "deepseek_v4": "deepseek4",
}
HYBRID_ARCHITECTURES = {"qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "qwen3_next": "qwen3next"}
# The gguf package rounds to these. Tensors of the other types are made of random blocks.
ROUNDED_TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4"]
RANDOM_TYPES = [
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "NVFP4", "TQ1_0", "TQ2_0"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"),
]

# With these sizes the rows of most matrices are whole blocks of every type.
_WIDE = {"hidden_size": 256, "intermediate_size": 256}
_WIDE_EXPERTS = {"hidden_size": 256, "moe_intermediate_size": 64, "q_lora_rank": 64}
_WIDE_LATENT = {**_WIDE, **_WIDE_EXPERTS, "kv_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 24}
_WIDE_HYBRID = {**_WIDE, "linear_key_head_dim": 32, "linear_value_head_dim": 128}
WIDE = {
    **dict.fromkeys(HYBRID, _WIDE_HYBRID),
    "llama": _WIDE,
    "qwen2": _WIDE,
    "qwen3": {**_WIDE, "head_dim": 128},
    "qwen3_moe": {**_WIDE, "moe_intermediate_size": 256},
    "deepseek_v3": _WIDE_LATENT,
    "deepseek_v32": _WIDE_LATENT,
    "deepseek_v4": {**_WIDE_EXPERTS, "head_dim": 80, "o_lora_rank": 32},
}

# A setting of transformers' config, and its key after the architecture's name.
_KEYS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_DEEPSEEK_KEYS = {
    "n_routed_experts": "expert_count",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}
_V4_KEYS = {
    "sliding_window": "attention.sliding_window",
    "o_groups": "attention.output_group_count",
    "o_lora_rank": "attention.output_lora_rank",
    "compress_rope_theta": "attention.compress_rope_freq_base",
    "rope_theta": "rope.freq_base",
    "hc_mult": "hyper_connection.count",
    "hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations",
    "hc_eps": "hyper_connection.epsilon",
}
_HYBRID_KEYS = {
    "num_experts": "expert_count",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}

# The gguf package knows transformers' names for the other families.
_V4_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.sinks": "attn_sinks",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_norm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_proj": "attn_kv",
    "self_attn.kv_norm": "attn_kv_a_norm",
    "self_attn.o_a_proj": "attn_output_a",
    "self_attn.o_b_proj": "attn_output_b",
    "self_attn.compressor.indexer.q_b_proj": "indexer.attn_q_b",
    "self_attn.compressor.indexer.scorer.weights_proj": "indexer.proj",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.tid2eid": "ffn_gate_tid2eid",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    **{
        f"{module}{part}": f"{stored}_{part}"
        for module, stored in [
            ("model.hc_head.hc_", "output_hc"),
            ("attn_hc.", "hc_attn"),
            ("ffn_hc.", "hc_ffn"),
        ]
        for part in ("fn", "base", "scale")
    },
    **{
        f"self_attn.compressor.{owner}{module}": f"{prefix}_compressor_{stored}"
        for owner, prefix in [("", "attn"), ("indexer.", "indexer")]
        for module, stored in [
            ("kv_proj", "kv"),
            ("gate_proj", "gate"),
            ("position_bias", "ape"),
            ("kv_norm", "norm"),
        ]
    },
}
_INDEXER_NAMES = {"wq_b": "attn_q_b", "wk": "attn_k", "k_norm": "k_norm", "weights_proj": "proj"}


@dataclass
class Contents:
    """What a file will hold. A test may edit it before it is written."""

    architecture: str
    keys: dict[str, Any]  # by their whole names
    tensors: dict[str, Any]  # an array, or the bytes of its rows and their type
    twin: Any = None  # the transformers model that has the file's values

    def write(self, path, **options):
        """Returns the path of the first part. `options` are GGUFWriter's, such as `split_max_tensors`."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.keys.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        writer.data_alignment = self.keys.get("general.alignment", writer.data_alignment)
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(Path(path))[0]

    def logits(self, ids):
        """Those of the twin."""
        with torch.inference_mode():
            return self.twin(torch.tensor([ids]), use_cache=False).logits[0].numpy()


def random_gguf(family, path, types="F32", *, keys=None, **options):
    """Writes `random_contents`, with `keys` laid over its own, and returns the path."""
    contents = random_contents(family, types, **options)
    contents.keys |= keys or {}
    return contents.write(path)


def random_contents(family, types="F32", *, fused=False, whole_kv_b=False, seed=0, **config):
    """A model of `random_model` that has no vocabulary, and works on token ids.

    `types` names the type of the matrices. It may instead be a function from the name and shape of any tensor
    to its type. A tensor whose rows are not whole blocks is F32; see WIDE. `fused` joins Q, K and V, and the
    experts' gate and up projections. `whole_kv_b` gives the older layout of latent attention.
    `fused` also stacks the inputs of linear attention, or leaves Qwen3-Next's grouped, as older files do.
    """
    if family == "deepseek_v4":
        config = {"compress_rates": REAL_RATES["compress_rates"], **config}  # a file can state no others
    model = random_model(family, seed, **config)
    return contents_of(model, types, fused=fused, whole_kv_b=whole_kv_b, seed=seed)


def contents_of(model, types, *, fused=False, whole_kv_b=False, seed=0):
    """As `random_contents`, for any model in float32. It takes the file's values, and so becomes the twin."""
    model.eval()
    architecture = (ARCHITECTURES | HYBRID_ARCHITECTURES)[model.config.model_type]
    keys = {f"{architecture}.{key}": value for key, value in _keys(model.config, whole_kv_b).items()}
    contents = Contents(architecture, keys | {"tokenizer.ggml.model": "none"}, {}, model)
    generator = np.random.default_rng(seed)
    for name, (views, shape) in _layout(model, architecture, fused, whole_kv_b).items():
        if not views[0].is_floating_point():
            contents.tensors[name] = views[0].numpy().astype(np.int32)
            continue
        is_matrix = len(shape) > 1 and "ffn_gate_inp" not in name and "conv1d" not in name
        kind = Type[types(name, shape) if callable(types) else types if is_matrix else "F32"]
        kind = Type.F32 if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] else kind
        values = np.concatenate([view.numpy().ravel() for view in views]).reshape(shape)
        if name.endswith("ssm_a"):
            values = np.log(-_store(contents.tensors, name, -np.exp(values), kind, generator))
        elif model.config.model_type in HYBRID and name.endswith("norm.weight") and "ssm_" not in name:
            values = _store(contents.tensors, name, values + 1, kind, generator) - 1
        else:
            values = _store(contents.tensors, name, values, kind, generator)
        for view, part in zip(
            views, torch.tensor(values).ravel().split([v.numel() for v in views]), strict=True
        ):
            view.copy_(part.view(view.shape))
    if (rope := model.config.rope_parameters).get("rope_type") == "llama3":
        frequencies = model.model.rotary_emb.inv_freq.numpy()
        plain = rope["rope_theta"] ** -(np.arange(len(frequencies)) / len(frequencies))
        contents.tensors["rope_freqs.weight"] = (plain / frequencies).astype(np.float32)
    return contents


def _store(tensors, name, values, kind, generator):
    """Adds a tensor, and returns the values that it then has."""
    if kind.name in ROUNDED_TYPES:
        data = gguf.quantize(values, kind)
        tensors[name] = data, kind
        return gguf.dequantize(data, kind)
    # NVFP4's own scales cannot be small enough, so it has a second one for each matrix.
    excess = 64 if kind == Type.NVFP4 else 1
    blocks = _blocks_of_size(kind, excess * values.shape[-1] ** -0.5)
    count = values.size // gguf.GGML_QUANT_SIZES[kind][0]
    data = generator.choice(blocks, count).reshape(*values.shape[:-1], -1)
    tensors[name] = data, kind
    if kind != Type.NVFP4:
        return gguf.dequantize(data, kind)
    scales = (generator.uniform(0.5, 1.5, len(values) if "_exps" in name else 1) / excess).astype(np.float32)
    tensors[name.removesuffix("weight") + "scale"] = scales
    return gguf.dequantize(data, kind) * scales.reshape(-1, *[1] * (values.ndim - 1))


@functools.cache
def _blocks_of_size(kind, size):
    """Blocks of random bytes, those whose values are about so large and not mostly of one sign."""
    width, length = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 256, (2**20 // width, length), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, kind).astype(np.float64) / size
        return blocks[(abs(np.log2(values.std(axis=1))) < 0.7) & (abs(values.mean(axis=1)) < 0.5)]


def _keys(config, whole_kv_b):
    def read(table, get=lambda name: getattr(config, name, None)):
        return {key: get(name) for name, key in table.items() if get(name) is not None}

    family = config.model_type
    keys = read(_KEYS | (_DEEPSEEK_KEYS if family.startswith("deepseek") else {}))
    width = getattr(config, "head_dim", None)
    if width:
        keys |= {"attention.key_length": width, "attention.value_length": width}
    rope = config.rope_parameters.get("compress", config.rope_parameters)
    keys["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= read(_SCALING_KEYS, rope.get)
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]

    if family == "qwen3_moe":
        keys["expert_count"] = config.num_experts
    elif family in HYBRID:
        keys |= read(_HYBRID_KEYS) | {
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "attention.recurrent_layers": [kind == LINEAR for kind in config.layer_types],
            "rope.dimension_count": int(width * rope["partial_rotary_factor"]),
        }
        if "mrope_section" in rope:
            keys["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    elif family == "deepseek_v4":
        keys.pop("rope.scaling.yarn_attn_factor", None)  # transformers' own addition
        keys |= read(_V4_KEYS) | {
            "rope.dimension_count": int(width * config.partial_rotary_factor),
            "attention.compress_ratios": [{WINDOW: 0, CSA: 4, HCA: 128}[kind] for kind in config.layer_types],
            "hash_layer_count": config.mlp_layer_types.count("hash_moe"),
            "swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
            "swiglu_clamp_shexp": [config.swiglu_limit] * config.num_hidden_layers,
            "expert_gating_func": 4,
        }
    elif family.startswith("deepseek"):
        suffix = "" if whole_kv_b else "_mla"
        keys |= {
            "expert_gating_func": 2,
            "attention.head_count_kv": config.num_attention_heads if whole_kv_b else 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
        }
        keys[f"attention.key_length{suffix}"] = config.qk_nope_head_dim + config.qk_rope_head_dim
        keys[f"attention.value_length{suffix}"] = config.v_head_dim
    return keys


def _layout(model, architecture, fused, whole_kv_b):
    """For each tensor of the file: the views of the model's tensors that fill it in turn, and its shape."""
    config = model.config
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.DEEPSEEK2, 1).mapping
    known |= gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1).mapping
    known |= gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2MOE, 1).mapping
    layout = {}
    for name, tensor in model.state_dict().items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        layer, module, suffix = re.fullmatch(
            r"(?:model\.layers\.(\d+)\.)?(.*?)(\.weight|\.bias|)", name
        ).groups()
        prefix = f"blk.{layer}." if layer else ""

        def add(stored, view, shape=None, prefix=prefix, suffix=suffix or ".weight"):
            views, before = layout.get(prefix + stored + suffix, ([], (0,)))
            first, *rest = shape or view.shape
            layout[prefix + stored + suffix] = [*views, view], (before[0] + first, *rest)

        if module.startswith("linear_attn."):
            for stored, view in _linear_attention(config, module.removeprefix("linear_attn."), tensor, fused):
                # A view of some heads has their rows along several axes.
                shape = tensor.shape if module.endswith("out_proj") or tensor.ndim == 1 else None
                add(stored, view, shape or (view.numel() // view.shape[-1], view.shape[-1]), suffix=suffix)
        elif module == "post_attention_layernorm" and config.model_type in HYBRID:
            add("post_attention_norm", tensor)
        elif module == "mlp.shared_expert_gate":
            add("ffn_gate_inp_shexp", tensor[0])
        elif module == "mlp.experts.gate_up_proj" and not fused:
            for part, view in zip(("gate", "up"), tensor.chunk(2, dim=1), strict=True):
                add(f"ffn_{part}_exps", view)
        elif module.startswith("mlp.experts."):
            add(f"ffn_{module.removeprefix('mlp.experts.').removesuffix('_proj')}_exps", tensor)
        elif module.endswith("e_score_correction_bias"):
            add("exp_probs_b", tensor, suffix=".bias")
        elif architecture == "deepseek4":
            add(_V4_NAMES[module], tensor)
        elif module.startswith("self_attn.indexer."):
            add("indexer." + _INDEXER_NAMES[module.rpartition(".")[2]], tensor)
        elif module == "self_attn.kv_b_proj" and not whole_kv_b:
            by_head = tensor.unflatten(0, (config.num_attention_heads, -1))
            add("attn_k_b", by_head[:, : config.qk_nope_head_dim].transpose(1, 2))
            add("attn_v_b", by_head[:, config.qk_nope_head_dim :])
        else:
            stored = known[f"model.layers.0.{module}" if layer else module][1].removeprefix("blk.0.")
            view = tensor
            if architecture == "llama" and stored in ("attn_q", "attn_k"):
                view = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2)
            is_joined = fused and stored in ("attn_q", "attn_k", "attn_v") and "deepseek" not in architecture
            add("attn_qkv" if is_joined else stored, view, tensor.shape)
    return layout


def _linear_attention(config, module, tensor, fused):
    """The names and views that one of its tensors fills."""
    heads = config.linear_num_key_heads
    group = config.linear_num_value_heads // heads
    keys = heads * config.linear_key_head_dim

    def tiled(values, axis=0):
        if config.model_type == "qwen3_next":
            return values
        split = values.unflatten(axis, (heads, group, -1))
        return split.transpose(axis, axis + 1)

    if module == "in_proj_qkvz" and not fused:
        widths = [config.linear_key_head_dim] * 2 + [group * config.linear_value_head_dim] * 2
        parts = tensor.unflatten(0, (heads, -1)).split(widths, dim=1)
        return zip(["attn_qkv"] * 3 + ["attn_gate"], parts, strict=True)
    if module in ("in_proj_qkv", "conv1d"):
        stored = "ssm_conv1d" if module == "conv1d" else "attn_qkv_gate" if fused else "attn_qkv"
        return [(stored, tensor[: 2 * keys]), (stored, tiled(tensor[2 * keys :]))]
    if module == "norm":
        return [("ssm_norm", tensor)]
    stored = {
        "in_proj_z": "attn_qkv_gate" if fused else "attn_gate",
        "in_proj_b": "ssm_beta_alpha" if fused else "ssm_beta",
        "in_proj_a": "ssm_beta_alpha" if fused else "ssm_alpha",
        "in_proj_qkvz": "ssm_in",
        "in_proj_ba": "ssm_ba",
        "A_log": "ssm_a",
        "dt_bias": "ssm_dt.bias",
        "out_proj": "ssm_out",
    }[module]
    return [(stored, tiled(tensor, axis=int(module == "out_proj")))]
