"""What a GGUF file's keys and tensors become, and which are refused. tests/checkpoint has damaged files."""

import copy
import functools
import json
import re

import numpy as np
import pytest
from gguf_files import Contents, random_contents

from farspan import _core

ONES = np.ones(64, np.float32)


@functools.cache
def sound(family):
    return random_contents(family)


@pytest.fixture
def write(tmp_path):
    """Writes a model with changes. A key that begins with a dot follows the architecture; None removes."""

    def write(family="llama", keys=None, tensors=None):
        contents = copy.copy(sound(family))
        given = {re.sub(r"^\.", contents.architecture + ".", key): one for key, one in (keys or {}).items()}
        contents.keys = {key: one for key, one in (contents.keys | given).items() if one is not None}
        merged = contents.tensors | (tensors or {})
        contents.tensors = {name: one for name, one in merged.items() if one is not None}
        return contents.write(tmp_path / "model.gguf")

    return write


def config_of(path, overrides=""):
    return json.loads(_core.model_config(path, overrides))


def load(path):
    return _core.Engine(path, _core.EngineOptions(), 0)


def test_metadata_comes_from_the_first_part_as_python_values(tmp_path):
    keys = {"a.int": -3, "a.float": 0.5, "a.bool": True, "a.list": [1, 2], "a.words": ["é", ""], "a": "<?>"}
    first = Contents("any", keys, {"x": ONES, "y": ONES}).write(tmp_path / "m.gguf", split_max_tensors=1)
    first.write_bytes(first.read_bytes().replace(b"<?>", b"<\xff>"))
    metadata = _core.gguf_metadata(tmp_path / "m-00002-of-00002.gguf")
    assert {key: (metadata[key], type(metadata[key])) for key in keys} == {
        key: (value, type(value)) for key, value in (keys | {"a": "<\ufffd>"}).items()
    }
    first.write_bytes(first.read_bytes()[:50])
    with pytest.raises(OSError, match="cut off"):
        _core.gguf_metadata(first)


def test_the_config_of_a_file(write):
    assert config_of(write(), '{"rope_theta": 5}') == {
        "model_type": "llama",
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 320,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
        "rope_theta": 5,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "eos_token_id": [],
    }


def test_the_config_of_a_folder(tmp_path):
    (tmp_path / "config.json").write_text('{"a": 1, "b": 2, "eos_token_id": 3}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [4, 5]}')
    assert config_of(tmp_path, '{"b": null}') == {"a": 1, "b": None, "eos_token_id": [4, 5]}


@pytest.mark.parametrize(("kind", "expected"), [(1, [7, 6, 1, 3]), (3, [7, 6, 1, 2, 3])])
def test_end_of_text_ids(write, kind, expected):
    keys = {
        "tokens": ["a", "<|eot_id|>", "</s>", "<|im_end|>", "<|im_start|>"],
        "token_type": [1, 1, kind, 3, 3],
        "eos_token_id": 7,
        "eot_token_id": 6,
        "eom_token_id": -1,
    }
    file = write(keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    (file.parent / "generation_config.json").write_text('{"eos_token_id": 9}')
    assert config_of(file)["eos_token_id"] == load(file.parent).info()["eos_token_ids"] == expected
    assert config_of(file, '{"eos_token_id": 8}')["eos_token_id"] == [8]


YARN = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 4.0}


@pytest.mark.parametrize(
    ("family", "keys", "expected"),
    [
        ("llama", {".attention.head_count_kv": None}, {"num_key_value_heads": 4}),
        ("llama", {".attention.head_count": [4, 4]}, {"num_attention_heads": 4}),
        (
            "llama",
            {".attention.key_length": None, ".rope.freq_base": None},
            {"head_dim": 16, "rope_theta": 1e4},
        ),
        ("llama", {".rope.scale_linear": 2.0}, {"rope_scaling": {"rope_type": "linear", "factor": 2}}),
        ("llama", {".rope.scaling.type": "none", ".rope.scaling.factor": 2.0}, {"rope_scaling": None}),
        (
            "llama",
            {".expert_count": 0, ".logit_scale": 0.0, ".use_parallel_residual": True},
            {"head_dim": 16},
        ),
        (
            "qwen3",
            {**YARN, ".rope.scaling.yarn_attn_factor": 0.875},
            {"rope_scaling": {"rope_type": "yarn", "factor": 4, "attn_factor": 0.875}},
        ),
        ("deepseek_v3", {".expert_group_count": None, ".expert_group_used_count": 0}, {"topk_group": 1}),
        ("qwen3_moe", {".feed_forward_length": None}, {"intermediate_size": 1}),
        ("qwen3_moe", {".feed_forward_length": 0}, {"intermediate_size": 1}),
        ("deepseek_v3", {".expert_gating_func": None}, {"scoring_func": "sigmoid"}),
        ("deepseek_v4", {".nextn_predict_layers": 1}, {"num_hidden_layers": 3}),
    ],
    ids=str,
)
def test_keys_that_are_absent_old_or_idle(write, family, keys, expected):
    config = config_of(write(family, keys))
    assert {key: config.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("family", "keys", "message"),
    [
        ("llama", {".expert_count": 8}, "Mixtral"),
        (
            "llama",
            {".attention.max_alibi_bias": 8.0},
            r"llama\.attention\.max_alibi_bias is 8.*not supported",
        ),
        ("llama", {".attention.head_count_kv": [2, 1]}, r"head_count_kv is \[2,1\].*differ by layer"),
        ("llama", {".rope.dimension_count": 8}, r"rope\.dimension_count is 8, but RoPE must take all 16"),
        ("llama", {".attention.value_length": 8}, "value_length is 8"),
        ("llama", {".rope.scaling.type": "longrope"}, "longrope"),
        ("llama", {".rope.scaling.attn_factor": 2.0}, "attn_factor is 2"),
        ("llama", {".attention.sliding_window": 64}, "sliding_window is 64"),
        ("llama", {".attention.causal": False}, "only causal"),
        ("llama", {".block_count": None}, r"llama\.block_count must be an integer.*missing"),
        ("llama", {".block_count": 1}, r"tensor blk\.1\..*block_count is 1"),
        ("llama", {".attention.layer_norm_rms_epsilon": float("nan")}, "rms_norm_eps must be a number"),
        ("llama", {".feed_forward_length": 96}, r"shape \[112, 64\], but the config implies \[96, 64\]"),
        ("llama", {"general.type": "adapter"}, "LoRA"),
        ("llama", {"general.type": "mmproj"}, "mmproj"),
        ("llama", {"general.type": "imatrix"}, "imatrix"),
        ("qwen3", {".pooling_type": 3}, "embeddings or ranking"),
        ("qwen3", {**YARN, ".rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ("deepseek_v3", {".expert_gating_func": 1}, "softmax"),
        ("deepseek_v3", {".attention.temperature_scale": 0.1}, "temperature_scale"),
        ("deepseek_v4", {".swiglu_clamp_shexp": 7.0}, "swiglu_clamp_shexp is 7"),
    ],
    ids=str,
)
def test_a_key_that_is_not_implemented_is_refused(write, family, keys, message):
    with pytest.raises(ValueError, match=message):
        load(write(family, keys))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.0.attn_q_norm.weight": ONES}, r"blk\.0\.attn_q_norm\.weight is not supported.*llama"),
        ({"output.bias": ONES}, r"output\.bias is not supported"),
        ({"blk.00.attn_norm.weight": ONES}, r"blk\.00\.attn_norm\.weight is not supported"),
        ({"blk.0.ffn_up.scale": ONES[:1]}, r"ffn_up\.scale is supported only for quantised"),
        ({"blk.0.other.scale": ONES[:1]}, r"other\.scale is not supported"),
        ({"blk.0.attn_qkv.weight": np.ones((128, 64), np.float32)}, "hold the same weights"),
        ({"blk.0.attn_norm.weight": ONES.astype(np.float64)}, "has type F64"),
        ({"blk.1.ffn_up.weight": None}, r"blk\.1\.ffn_up\.weight \(model\.layers\.1\.mlp.*is missing"),
        ({"token_embd.weight": None}, r"token_embd\.weight is missing"),
        ({"rope_freqs.weight": ONES}, "8 pairs of channels, but there are 64"),
        ({"rope_freqs.weight": 0 * ONES[:8]}, "positive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_that_is_not_implemented_is_refused(write, tensors, message):
    with pytest.raises(ValueError, match=message):
        load(write(tensors=tensors))


def test_other_architectures_and_lone_draft_layers_are_refused(write, tmp_path):
    with pytest.raises(ValueError, match=r'"gemma3".*these are: llama, qwen2'):
        load(Contents("gemma3", {}, {}).write(tmp_path / "other.gguf"))
    trunk = dict.fromkeys(name for name in sound("deepseek_v32").tensors if name.startswith("blk."))
    keys = {".block_count": 4, ".nextn_predict_layers": 1}
    with pytest.raises(ValueError, match="MTP"):
        load(write("deepseek_v32", keys, trunk | {"blk.3.nextn.eh_proj.weight": ONES}))
