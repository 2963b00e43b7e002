"""`farspan check` on a GGUF file, against transformers on the dequantised weights."""

import json

import pytest
from gguf_files import WIDE, random_gguf

from farspan._inspect.transformers_trace import dequantised

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
BIASES = {"attention_bias": True, "mlp_bias": True}
SCALED_LLAMA = {"rope_scaling": {"rope_type": "llama3", **LLAMA3}, **BIASES}


def check(cli, path, *flags, status=0):
    return json.loads(cli("check", path, "--no-stdin", "--json", *flags, status=status).out)


@pytest.mark.parametrize(
    ("family", "types", "config"),
    [
        ("llama", "Q4_0", SCALED_LLAMA),
        ("qwen2", "Q8_0", {"rope_scaling": YARN, "tie_word_embeddings": True}),
        ("qwen3", "Q4_K", WIDE["qwen3"]),
        ("qwen3_moe", "NVFP4", WIDE["qwen3_moe"]),
        ("qwen3_5_text", "Q4_K", WIDE["qwen3_5_text"]),
        ("qwen3_5_moe_text", "F16", {}),
        ("qwen3_next", "F16", {}),
    ],
)
def test_every_tap_agrees(cli, tmp_path, family, types, config):
    path = random_gguf(family, tmp_path / "model.gguf", types, **config)
    report = check(cli, path)
    assert {tap["verdict"] for tap in report["taps"]} == {"ok"}
    assert report["taps"][-1]["tap"] == "logits"
    assert check(cli, path.parent, "--layer", 0)["agree"]


def test_a_scaling_that_one_side_loses_is_found(cli, tmp_path, monkeypatch):
    load = dequantised.load_dequantised
    monkeypatch.setattr(
        dequantised, "load_dequantised", lambda path, config, _, **rest: load(path, config, None, **rest)
    )
    report = check(cli, random_gguf("llama", tmp_path / "model.gguf", **SCALED_LLAMA), status=1)
    assert report["first_divergence"]["tap"] in ("layers.0.q_roped", "layers.0.qkv")


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [("deepseek_v3", {}, "deepseek_v3 cannot be compared"), ("qwen3", {"fused": True}, "fused")],
)
def test_what_transformers_cannot_be_given_is_refused(cli, tmp_path, family, options, cause):
    path = random_gguf(family, tmp_path / "model.gguf", **options)
    assert cause in cli("check", path, "--no-stdin", status=2).err
