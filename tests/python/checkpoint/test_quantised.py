"""A checkpoint with FP8 or FP4 weights, laid out as published, gives the logits of its twin in floats."""

import shutil

import numpy as np
import pytest
import torch
from checkpoints import (
    CSA,
    edit_json,
    edit_tensors,
    logits_of,
    random_checkpoint,
    random_tokens,
    relative_errors,
)
from published import E8M0, FP8_CONFIG, quantise, twins

from bench.accuracy import oracle_logits
from farspan import LLM

IDS = random_tokens(150)
QWEN = [
    ("qwen3", {}),
    ("qwen3", {"scales": "bfloat16"}),
    ("qwen3_moe", {}),
    ("qwen3_moe", {"scales": E8M0, "experts": "fp4"}),
]
DEEPSEEK = [
    ("deepseek_v3", {}),
    ("deepseek_v32", {}),
    ("deepseek_v32", {"scales": E8M0}),
    ("deepseek_v4", {}),
    ("deepseek_v4", {"scales": E8M0, "experts": "fp4"}),
]


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return twins("deepseek_v4", tmp_path_factory.mktemp("v4"), {"scales": E8M0, "experts": "fp4"})[1]


@pytest.fixture
def v4_copy(v4, tmp_path):
    return shutil.copytree(v4, tmp_path / "copy")


@pytest.mark.slow
@pytest.mark.parametrize(("family", "formats"), QWEN + DEEPSEEK, ids=str)
def test_float32_gives_what_transformers_makes_of_the_twin(family, formats, tmp_path):
    floats, quantised = twins(family, tmp_path, formats)
    expected = oracle_logits(floats, IDS).numpy()
    assert np.abs(logits_of(quantised, IDS, dtype="float32") - expected).max() < 5e-4


@pytest.mark.parametrize(("family", "formats"), QWEN, ids=str)
def test_the_tuned_path_is_close_to_the_twin(family, formats, tmp_path):
    uncut = {"num_experts_per_tok": 4} if family == "qwen3_moe" else {}
    floats, quantised = twins(family, tmp_path, formats, **uncut)
    assert relative_errors(logits_of(quantised, IDS), oracle_logits(floats, IDS).numpy()).max() < 2e-3


@pytest.mark.parametrize(("family", "formats"), DEEPSEEK, ids=str)
def test_the_tuned_path_adds_little_to_the_rounding_of_deepseeks_cache(family, formats, tmp_path):
    """The cache is in FP8, where the least change may round a value the other way."""
    layer = {"first_k_dense_replace": 0}
    if family == "deepseek_v4":
        layer = {"layer_types": [CSA], "mlp_layer_types": ["moe"]}
    floats, quantised = twins(family, tmp_path, formats, num_hidden_layers=1, **layer)
    rounded = logits_of(floats, IDS, dtype="float32", kv_cache_dtype="fp8")
    of_the_cache = np.median(relative_errors(rounded, logits_of(floats, IDS, dtype="float32")))
    tuned = logits_of(quantised, IDS, kv_cache_dtype="fp8")
    assert np.median(relative_errors(tuned, rounded)) < of_the_cache / 4


def test_chunks_change_no_bit(v4):
    whole = logits_of(v4, IDS)
    for chunk in (1, 7):
        assert np.array_equal(logits_of(v4, IDS, max_num_batched_tokens=chunk), whole)


@pytest.mark.parametrize("announced", [None, "fp8"])
def test_the_tensors_say_what_format_they_have(v4, v4_copy, announced):
    with edit_json(v4_copy / "config.json") as config:
        config["expert_dtype"] = announced
    assert np.array_equal(logits_of(v4_copy, IDS), logits_of(v4, IDS))


def test_scales_of_one_byte_are_powers_of_two(tmp_path):
    _, folder = twins("qwen3", tmp_path, {})
    name = "model.layers.1.mlp.down_proj.weight_scale_inv"
    byte = torch.full((3, 3), 120, dtype=torch.uint8)
    results = []
    for scales in (torch.full((3, 3), 2.0**-7), byte.view(torch.float8_e8m0fnu), byte):
        with edit_tensors(folder) as tensors:
            tensors[name] = scales
        results.append(logits_of(folder, IDS[:9], dtype="float32"))
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])


def test_stacked_fp8_experts_equal_single_ones(tmp_path):
    floats = random_checkpoint("qwen3_moe", tmp_path / "floats", hidden_size=160, moe_intermediate_size=128)
    folder = quantise(floats, tmp_path / "quantised")
    single = logits_of(folder, IDS)
    with edit_tensors(folder) as tensors:
        for experts in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
            for suffix in ("", "_scale_inv"):
                gate, up, down = (
                    torch.stack([tensors.pop(f"{experts}.{i}.{part}_proj.weight{suffix}") for i in range(4)])
                    for part in ("gate", "up", "down")
                )
                tensors[f"{experts}.gate_up_proj{suffix}"] = torch.cat([gate, up], dim=1)
                tensors[f"{experts}.down_proj{suffix}"] = down
    assert np.array_equal(logits_of(folder, IDS), single)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("attn.wq_b.scale", None, "is missing"),
        ("ffn.experts.3.w2.scale", None, "is missing"),
        ("attn.wq_b.scale", lambda scales: scales.T, r"has shape \[2, 3\], but the config implies \[3, 2\]"),
        ("attn.wq_b.scale", lambda scales: scales.float().int(), "has dtype int32"),
        ("ffn.experts.3.w2.scale", lambda scales: scales.float(), "has dtype float32"),
        ("ffn.experts.3.w2.scale", lambda scales: scales.repeat(1, 2), r"has shape \[288, 10\]"),
        ("ffn.experts.3.w2.weight", lambda codes: codes.repeat(1, 2), "has shape .* pairs of FP4"),
        ("ffn.experts.3.w2.weight", lambda codes: codes.view(torch.uint8), "has dtype uint8"),
        ("attn.wq_b.weight", lambda codes: codes.bfloat16(), "has dtype bfloat16, but there are scales"),
        ("attn_norm.weight", lambda weight: weight.to(torch.float8_e4m3fn), "has dtype .*e4m3"),
    ],
)
def test_a_faulty_tensor_is_named(v4_copy, name, change, cause):
    name = f"layers.1.{name}"
    with edit_tensors(v4_copy) as tensors:
        tensor = tensors.pop(name)
        if change:
            tensors[name] = change(tensor)
    with pytest.raises(ValueError, match=f"tensor {name} {cause}"):
        LLM(v4_copy)


def test_other_tiles_are_refused(v4):
    with pytest.raises(ValueError, match="weight_block_size"):
        LLM(v4, hf_overrides={"quantization_config": {**FP8_CONFIG, "weight_block_size": [64, 64]}})
