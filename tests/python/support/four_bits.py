"""Rounds a checkpoint's matrices to four bits, in the layouts of AWQ, GPTQ, compressed-tensors or ModelOpt.

A packer takes a matrix and a generator. It returns the tensors that replace the matrix, and their values.
"""

import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import torch
from checkpoints import edit_json, edit_tensors
from published import fp4_values, nearest_fp4, power_of_two_above

LAYERS = r"(proj(_with_mqa)?|\.w[123k]|\.wq_[ab]|\.wo_[ab]|\.wkv)\.weight"
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


class Format(NamedTuple):
    config: dict
    pack: Callable
    multiple: int = 1  # a matrix whose inputs are no multiple of this stays in floats


def words(codes, order=range(8)):
    """Packs each eight along the last axis, the first of `order` lowest."""
    eights = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (eights[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def round_to_integers(weight, generator, group, symmetric, reordered=False, dtype=torch.float16):
    """Returns codes, scales and zeros [out, groups], each input's group, and the values."""
    inputs = weight.shape[1]
    groups = torch.arange(inputs) // (group if group > 0 else inputs)
    if reordered:
        groups = groups[torch.randperm(inputs, generator=generator)]
    empty, index = torch.zeros(len(weight), int(groups.max()) + 1), groups.expand_as(weight)
    low, high = (empty.scatter_reduce(1, index, weight, end) for end in ("amin", "amax"))
    scales = ((2 * torch.maximum(high, -low) if symmetric else high - low) / 15).to(dtype)
    zeros = torch.full_like(empty, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, groups.int(), (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(group):
    def pack(weight, generator):
        codes, scales, zeros, _, values = round_to_integers(weight, generator, group, symmetric=False)
        packed = {"qweight": words(codes.T, AWQ_ORDER), "qzeros": words(zeros.T, AWQ_ORDER)}
        return packed | {"scales": scales.T}, values

    config = {"bits": 4, "group_size": group, "version": "gemm", "zero_point": True}
    return Format({"quant_method": "awq", **config, "modules_to_not_convert": None}, pack)


def gptq(group, *, sym=True, desc_act=False, layout="gptq"):
    def pack(weight, generator):
        codes, scales, zeros, groups, values = round_to_integers(weight, generator, group, sym, desc_act)
        stored = (zeros - 1) % 16 if layout == "gptq" else zeros
        packed = {"qweight": words(codes).T, "qzeros": words(stored.T)}
        return packed | {"scales": scales.T, "g_idx": groups}, values

    config = {"bits": 4, "group_size": group, "sym": sym, "desc_act": desc_act, "checkpoint_format": layout}
    return Format({"quant_method": "gptq", **config, "damp_percent": 0.01, "true_sequential": True}, pack)


def compressed_config(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "dynamic": False, **weights}}
    config = {"format": layout, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", "quantization_status": "compressed", **config}


def compressed(group, *, symmetric=True, actorder=None, dtype=torch.bfloat16):
    def pack(weight, generator):
        rounded = round_to_integers(weight, generator, group, symmetric, actorder == "group", dtype)
        codes, scales, zeros, groups, values = rounded
        packed = {"weight_packed": words(codes), "weight_scale": scales}
        if not symmetric:
            packed["weight_zero_point"] = words(zeros.T).T
        if actorder == "group":
            packed["weight_g_idx"] = groups
        return packed | {"weight_shape": torch.tensor(weight.shape)}, values

    by = {"strategy": "group", "group_size": group} if group > 0 else {"strategy": "channel"}
    config = compressed_config("pack-quantized", type="int", symmetric=symmetric, actorder=actorder, **by)
    return Format(config, pack)


def _peaks(weight, group):
    return weight.unflatten(1, (-1, group)).abs().amax(-1)


def _round_to_fp4(weight, scales):
    by_value = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    codes = nearest_fp4(weight / by_value)
    return (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8), fp4_values(codes) * by_value


def nvfp4(method):
    def pack(weight, _):
        factor = weight.abs().max() / (6 * 448)
        scales = (_peaks(weight, 16) / (6 * factor)).clamp(2**-9, 448).to(torch.float8_e4m3fn)
        pairs, values = _round_to_fp4(weight, scales.float() * factor)
        if method == "modelopt":
            packed = {"weight": pairs, "weight_scale_2": factor, "input_scale": torch.tensor(3.0)}
        else:
            packed = {"weight_packed": pairs, "weight_global_scale": 1 / factor[None]}
            packed["input_global_scale"] = torch.tensor([3.0])
        return packed | {"weight_scale": scales}, values

    config = compressed_config("nvfp4-pack-quantized", type="float", strategy="tensor_group", group_size=16)
    if method == "modelopt":
        config = {"quant_method": method, "quant_algo": "NVFP4", "group_size": 16, "ignore": ["lm_head"]}
    return Format(config, pack, 16)


def mxfp4():
    def pack(weight, _):
        scales = power_of_two_above(_peaks(weight, 32) / 6)
        pairs, values = _round_to_fp4(weight, scales)
        return {"weight_packed": pairs, "weight_scale": (scales.log2() + 127).to(torch.uint8)}, values

    config = compressed_config("mxfp4-pack-quantized", type="float", strategy="group", group_size=32)
    return Format(config, pack, 32)


def pack_in_place(twin_folder, folder, packing, modules=LAYERS):
    """Packs the matrices whose names match in `folder`, and gives the twin their values."""
    generator = torch.Generator().manual_seed(0)
    with edit_tensors(twin_folder) as twin, edit_tensors(folder) as tensors:
        for name, weight in sorted(twin.items()):
            if weight.ndim != 2 or not re.search(modules, name) or weight.shape[1] % packing.multiple:
                continue
            stem = name.removesuffix("weight")
            for part in ("weight", "scale", "weight_scale_inv"):
                tensors.pop(stem + part, None)
            packed, twin[name] = packing.pack(weight.float(), generator)
            tensors.update({stem + part: tensor for part, tensor in packed.items()})


def pack(floats, destination, packing, modules=LAYERS):
    """Writes a packed copy and returns its folder. The original becomes its twin in float32."""
    shutil.copytree(floats, destination)
    with edit_json(destination / "config.json") as config:
        config["quantization_config"] = packing.config
    pack_in_place(floats, destination, packing, modules)
    return destination
