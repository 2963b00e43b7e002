"""Rewrites a checkpoint that transformers saved as its authors would publish it: their names and formats."""

import re
import shutil

import torch
from checkpoints import CSA, HCA, REAL_RATES, WINDOW, edit_json, edit_tensors, random_checkpoint

E8M0 = "float8_e8m0fnu"
TILE = 128
FP4_GROUP = 32
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
FP8_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [TILE, TILE],
}
_KEPT_IN_FLOATS = re.compile(r"embed|head|hc_|compressor|weights_proj|\.gate\.")


def use_published_config(folder):
    """V4's. The rates must be the real ones."""
    with edit_json(folder / "config.json") as config:
        assert config.pop("compress_rates") == {CSA: 4, HCA: 128}
        ratios = [{WINDOW: 0, CSA: 4, HCA: 128}[kind] for kind in config.pop("layer_types")]
        config["compress_ratios"] = [*ratios, 0]  # the last is for multi-token prediction
        config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")
        del config["partial_rotary_factor"]
        rope = config.pop("rope_parameters")["compress"]
        if rope["rope_type"] == "yarn":
            kept = ("factor", "original_max_position_embeddings")
            config["rope_scaling"] = {"type": "yarn", **{key: rope[key] for key in kept}}


def use_published_names(folder):
    """V4's, which transformers saves with a prefix and a few changes."""
    changes = {"embed_tokens": "embed", "hc_head.hc_": "hc_head_", "attn.norm.": "attn.kv_norm."}
    with edit_tensors(folder) as tensors:
        for saved in list(tensors):
            name = saved.removeprefix("model.")
            for old, new in changes.items():
                name = name.replace(old, new)
            tensors[name] = tensors.pop(saved)


def power_of_two_above(values):
    mantissa, exponent = values.frexp()
    return torch.where(mantissa == 0.5, values, torch.exp2(exponent.float()))


def nearest_fp4(values):
    """Codes of four bits. A tie goes to the even code."""
    middles = (FP4_VALUES[1:] + FP4_VALUES[:-1]) / 2
    size = values.abs().contiguous()
    below, above = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return torch.where(below % 2 == 0, below, above) + 8 * (values < 0)


def fp4_values(codes):
    return torch.cat([FP4_VALUES, -FP4_VALUES])[codes]


def _by_value(by_tile, tile, shape):
    return by_tile.repeat_interleave(tile[0], 0).repeat_interleave(tile[1], 1)[: shape[0], : shape[1]]


def _vary_and_find_peaks(weight, tile, generator):
    """Tiles are given unlike sizes, or a neighbour's scale would do as well as their own."""
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], tile, ceil_mode=True)[0]
    factors = torch.exp2(torch.empty(peaks.shape).uniform_(-2, 0.5, generator=generator))
    return weight * _by_value(factors, tile, weight.shape), peaks * factors


def as_fp8(weight, scale_dtype, generator):
    weight, peaks = _vary_and_find_peaks(weight, (TILE, TILE), generator)
    scales = power_of_two_above(peaks / 448) if scale_dtype == torch.float8_e8m0fnu else peaks / 448
    scales = scales.to(scale_dtype)
    by_value = _by_value(scales.float(), (TILE, TILE), weight.shape)
    codes = (weight / by_value).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * by_value


def _as_fp4(weight, generator):
    weight, peaks = _vary_and_find_peaks(weight, (1, FP4_GROUP), generator)
    scales = power_of_two_above(peaks / 6)
    by_value = _by_value(scales, (1, FP4_GROUP), weight.shape)
    codes = nearest_fp4(weight / by_value)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).view(torch.int8)
    return pairs, scales.to(torch.float8_e8m0fnu), fp4_values(codes) * by_value


def quantise(folder, destination, *, scales="float32", experts="fp8"):
    """Writes a quantised copy and returns its folder. The original becomes its twin in float32."""
    shutil.copytree(folder, destination)
    with edit_json(destination / "config.json") as config:
        config["quantization_config"] = FP8_CONFIG
        is_v4 = config["model_type"] == "deepseek_v4"
        if is_v4:
            config["expert_dtype"] = experts
    if is_v4:
        use_published_names(folder)
        use_published_names(destination)

    generator = torch.Generator().manual_seed(0)
    with edit_tensors(folder) as twin, edit_tensors(destination) as tensors:
        for name, weight in twin.items():
            if weight.ndim != 2 or _KEPT_IN_FLOATS.search(name):
                continue
            scales_name = name.replace(".weight", ".scale" if is_v4 else ".weight_scale_inv")
            tensors[name], tensors[scales_name], twin[name] = (
                _as_fp4(weight.float(), generator)
                if experts == "fp4" and ".experts." in name
                else as_fp8(weight.float(), getattr(torch, scales), generator)
            )
    return destination


# Matrices of several tiles, the last ones partial. Heads and groups begin within tiles.
_WIDE = {"hidden_size": 288, "moe_intermediate_size": 160}
_LATENT = {**_WIDE, "intermediate_size": 200, "q_lora_rank": 136, "kv_lora_rank": 144, "qk_nope_head_dim": 56}
SHAPES = {
    "qwen3": {"hidden_size": 301, "intermediate_size": 259, "head_dim": 80},
    "qwen3_moe": {**_WIDE, "head_dim": 80},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": {**_WIDE, **REAL_RATES, "head_dim": 80, "q_lora_rank": 136, "o_lora_rank": 80},
}


def twins(family, folder, formats, **config):
    """The folders of one random model in bfloat16 and quantised to `formats`."""
    floats = random_checkpoint(family, folder / "floats", dtype="bfloat16", **SHAPES[family], **config)
    if family == "deepseek_v4":
        use_published_config(floats)
    return floats, quantise(floats, folder / "quantised", **formats)
