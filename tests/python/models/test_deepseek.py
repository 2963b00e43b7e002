"""DeepSeek-V3, V3.2 and V4 give transformers' logits, however they were saved."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from checkpoints import (
    CSA,
    DEEPSEEK,
    HCA,
    REAL_RATES,
    WINDOW,
    edit_json,
    edit_tensors,
    logits_of,
    random_checkpoint,
    random_model,
    random_tokens,
    relative_errors,
    save_tensors,
)
from published import use_published_config, use_published_names

from bench.accuracy import oracle_logits
from farspan import LLM, SamplingParams

V3, V32, V4 = DEEPSEEK
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
REAL_V4 = {**REAL_RATES, "rope_parameters": YARN}


def assert_agrees(folder, length=160):
    ids = random_tokens(length)
    assert np.abs(logits_of(folder, ids, dtype="float32") - oracle_logits(folder, ids).numpy()).max() < 5e-4


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return random_checkpoint(V4, tmp_path_factory.mktemp("v4"), **REAL_V4)


@pytest.fixture
def v4_copy(v4, tmp_path):
    return shutil.copytree(v4, tmp_path / "copy")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in DEEPSEEK),
        *((family, {"rms_norm_eps": 0.1, "dtype": "bfloat16"}) for family in DEEPSEEK),
        *((family, {"tie_word_embeddings": True}) for family in DEEPSEEK),
        (V3, {"q_lora_rank": None}),
        (V3, {"q_lora_rank": None, "attention_bias": True}),
        (V3, {"rope_interleave": False}),
        (V3, {"attention_bias": True}),
        (V3, {"norm_topk_prob": False, "n_shared_experts": 2, "routed_scaling_factor": 0.7}),
        (V3, {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}),
        (V32, {"attention_bias": True, "mlp_layer_types": ["sparse", "dense", "sparse"]}),
        (V32, {"index_topk": 1}),
        (V32, {"index_topk": 133, "index_head_dim": 8}),
        (V32, {"hidden_size": 68, "kv_lora_rank": 33, "qk_nope_head_dim": 5, "v_head_dim": 7}),
        (V4, {"layer_types": [CSA, HCA, CSA], "mlp_layer_types": ["moe", "hash_moe", "moe"]}),
        (V4, {"layer_types": [WINDOW] * 3, "sliding_window": 1}),
        (V4, {"compress_rates": {CSA: 16, HCA: 2}, "index_topk": 1}),
        (V4, {"compress_rates": {CSA: 1, HCA: 1}, "index_topk": 133}),
        (V4, {"hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.05}),
        (V4, {"hc_mult": 1, "o_groups": 1, "num_attention_heads": 3, "hidden_size": 68}),
        (V4, {"scoring_func": "sigmoid", "mlp_bias": True, "routed_scaling_factor": 2.5}),
        (V4, {"rope_theta": 500.0, "compress_rope_theta": 3000.0}),
    ],
    ids=str,
)
def test_options_and_odd_shapes(family, options, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, **options))


@pytest.mark.parametrize(
    "scales",
    [{}, {"mscale": 1.0, "mscale_all_dim": 1.0}, {"mscale": 2.0, "mscale_all_dim": 0.5}],
    ids=str,
)
@pytest.mark.parametrize("family", DEEPSEEK)
def test_yarn(family, scales, tmp_path):
    assert_agrees(random_checkpoint(family, tmp_path, rope_parameters={**YARN, **scales}))


@pytest.mark.parametrize("family", [V32, V4])
def test_the_yarn_override_that_a_refusal_shows_changes_the_factor_alone(family, tmp_path):
    yarn = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 16}
    short, long = (
        random_checkpoint(family, tmp_path / str(factor), rope_parameters=yarn | {"factor": factor})
        for factor in (16.0, 64.0)
    )
    with pytest.raises(ValueError, match="hf_overrides=") as error:
        LLM(short, max_model_len=64 * 256)
    overrides = json.loads(str(error.value).partition("hf_overrides=")[2])
    ids = list(range(50))
    np.testing.assert_array_equal(LLM(short, hf_overrides=overrides).logits(ids), LLM(long).logits(ids))


def test_v4_with_yarn_of_its_own_in_each_table(tmp_path):
    table = {**YARN, "partial_rotary_factor": 0.2}
    rope = {"main": {**table, "rope_theta": 300.0, "factor": 2.0}, "compress": {**table, "rope_theta": 9e3}}
    assert_agrees(random_checkpoint(V4, tmp_path, rope_parameters=rope))


def test_v4_at_the_real_rates(v4):
    assert_agrees(v4, length=1100)


def test_v32_at_the_real_head_shapes(tmp_path):
    heads = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    indexer = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 64}
    assert_agrees(random_checkpoint(V32, tmp_path, **heads, **indexer), length=300)


def test_v4_at_the_real_head_shapes(tmp_path):
    heads = {"head_dim": 512, "partial_rotary_factor": 0.125, "index_n_heads": 64, "index_head_dim": 128}
    assert_agrees(random_checkpoint(V4, tmp_path, **heads, **REAL_V4), length=300)


@pytest.mark.parametrize("family", DEEPSEEK)
def test_the_tuned_path_where_nothing_is_cut(family, tmp_path):
    everything = {"num_experts_per_tok": 12}
    everything |= {} if family == V4 else {"topk_group": 4}
    everything |= {} if family == V3 else {"index_topk": 160}
    folder, ids = random_checkpoint(family, tmp_path, **everything), random_tokens(160)
    expected = oracle_logits(folder, ids).numpy()
    assert np.linalg.norm(logits_of(folder, ids) - expected) < 2e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (V32, {"first_k_dense_replace": 0}),
        (V4, {"layer_types": [CSA], "mlp_layer_types": ["moe"]}),
    ],
    ids=[V32, V4],
)
def test_the_tuned_path_makes_nearly_the_same_choices(family, options, tmp_path):
    """A near tie between keys or experts may fall either way. With one layer, that moves one position."""
    folder, ids = random_checkpoint(family, tmp_path, num_hidden_layers=1, **options), random_tokens(400)
    errors = relative_errors(logits_of(folder, ids), oracle_logits(folder, ids).numpy())
    assert np.quantile(errors, 0.97) < 2e-3


@pytest.mark.parametrize("family", DEEPSEEK)
def test_greedy_decoding_picks_the_oracles_tokens(family, tmp_path):
    folder = random_checkpoint(family, tmp_path, **(REAL_V4 if family == V4 else {}))
    prompt = random_tokens(243)
    with LLM(folder, dtype="float32") as llm:
        [out] = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    best = oracle_logits(folder, prompt + out["token_ids"]).argmax(-1)
    assert out["token_ids"] == best[242:266].tolist()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("family", [V32, V4])
def test_a_token_changes_no_earlier_logits_and_chunks_change_none(family, cache, v4, tmp_path):
    folder = v4 if family == V4 else random_checkpoint(family, tmp_path)
    ids = random_tokens(260)
    with LLM(folder, kv_cache_dtype=cache) as llm:
        whole = llm.logits(ids)
        for position in (3, 4, 7, 8, 127, 128):
            changed = llm.logits([*ids[:position], ids[position] ^ 1, *ids[position + 1 : 140]])
            assert np.array_equal(changed[:position], whole[:position])
            assert not np.array_equal(changed[position], whole[position])
    for chunk in (1, 3):
        assert np.array_equal(
            logits_of(folder, ids, kv_cache_dtype=cache, max_num_batched_tokens=chunk), whole
        )


def use_module_names(folder):
    """Experts are stacked there."""
    save_tensors(folder, random_model(V4, **REAL_V4).state_dict())


def use_module_names_with_single_experts(folder):
    use_module_names(folder)
    with edit_tensors(folder) as tensors:
        for experts in (f"model.layers.{layer}.mlp.experts" for layer in range(3)):
            gate, up = tensors.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
            for part, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{experts}.down_proj")}.items():
                tensors |= {f"{experts}.{i}.{part}_proj.weight": one.clone() for i, one in enumerate(stack)}


def use_narrow_hash_tables(folder):
    with edit_tensors(folder) as tensors:
        [name] = (name for name in tensors if name.endswith("tid2eid"))
        tensors[name] = tensors[name].int()


@pytest.mark.parametrize(
    "respell",
    [
        use_published_config,
        use_published_names,
        use_module_names,
        use_module_names_with_single_experts,
        use_narrow_hash_tables,
    ],
)
def test_v4s_spellings_give_the_same_bits(v4, v4_copy, respell):
    respell(v4_copy)
    ids = random_tokens(260)
    assert np.array_equal(logits_of(v4_copy, ids), logits_of(v4, ids))


def test_transformers_reads_v4s_published_spelling_as_we_do(v4_copy):
    use_published_config(v4_copy)
    use_published_names(v4_copy)
    assert_agrees(v4_copy, length=260)


def test_v32s_published_config_and_stacked_experts_give_the_same_bits(tmp_path):
    yarn = {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}
    ids = random_tokens(40)
    expected = logits_of(random_checkpoint(V32, tmp_path, rope_parameters=yarn), ids)
    save_tensors(tmp_path, random_model(V32).state_dict())
    with edit_json(tmp_path / "config.json") as config:
        for key in ("rope_parameters", "layer_types", "mlp_layer_types", "head_dim", "qk_head_dim"):
            del config[key]
        config |= {"rope_theta": 10000, "rope_scaling": {"type": yarn.pop("rope_type"), **yarn}}
        config |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1, "ep_size": 1}
    assert np.array_equal(logits_of(tmp_path, ids), expected)


@pytest.mark.parametrize(("family", "prefix"), [(V32, "model.layers.3"), (V4, "mtp.0")])
def test_multi_token_prediction_is_passed_over(family, prefix, tmp_path):
    ids = random_tokens(20)
    expected = logits_of(random_checkpoint(family, tmp_path), ids)
    with edit_tensors(tmp_path) as tensors:
        for name in [name for name in tensors if name.startswith("model.layers.2.")]:
            tensors[name.replace("model.layers.2", prefix)] = torch.full_like(tensors[name], torch.nan)
        tensors[f"{prefix}.enorm.weight"] = torch.ones(64)
    with edit_json(tmp_path / "config.json") as config:
        config["num_nextn_predict_layers"] = 1
    assert np.array_equal(logits_of(tmp_path, ids), expected)


@pytest.mark.parametrize(
    ("family", "respell"),
    [(V32, None), (V4, None), (V4, use_published_names), (V4, use_module_names)],
)
def test_every_missing_tensor_is_named_as_the_checkpoint_would_spell_it(family, respell, tmp_path):
    random_checkpoint(family, tmp_path, **(REAL_V4 if family == V4 else {}))
    if respell:
        respell(tmp_path)
    with edit_tensors(tmp_path) as tensors:
        names = [name for name in tensors if not re.search(r"layers\.2\.|experts\.[1-9]\.", name)]
    for name in names:
        save_tensors(tmp_path, {other: tensor for other, tensor in tensors.items() if other != name})
        with pytest.raises(ValueError, match=f"tensor {name} is missing"):
            LLM(tmp_path)


@pytest.mark.parametrize("expert", [-1, 12, 2**32])
def test_a_hash_table_that_names_no_expert_is_refused(v4_copy, expert):
    with edit_tensors(v4_copy) as tensors:
        [name] = (name for name in tensors if name.endswith("tid2eid"))
        tensors[name][319, 2] = expert
    with pytest.raises(ValueError, match=f"{name}: each value must be from 0 to 11"):
        LLM(v4_copy)


def test_a_hash_table_may_name_an_expert_twice(v4_copy):
    with edit_tensors(v4_copy) as tensors:
        [name] = (name for name in tensors if name.endswith("tid2eid"))
        tensors[name][:, 1:] = 5
    assert_agrees(v4_copy)
