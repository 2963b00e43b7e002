"""Qwen3.5 and Qwen3-Next give transformers' logits."""

import numpy as np
import pytest
from checkpoints import (
    FULL,
    HYBRID,
    LINEAR,
    TOLERANCES,
    edit_json,
    logits_of,
    random_checkpoint,
    random_tokens,
    relative_errors,
)

from bench.accuracy import oracle_logits
from farspan import LLM

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
PUBLISHED_HEADS = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}


def assert_agrees(folder, length=160, **options):
    ids = random_tokens(length)
    expected = oracle_logits(folder, ids).numpy()
    exact = logits_of(folder, ids, dtype="float32", **options)
    assert relative_errors(exact, expected).max() < TOLERANCES["float32"]
    tuned = logits_of(folder, ids, **options)
    assert np.linalg.norm(tuned - expected) < TOLERANCES["auto"] * np.linalg.norm(expected)


@pytest.mark.parametrize("family", HYBRID)
def test_each_family_with_the_published_widths_of_heads(family, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, dtype="bfloat16", **PUBLISHED_HEADS))


def test_a_tied_model_whose_layers_outweigh_its_embedding(tmp_path):
    layers = {"num_hidden_layers": 5, "layer_types": [LINEAR, LINEAR, LINEAR, FULL, LINEAR]}
    sizes = {"hidden_size": 256, "intermediate_size": 384, **PUBLISHED_HEADS}
    assert_agrees(
        random_checkpoint(
            "qwen3_5_text", tmp_path, dtype="bfloat16", tie_word_embeddings=True, **layers, **sizes
        )
    )


def test_heads_that_remember_for_a_thousand_tokens(tmp_path):
    folder = random_checkpoint("qwen3_5_text", tmp_path, layer_types=[LINEAR] * 3)
    assert_agrees(folder, 1100, max_num_batched_tokens=300)
    # Without any full attention, only the state carries the first tokens to the last.
    ids = random_tokens(1100)
    last = [logits_of(folder, start + ids[50:], dtype="float32")[-1:] for start in (ids[:50], ids[50:100])]
    assert relative_errors(*last)[0] > 10 * TOLERANCES["float32"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (
            "qwen3_5_text",
            {"tie_word_embeddings": True, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2},
        ),
        ("qwen3_5_text", {"rope_parameters": HYBRID["qwen3_5_text"]["rope_parameters"] | YARN}),
        ("qwen3_5_text", {"linear_key_head_dim": 6, "linear_value_head_dim": 96, "attention_bias": True}),
        ("qwen3_next", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    ],
    ids=str,
)
def test_options_and_odd_shapes(family, options, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, **options))


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
@pytest.mark.slow
def test_two_ranks(family, tmp_path):
    folder = random_checkpoint(family, tmp_path)
    ids = random_tokens(70)
    logits = logits_of(folder, ids, dtype="float32", tensor_parallel_size=2, threads=1)
    assert relative_errors(logits, oracle_logits(folder, ids).numpy()).max() < TOLERANCES["float32"]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("linear_num_value_heads", 5),
        ("linear_value_head_dim", 40),
        ("linear_conv_kernel_dim", 17),
        ("output_gate_type", "sigmoid"),
        ("attn_output_gate", False),
        ("layer_types", [LINEAR, "sliding_attention", LINEAR]),
    ],
    ids=str,
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(key, value, tmp_path):
    with edit_json(random_checkpoint("qwen3_5_text", tmp_path) / "config.json") as config:
        config[key] = value
    with pytest.raises(ValueError, match=key):
        LLM(tmp_path)
