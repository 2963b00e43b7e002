"""A GGUF file gives transformers' logits on its values, and all that the engine promises holds for it."""

import contextlib
import itertools
import json
import os

import gguf
import ml_dtypes
import numpy as np
import pytest
import torch
from checkpoints import TOLERANCES, logits_of, random_checkpoint, random_tokens, relative_errors
from gguf_files import ARCHITECTURES, RANDOM_TYPES, ROUNDED_TYPES, WIDE, Type, random_contents

from farspan import LLM, SamplingParams, _core

IDS = random_tokens(140)  # past V4's larger ratio
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=3)
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 256}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
BIASED = {"attention_bias": True, "mlp_bias": True}


def assert_agrees(contents, path, **options):
    logits = logits_of(contents.write(path), IDS, dtype="float32", **options)
    assert relative_errors(logits, contents.logits(IDS)).max() < TOLERANCES["float32"]


def in_turn(types):
    """Gives each matrix but the routers the next type."""
    turns = itertools.cycle(types)
    return lambda name, shape: next(turns) if len(shape) > 1 and "gate_inp" not in name else "F32"


def answer(model, prompt=IDS, **options):
    with LLM(model, **options) as llm:
        return llm.generate([prompt], GREEDY, use_tqdm=False)[0]


@pytest.mark.parametrize("types", ["F32", "BF16", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("family", ARCHITECTURES)
def test_each_family(family, types, tmp_path):
    contents = random_contents(family, types, **(WIDE[family] if types.startswith("Q") else {}))
    assert_agrees(contents, tmp_path / "model.gguf")
    # The median passes over tokens at which rounding tips the choice of an expert or a key.
    errors = relative_errors(logits_of(tmp_path / "model.gguf", IDS), contents.logits(IDS))
    assert np.median(errors) < (5e-2 if types == "Q4_K" else TOLERANCES["auto"])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", BIASED),
        ("llama", {**BIASED, "fused": True, "head_dim": 24}),
        ("llama", {**BIASED, **WIDE["llama"], "fused": True, "types": "NVFP4"}),
        ("llama", {"tie_word_embeddings": True, "types": "Q4_0", "rms_norm_eps": 0.1}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        ("qwen2", {"fused": True, "types": "F16"}),
        ("qwen2", {"rope_parameters": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0}}),
        ("qwen3", {"rope_parameters": {**YARN, "attention_factor": 1.5}, "attention_bias": True}),
        ("qwen3_moe", {"fused": True}),
        ("qwen3_moe", {"fused": True, "types": "Q5_1"}),
        ("qwen3_moe", {**WIDE["qwen3_moe"], "types": "NVFP4"}),
        ("deepseek_v3", {"whole_kv_b": True}),
        ("deepseek_v3", {**WIDE["deepseek_v3"], "whole_kv_b": True, "types": "Q8_0"}),
        ("deepseek_v3", {"q_lora_rank": None, "fused": True, "norm_topk_prob": False, "n_shared_experts": 2}),
        ("deepseek_v3", {"rope_parameters": {**YARN, "mscale": 0.707, "mscale_all_dim": 0.707}}),
        ("deepseek_v32", {"rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 1.0}}),
        ("deepseek_v4", {"rope_parameters": YARN, "hc_mult": 3, "hc_sinkhorn_iters": 2, "hc_eps": 0.05}),
        ("deepseek_v4", {**WIDE["deepseek_v4"], "types": "MXFP4"}),
    ],
    ids=str,
)
def test_options_and_layouts(family, options, tmp_path):
    assert_agrees(random_contents(family, **options), tmp_path / "model.gguf")


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_vectors_and_routers_need_not_be_float32(family, kind, tmp_path):
    options = {**BIASED, "fused": True} if family == "llama" else WIDE[family]
    assert_agrees(random_contents(family, lambda *_: kind, **options), tmp_path / "model.gguf")


def test_a_bias_that_the_file_lacks_is_zero(tmp_path):
    contents = random_contents("llama", attention_bias=True)
    for index, layer in enumerate(contents.twin.model.layers):
        layer.self_attn.o_proj.bias.data.zero_()
        del contents.tensors[f"blk.{index}.attn_output.bias"]
    assert_agrees(contents, tmp_path / "model.gguf")


def test_layers_for_multi_token_prediction_are_passed_over(tmp_path):
    contents = random_contents("deepseek_v32")
    contents.keys |= {"deepseek32.block_count": 4, "deepseek32.nextn_predict_layers": 1}
    assert_agrees(contents, tmp_path / "without.gguf")
    for name in ("attn_norm", "nextn.eh_proj"):
        contents.tensors[f"blk.3.{name}.weight"] = np.ones(64, np.float32)
    assert_agrees(contents, tmp_path / "with.gguf")


def test_floats_give_the_bits_of_the_same_model_in_safetensors(tmp_path):
    file = random_contents("llama", **BIASED).write(tmp_path / "model.gguf")
    folder = random_checkpoint("llama", tmp_path / "folder", **BIASED)
    np.testing.assert_array_equal(logits_of(file, IDS), logits_of(folder, IDS))


def test_overrides_lie_over_the_keys(tmp_path):
    contents = random_contents("qwen3", rope_parameters=YARN)
    contents.keys = {key: value for key, value in contents.keys.items() if "scaling" not in key}
    assert_agrees(contents, tmp_path / "model.gguf", hf_overrides={"rope_scaling": YARN})
    with pytest.raises(ValueError, match="rope_scalling"):
        LLM(tmp_path / "model.gguf", hf_overrides={"rope_scalling": YARN})


def test_the_override_that_a_refusal_shows_keeps_llama_3s_frequencies(tmp_path):
    file = random_contents("llama", rope_parameters=LLAMA3).write(tmp_path / "model.gguf")
    with pytest.raises(ValueError, match="hf_overrides=") as error:
        LLM(file, max_model_len=8192)
    longer = json.loads(str(error.value).partition("hf_overrides=")[2])["rope_scaling"]
    own = json.loads(_core.model_config(file))["rope_scaling"]
    assert longer["frequency_divisors"] == own["frequency_divisors"]
    assert (longer["factor"], max(own["frequency_divisors"])) == (2, pytest.approx(16))


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A Llama with a matrix of every type, in parts, and its contents."""
    types = [*RANDOM_TYPES, *ROUNDED_TYPES]
    contents = random_contents("llama", in_turn(types), **WIDE["llama"], num_hidden_layers=4)
    assert {tensor[1].name for tensor in contents.tensors.values() if isinstance(tensor, tuple)} == set(types)
    folder = tmp_path_factory.mktemp("mixed")
    return contents.write(folder / "mixed.gguf", split_max_tensors=16, small_first_shard=True), contents


@pytest.fixture(scope="module", params=["mixed", "qwen3_moe", "deepseek_v32"])
def model(request, tmp_path_factory):
    if request.param == "mixed":
        return request.getfixturevalue("mixed")[0]
    types = in_turn(["Q4_K", "Q8_0", "Q6_K", "IQ4_NL", "Q5_0"])
    contents = random_contents(request.param, types, **WIDE[request.param])
    return contents.write(tmp_path_factory.mktemp(request.param) / "model.gguf")


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 2e-4), ("float16", 2e-3)])
def test_a_file_that_mixes_every_type(mixed, dtype, bound):
    file, contents = mixed
    assert relative_errors(logits_of(file, IDS, dtype=dtype), contents.logits(IDS)).max() < bound


def test_its_default_is_closer_than_plain_rounding_to_bytes_by_32(mixed):
    def rounded(module, inputs):
        groups = inputs[0].unflatten(-1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True) / 127
        return ((groups / scales).round() * scales).flatten(-2)

    file, contents = mixed
    exact = contents.logits(IDS)
    with contextlib.ExitStack() as hooks:
        for module in contents.twin.modules():
            if isinstance(module, torch.nn.Linear):
                hooks.enter_context(module.register_forward_pre_hook(rounded))
        plain = relative_errors(contents.logits(IDS), exact)
    ours = relative_errors(logits_of(file, IDS), exact)
    assert ours.mean() < plain.mean()
    assert ours.max() < 2 * plain.max()


def test_any_part_or_the_folder_names_the_model(mixed):
    file, _ = mixed
    expected = logits_of(file, IDS[:4])
    for name in [*file.parent.iterdir(), file.parent]:
        np.testing.assert_array_equal(logits_of(name, IDS[:4]), expected)


def test_the_bits_do_not_depend_on_chunks_threads_or_other_requests(model):
    expected = logits_of(model, IDS, threads=1)
    np.testing.assert_array_equal(logits_of(model, IDS, threads=3, max_num_batched_tokens=13), expected)
    prompts = [IDS[:9], IDS[20:50], IDS[5:6]]
    with LLM(model, enable_prefix_caching=False) as llm:
        together = llm.generate(prompts, GREEDY, use_tqdm=False)
        assert together == [llm.generate([prompt], GREEDY, use_tqdm=False)[0] for prompt in prompts]


def test_drafts_change_no_answer(model):
    prompt = IDS[:8] + answer(model, IDS[:8])["token_ids"] + list(range(320)) + IDS[:8]
    with LLM(model, speculative="ngram") as llm:
        assert llm.generate([prompt], GREEDY, use_tqdm=False) == [answer(model, prompt)]
        assert llm.stats()["drafted_tokens"] > 0


def test_a_restart_hits_the_disk_and_gives_the_same_answer(model, tmp_path):
    first, again = (answer(model, kv_dir=tmp_path) for _ in range(2))
    assert (first.pop("cached_tokens"), again.pop("cached_tokens")) == (0, 128)
    assert first == again


def test_activations_of_another_width_have_another_disk_key(tmp_path):
    file = random_contents("llama", "Q4_0").write(tmp_path / "model.gguf")
    # The two dtypes then differ in nothing else.
    options = {"kv_dir": tmp_path / "kv", "kv_cache_dtype": "float16"}
    hits = [answer(file, dtype=dtype, **options)["cached_tokens"] for dtype in ["auto", "float16"] * 2]
    assert hits == [0, 0, 128, 128]


def test_the_cache_commands(tmp_path, cli):
    file = random_contents("llama", "Q8_0").write(tmp_path / "tiny-Q8_0.gguf")
    answer(file, kv_dir=tmp_path / "kv")
    cli("cache", "refresh", tmp_path / "kv", file)
    assert "tiny-Q8_0.gguf" in cli("cache", "list", tmp_path / "kv").out
    assert answer(file, kv_dir=tmp_path / "kv")["cached_tokens"] == 128


def test_a_file_that_changes_is_noticed_and_misses_the_disk(tmp_path):
    file = random_contents("llama", "Q8_0").write(tmp_path / "model.gguf")
    answer(file, kv_dir=tmp_path / "kv")
    with LLM(file) as llm:
        os.truncate(file, 1000)
        with pytest.raises(OSError, match=r"model\.gguf: the file was changed"):
            llm.logits(IDS)
    random_contents("llama", "Q8_0", seed=1).write(file)
    assert answer(file, kv_dir=tmp_path / "kv")["cached_tokens"] == 0


def test_hooks_see_transformers_order_of_channels(mixed):
    file, contents = mixed
    seen, expected = [], []
    keys = contents.twin.model.layers[0].self_attn.k_proj
    with keys.register_forward_hook(lambda _module, _inputs, output: expected.append(output[0].numpy())):
        contents.logits(IDS)
    with (
        LLM(file, dtype="float32") as llm,
        llm.hook("layers.0.k_normed", lambda _name, array, _positions: seen.append(array.copy())),
    ):
        llm.logits(IDS)
    assert relative_errors(np.concatenate(seen).reshape(len(IDS), -1), expected[0]).max() < 2e-4


def test_a_raw_trace_has_the_weights_that_its_stages_follow_from(mixed, tmp_path):
    options, replay = _core.EngineOptions(), _core.ReplayOptions()
    options.dtype, replay.raw = "float32", True
    _core.replay(mixed[0], options, replay, IDS[:9], tmp_path / "raw", lambda _done: None)
    queries = mixed[1].twin.model.layers[0].self_attn.q_proj.weight.detach().numpy()
    stored = np.fromfile(tmp_path / "raw/w_q_proj.bin", ml_dtypes.bfloat16)
    assert np.array_equal(stored, queries.ravel().astype(ml_dtypes.bfloat16))


def test_the_plan_has_the_files_sizes_and_types(tmp_path):
    types = {"blk.0.ffn_up.weight": "Q6_K", "blk.1.ffn_up.weight": "Q6_K"}
    contents = random_contents(
        "llama", lambda name, shape: types.get(name, "Q4_K") if len(shape) > 1 else "F32", **WIDE["llama"]
    )
    file = contents.write(tmp_path / "model.gguf")
    tensors = gguf.GGUFReader(file).tensors
    total = sum(tensor.n_bytes for tensor in tensors)
    shares = {kind: sum(t.n_bytes for t in tensors if t.tensor_type == kind) / total for kind in Type}
    expected = ", ".join(f"{kind.name} {shares[kind]:.0%}" for kind in (Type.Q4_K, Type.Q6_K, Type.F32))
    plan = _core.footprint(file, None, _core.EngineOptions())
    assert (plan["weight_bytes"], plan["weight_types"]) == (total, expected)
    assert 0.8 * total < plan["weight_memory"] < 1.05 * total
    assert _core.Engine(file, _core.EngineOptions(), 0).info()["weight_types"] == expected


@pytest.mark.slow
def test_two_ranks(model, tmp_path):
    options = {"dtype": "float32", "tensor_parallel_size": 2, "kv_dir": tmp_path}
    with LLM(model, **options) as llm:
        logits = llm.logits(IDS)
        first = llm.generate([IDS], GREEDY, use_tqdm=False)[0]
    assert relative_errors(logits, logits_of(model, IDS, dtype="float32")).max() < TOLERANCES["float32"]
    again = answer(model, **options)
    assert (again["cached_tokens"], again["logprobs"]) == (128, first["logprobs"])
