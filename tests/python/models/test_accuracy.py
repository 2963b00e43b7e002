"""The tuned path is far closer to float32 than bfloat16 is, with outlier channels too."""

import math

import pytest
import torch
from checkpoints import logits_of, random_checkpoint, random_tokens
from oracle_cache import kept
from safetensors.torch import load_file

from bench import accuracy
from farspan import _core

# llama.cpp's divergences with Q8_0 weights and cache, from the `accuracy` suite on SmolLM2-135M-Instruct.
Q8_0 = {"int8": 3.98e-3, "int8, planted": 3.98e-2}


def assert_far_closer_than_bfloat16(kl):
    assert 0 < kl["tuned"] <= kl["bfloat16"] / 50, kl
    assert 0 < kl["planted"] <= kl["bfloat16"] / 20, kl


@pytest.fixture(scope="module")
def real_ids(real_model):
    return accuracy.first_tokens(real_model, accuracy.default_text(), 2048)


@pytest.fixture(scope="module")
def divergence(real_model, real_ids):
    """Gives the divergence of logits from transformers' in float32."""

    def write(path):
        torch.save(accuracy.oracle_logits(real_model, real_ids), path)

    path = kept("logits.pt", write, model=real_model, inputs=real_ids, code=[accuracy.oracle_logits])
    reference = torch.load(path, mmap=True)
    return lambda logits: accuracy.mean_divergence(reference, torch.as_tensor(logits))


@pytest.fixture(scope="module")
def bfloat16_divergence(real_model, real_ids, divergence):
    """Without instructions for bfloat16, transformers takes a minute."""

    def write(path):
        path.write_text(repr(divergence(accuracy.oracle_logits(real_model, real_ids, "bfloat16"))))

    code = [accuracy.oracle_logits, accuracy.mean_divergence]
    return float(kept("divergence", write, model=real_model, inputs=real_ids, code=code).read_text())


@pytest.fixture(scope="module")
def real_planted(real_model, tmp_path_factory):
    return accuracy.plant_outliers(real_model, tmp_path_factory.mktemp("planted"))


@pytest.mark.slow
def test_real_weights_on_real_text(real_model, real_planted, real_ids, divergence, bfloat16_divergence):
    kl = {
        "bfloat16": bfloat16_divergence,
        "tuned": divergence(logits_of(real_model, real_ids)),
        "planted": divergence(logits_of(real_planted, real_ids)),
    }
    assert_far_closer_than_bfloat16(kl)


@pytest.mark.slow
def test_int8_is_as_close_as_q8_0(real_model, real_planted, real_ids, divergence, monkeypatch):
    if "SmolLM2-135M-Instruct" not in str(real_model):
        pytest.skip("llama.cpp's figures are of another model")
    if "avx2" in _core.system_info()["instruction_sets"]:
        monkeypatch.setenv("FARSPAN_ISA", "avx2")  # on which both were measured
    for name, folder in [("int8", real_model), ("int8, planted", real_planted)]:
        logits = logits_of(folder, real_ids, quantization="int8", kv_cache_dtype="int8")
        assert 0 < divergence(logits) <= Q8_0[name], name


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen2"])
def test_outliers_from_key_norms_and_biases(family, tmp_path):
    folder = random_checkpoint(family, tmp_path, dtype="bfloat16", hidden_size=256, head_dim=128)
    assert_far_closer_than_bfloat16(accuracy.divergences(folder, random_tokens(512)))


def test_outliers_do_not_hurt_the_fp8_cache(tmp_path):
    folder = random_checkpoint("qwen3", tmp_path, dtype="bfloat16", hidden_size=256, head_dim=128)
    kl = accuracy.divergences(folder, random_tokens(256), variants=["fp8"])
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
