"""Every family and kind of RoPE gives transformers' logits."""

import numpy as np
import pytest
from checkpoints import FAMILIES, TOLERANCES, edit_json, edit_tensors, random_checkpoint, random_tokens

from bench.accuracy import oracle_logits
from farspan import LLM, SamplingParams

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {**YARN, "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPES = {
    "plain": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "llama3": LLAMA3,
    "yarn": YARN,
}


def assert_agrees(folder, length=160):
    """Relative L2 over all logits; in float32, at each position too."""
    ids = random_tokens(length)
    expected = oracle_logits(folder, ids).numpy()
    for dtype, tolerance in TOLERANCES.items():
        with LLM(folder, dtype=dtype) as llm:
            error = llm.logits(ids) - expected
        axis = 1 if dtype == "float32" else None
        relative = np.linalg.norm(error, axis=axis) / np.linalg.norm(expected, axis=axis)
        assert relative.max() < tolerance, dtype


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_with_each_rope(family, rope, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, rope_parameters={**ROPES[rope], "rope_theta": 5e4}))


@pytest.mark.parametrize("family", ["qwen3", "qwen2", "llama"])
def test_bfloat16_checkpoints_whose_weights_are_kept_in_12_bits(family, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, dtype="bfloat16"))


@pytest.mark.parametrize(
    "options",
    [
        {"beta_fast": 8, "beta_slow": 2},
        {"truncate": False},
        {"attention_factor": 0.8},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0},
        {"factor": None},
    ],
    ids=str,
)
def test_yarn_options(options, tmp_path):
    assert_agrees(
        random_checkpoint("qwen3", tmp_path, rope_parameters={**YARN, "rope_theta": 1e4, **options})
    )


@pytest.mark.parametrize("rope", ["yarn", "llama3"])
def test_the_original_length_at_the_top_level_wins(rope, tmp_path):
    random_checkpoint("llama", tmp_path, rope_parameters={**ROPES[rope], "rope_theta": 1e4})
    with edit_json(tmp_path / "config.json") as config:
        config["original_max_position_embeddings"] = 128
    assert_agrees(tmp_path)


def test_qwen3s_rope_over_several_segments_of_keys(tmp_path):
    rope = {**YARN, "rope_theta": 1e6, "original_max_position_embeddings": 32768}
    shapes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 128}
    random_checkpoint("qwen3", tmp_path, rope_parameters=rope, max_position_embeddings=131072, **shapes)
    assert_agrees(tmp_path, length=6200)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"dtype": "bfloat16", "tie_word_embeddings": True}),
        ("qwen3", {"dtype": "float16", "attention_bias": True, "rms_norm_eps": 0.1}),
        ("qwen3", {"hidden_size": 301, "intermediate_size": 259, "head_dim": 6, "vocab_size": 333}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
        ("llama", {"head_dim": 256, "num_key_value_heads": 1}),
        ("qwen2", {"hidden_size": 560, "num_attention_heads": 7, "num_key_value_heads": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "num_experts_per_tok": 4}),
    ],
    ids=str,
)
def test_options_and_odd_shapes(family, options, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, **options))


def test_a_stored_head_counts_even_if_the_config_calls_it_tied(tmp_path):
    random_checkpoint("qwen3", tmp_path, tie_word_embeddings=True)
    with edit_tensors(tmp_path) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    assert_agrees(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_picks_the_oracles_tokens(family, tmp_path):
    folder = random_checkpoint(family, tmp_path)
    prompt = random_tokens(120)
    with LLM(folder, dtype="float32") as llm:
        [out] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    best = oracle_logits(folder, prompt + out["token_ids"]).argmax(-1)
    assert out["token_ids"] == best[119:143].tolist()


@pytest.mark.slow
def test_a_layer_of_qwen3_235b_gives_the_same_bits_at_once_and_through_the_cache(tmp_path):
    shapes = {"hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    rope = {"rope_type": "default", "rope_theta": 5e6}
    random_checkpoint(
        "qwen3_moe", tmp_path, dtype="bfloat16", num_hidden_layers=1, rope_parameters=rope, **shapes
    )
    ids = random_tokens(6)
    expected = oracle_logits(tmp_path, ids).numpy()
    for dtype, tolerance in TOLERANCES.items():
        with LLM(tmp_path, dtype=dtype) as llm:
            at_once = llm.logits(ids)
            assert llm.stats()["steps"] == 1
        with LLM(tmp_path, dtype=dtype, max_num_batched_tokens=5) as llm:
            five_then_one = llm.logits(ids)
            assert llm.stats()["steps"] == 2
        assert at_once.tobytes() == five_then_one.tobytes()
        assert np.linalg.norm(at_once - expected) < tolerance * np.linalg.norm(expected)
