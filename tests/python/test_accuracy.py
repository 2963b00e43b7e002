"""The tuned path is far closer to float32 than bfloat16 is, with outlier channels too."""

import math

import pytest
import torch
from checkpoints import random_checkpoint, random_tokens
from safetensors.torch import load_file

from bench import accuracy

# llama.cpp's divergence with Q8_0 weights and cache on the same model and text, from the `accuracy` suite.
Q8_0 = 3.98e-3


def assert_far_closer_than_bfloat16(kl):
    assert 0 < kl["tuned"] <= kl["bfloat16"] / 50, kl
    assert 0 < kl["planted"] <= kl["bfloat16"] / 20, kl


def test_real_weights_on_real_text(real_model):
    ids = accuracy.first_tokens(real_model, accuracy.default_text(), 2048)
    is_measured = "SmolLM2-135M-Instruct" in str(real_model)
    kl = accuracy.divergences(real_model, ids, with_int8=is_measured)
    assert_far_closer_than_bfloat16(kl)
    if is_measured:
        assert max(kl["int8"], kl["int8, planted"]) <= Q8_0, kl


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen2"])
def test_outliers_from_key_norms_and_biases(family, tmp_path):
    folder = random_checkpoint(family, tmp_path, dtype="bfloat16", hidden_size=256, head_dim=128)
    assert_far_closer_than_bfloat16(accuracy.divergences(folder, random_tokens(512)))


def test_outliers_do_not_hurt_the_fp8_cache(tmp_path):
    folder = random_checkpoint("qwen3", tmp_path, dtype="bfloat16", hidden_size=256, head_dim=128)
    kl = accuracy.divergences(folder, random_tokens(256), with_fp8=True)
    assert kl["tuned"] < kl["fp8, planted"] < 1.2 * kl["fp8"], kl


@pytest.mark.parametrize(("family", "keys"), [("qwen3_moe", "k_norm.weight"), ("qwen2", "k_proj.bias")])
def test_planting_changes_the_weights_but_not_what_floats_compute(family, keys, tmp_path):
    plain = random_checkpoint(family, tmp_path / "plain", dtype="bfloat16", tie_word_embeddings=True)
    planted = accuracy.plant_outliers(plain, tmp_path / "planted")
    before, after = (load_file(folder / "model.safetensors") for folder in (plain, planted))
    for name in (f"self_attn.{keys}", "input_layernorm.weight", "post_attention_layernorm.weight"):
        growth = after[f"model.layers.1.{name}"] / before[f"model.layers.1.{name}"]
        assert growth.unique().tolist() == [1, 64]
    ids = random_tokens(32)
    for dtype in ("float32", "bfloat16"):
        assert accuracy.oracle_logits(plain, ids, dtype).equal(accuracy.oracle_logits(planted, ids, dtype))


def test_divergence_is_the_mean_in_nats_from_the_reference():
    reference = torch.tensor([[1.0, 1.0], [1.0, 3.0]]).log()
    logits = torch.tensor([[1.0, 3.0], [2.0, 6.0]]).log()
    assert accuracy.mean_divergence(reference, logits) == pytest.approx(math.log(4 / 3) / 4)
