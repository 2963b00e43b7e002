"""GGUF files of Qwen3.5 and Qwen3-Next, whose converter moves heads and changes values."""

import numpy as np
import pytest
from checkpoints import HYBRID, TOLERANCES, logits_of, random_tokens, relative_errors
from gguf_files import WIDE, random_contents

from farspan import LLM, _core

IDS = random_tokens(40)
DENSE, MOE, _ = HYBRID


def errors_of(contents, path, **options):
    return relative_errors(logits_of(contents.write(path), IDS, **options), contents.logits(IDS))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("types", ["F32", "Q4_K"])
@pytest.mark.parametrize("family", HYBRID)
def test_each_family_and_layout(family, types, fused, tmp_path):
    contents = random_contents(family, types, fused=fused, **(WIDE[family] if types == "Q4_K" else {}))
    assert errors_of(contents, tmp_path / "a.gguf", dtype="float32").max() < TOLERANCES["float32"]
    # The median passes over tokens at which rounding tips the choice of an expert.
    assert np.median(errors_of(contents, tmp_path / "b.gguf", dtype="float16")) < TOLERANCES["auto"]


def test_ollamas_form_has_a_vision_tower_and_keys_of_its_own(tmp_path):
    contents = random_contents(MOE)
    own = {
        "attention.head_count_kv": [0, contents.twin.config.num_key_value_heads, 0],
        "ssm.v_head_reordered": True,
        "rope.mrope_interleaved": True,
        "mrope_sections": [2, 1, 1],
        "vision.block_count": 1,
        "image_token_id": 7,
    }
    contents.keys |= {f"qwen35moe.{key}": value for key, value in own.items()}
    contents.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): one for name, one in contents.tensors.items()}
    contents.tensors |= dict.fromkeys(["v.blk.0.attn_q.bias", "mtp.fc.weight"], np.ones(8, np.float32))
    assert errors_of(contents, tmp_path / "model.gguf", dtype="float32").max() < TOLERANCES["float32"]


def test_a_rank_holds_only_its_own_blocks_of_the_output_projection(tmp_path):
    options = _core.EngineOptions()
    options.tensor_parallel_size = 2
    contents = random_contents(DENSE, "Q8_0", **WIDE[DENSE])
    sizes = []
    for is_tiled in (True, False):
        contents.keys["qwen35.ssm.v_head_reordered"] = is_tiled
        sizes.append(_core.footprint(contents.write(tmp_path / f"{is_tiled}.gguf"), None, options))
    assert sizes[0]["weight_bytes"] == sizes[1]["weight_bytes"]


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"ssm.time_step_rank": 5}, {}, "ssm.time_step_rank must be a multiple of ssm.group_count, 2"),
        ({"ssm.inner_size": 100}, {}, "ssm.inner_size must be a multiple of ssm.time_step_rank, 6"),
        ({"ssm.dt_b_c_rms": True}, {}, "ssm.dt_b_c_rms"),
        ({}, {"blk.0.ssm_a": np.ones(5, np.float32)}, r"blk.0.ssm_a has shape \[5\]"),
        ({}, {"blk.0.ssm_out.weight": np.ones((64, 8), np.float32)}, "blk.0.ssm_out.weight has shape"),
        ({}, {"blk.0.ssm_a": None}, r"blk.0.ssm_a \(model.layers.0.linear_attn.A_log\) is missing"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(keys, tensors, message, tmp_path):
    contents = random_contents(DENSE)
    contents.keys |= {f"qwen35.{key}": value for key, value in keys.items()}
    contents.tensors = {name: one for name, one in (contents.tensors | tensors).items() if one is not None}
    with pytest.raises(ValueError, match=message):
        LLM(contents.write(tmp_path / "model.gguf"))
