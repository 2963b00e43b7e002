"""A channel that one op scales and the next scales back costs no accuracy, whichever the ops."""

import shutil

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors, logits_of, random_checkpoint, random_tokens

from bench import accuracy

ALL = slice(None)


def rows(index):
    return (index,)


def columns(index):
    return (ALL, index)


def channel_of_each_head(channels, width, heads):
    return [head * width + channel for head in range(heads) for channel in channels]


# Each case is what is scaled, and what undoes that. A name stands for all tensors whose names end so.
NORM = {"input_layernorm.weight": rows(5)}
GQA = {
    "norm": (NORM, {f"{name}_proj.weight": columns(5) for name in "qkv"}),
    "values": (
        {"v_proj.weight": rows(3), "v_proj.bias": rows(3)},
        {"o_proj.weight": columns(channel_of_each_head([3], 64, 2))},
    ),
    "every other value": (
        {"v_proj.weight": rows(slice(0, None, 2)), "v_proj.bias": rows(slice(0, None, 2))},
        {"o_proj.weight": columns(slice(0, None, 2))},
    ),
    "up": ({"up_proj.weight": rows(7)}, {"down_proj.weight": columns(7)}),
    "second norm": (
        {"post_attention_layernorm.weight": rows(9)},
        {name: columns(9) for name in ("gate_proj.weight", "up_proj.weight", "mlp.gate.weight")},
    ),
    "last norm": ({"model.norm.weight": rows(2)}, {"lm_head.weight": columns(2)}),
}
KEY_PAIR, QUERY_PAIRS = rows([1, 33]), rows(channel_of_each_head([1, 33], 64, 2))
# V3's heads have 24 channels without RoPE and 8 with it, and values of 20; its latent has 40.
LATENT = {
    "latent": ({"kv_a_layernorm.weight": rows(6)}, {"kv_b_proj.weight": columns(6)}),
    "whole latent": ({"kv_a_layernorm.weight": rows(ALL)}, {"kv_b_proj.weight": rows(ALL)}),
    "RoPE pair": (
        {"kv_a_proj_with_mqa.weight": rows([42, 43])},
        {"q_b_proj.weight": rows(channel_of_each_head([26, 27], 32, 4))},
    ),
    "key": ({"kv_b_proj.weight": rows(44 + 3)}, {"q_b_proj.weight": rows(32 + 3)}),
    "value": ({"kv_b_proj.weight": rows(24 + 3)}, {"o_proj.weight": columns(3)}),
    "up": GQA["up"],
}
CASES = {
    "qwen2": GQA
    | {
        "keys": (
            {"k_proj.weight": KEY_PAIR, "k_proj.bias": KEY_PAIR},
            {"q_proj.weight": QUERY_PAIRS, "q_proj.bias": QUERY_PAIRS},
        )
    },
    "qwen3_moe": {name: GQA[name] for name in ("values", "up", "second norm")}
    | {"keys": ({"k_norm.weight": KEY_PAIR}, {"q_norm.weight": KEY_PAIR})},
    "deepseek_v3": LATENT,
    "deepseek_v32": {
        "query latent": (
            {"q_a_layernorm.weight": rows(4)},
            {"q_b_proj.weight": columns(4), "wq_b.weight": columns(4)},
        ),
        "index keys": (
            {"indexer.k_norm.weight": rows(20), "indexer.k_norm.bias": rows(20)},
            {"wq_b.weight": rows(channel_of_each_head([20], 32, 24))},
        ),
    },
    "deepseek_v4": {
        "query latent": ({"q_norm.weight": rows(4)}, {"wq_b.weight": columns(4)}),
        "index keys": (
            {"indexer.compressor.norm.weight": rows(2)},
            {"indexer.wq_b.weight": rows(channel_of_each_head([2], 32, 24))},
        ),
        "output": ({"wo_a.weight": rows(5)}, {"wo_b.weight": columns(5)}),
    },
}
SHAPES = {"qwen2": {"hidden_size": 256}, "qwen3_moe": {"hidden_size": 256, "head_dim": 64}}
IDS = random_tokens(96)


@pytest.fixture(scope="module", params=CASES)
def plain(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return request.param, random_checkpoint(
        request.param, folder, dtype="bfloat16", **SHAPES.get(request.param, {})
    )


def scaled_copy(folder, destination, case, factor):
    shutil.copytree(folder, destination)
    with edit_tensors(destination) as tensors:
        for places, own_factor in zip(case, (factor, 1 / factor), strict=True):
            found = [(name, index) for end, index in places.items() for name in tensors if name.endswith(end)]
            assert found, (places, list(tensors))
            for name, index in found:
                tensors[name][index] *= own_factor
    return destination


def divergences(reference, logits):
    log_p, log_q = (torch.as_tensor(x).double().log_softmax(-1) for x in (reference, logits))
    return (log_p.exp() * (log_p - log_q)).sum(-1).numpy()


@pytest.mark.parametrize("factor", [2.0**10, 2.0**-8, 2.0**18, 2.0**-18])
def test_a_scaled_channel_stays_ten_times_closer_than_bfloat16(plain, factor, tmp_path):
    family, folder = plain
    reference = logits_of(folder, IDS, dtype="float32")
    # With experts, a near tie that falls the other way would decide a mean.
    typical = np.mean if family == "qwen2" else np.median
    bfloat16 = typical(divergences(reference, accuracy.oracle_logits(folder, IDS, "bfloat16")))
    unscaled = typical(divergences(reference, logits_of(folder, IDS)))
    for name, case in CASES[family].items():
        scaled = scaled_copy(folder, tmp_path / name, case, factor)
        assert np.array_equal(logits_of(scaled, IDS, dtype="float32"), reference), name
        kl = typical(divergences(reference, logits_of(scaled, IDS)))
        assert kl < min(bfloat16 / 10, 3 * unscaled), (name, kl, unscaled, bfloat16)


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3", "deepseek_v4"])
def test_outliers_that_nothing_undoes(family, tmp_path):
    folder = random_checkpoint(family, tmp_path, dtype="bfloat16", **SHAPES.get(family, {}))
    with edit_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if name.endswith(("v_proj.weight", "up_proj.weight", "kv_a_layernorm.weight", "kv_norm.weight")):
                tensor[3] *= 64
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor[:, 5] *= 64
                tensor[0, 9] *= 256
    reference = logits_of(folder, IDS, dtype="float32")
    bfloat16 = np.median(divergences(reference, accuracy.oracle_logits(folder, IDS, "bfloat16")))
    assert np.median(divergences(reference, logits_of(folder, IDS))) < bfloat16 / 10


@pytest.mark.parametrize("case", ["one reader", "nearly sparse", "sparse and scaled"])
def test_weights_that_a_sample_of_rows_would_misjudge(case, tmp_path):
    folder = random_checkpoint("llama", tmp_path, dtype="bfloat16", hidden_size=256, intermediate_size=256)
    generator = torch.Generator().manual_seed(0)
    with edit_tensors(folder) as tensors:
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
                kept = torch.rand(tensor.shape, generator=generator) < 0.05
                if case == "one reader":
                    tensor[torch.arange(len(tensor)) != 1, 5] *= 1e-5
                else:
                    tensor *= torch.where(kept, 4, 1e-4 if case == "nearly sparse" else 0)
            if case == "sparse and scaled" and name.endswith("up_proj.weight"):
                tensor[::8] *= 1024
            if case == "sparse and scaled" and name.endswith("down_proj.weight"):
                tensor[:, ::8] /= 1024
    reference = logits_of(folder, IDS, dtype="float32")
    bfloat16 = np.mean(divergences(reference, accuracy.oracle_logits(folder, IDS, "bfloat16")))
    assert np.mean(divergences(reference, logits_of(folder, IDS))) < bfloat16 / 10
