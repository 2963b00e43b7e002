"""Python's side of hooks. tests/cache/tiers/hooks_test.cpp has the engine's."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from checkpoints import CSA, HCA, WINDOW, random_checkpoint, random_tokens
from transformers import AutoModelForCausalLM

from farspan import LLM, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0)


@pytest.fixture
def llm(tiny_model):
    with LLM(tiny_model, max_num_batched_tokens=16) as llm:
        yield llm


@pytest.fixture(scope="module")
def v32(tmp_path_factory):
    return random_checkpoint("deepseek_v32", tmp_path_factory.mktemp("v32"))


def test_a_hook_gets_each_row_with_request_and_position(llm):
    prompts = [random_tokens(20), [5, 6, 7]]
    expected = llm.generate(prompts, GREEDY, use_tqdm=False)
    rows = []

    def watch(name, array, positions):
        assert (name, array.dtype, array.shape[1:]) == ("layers.1.k_roped", np.float32, (2, 32))
        rows.extend(zip(positions.requests.tolist(), positions.tolist(), strict=True))

    with llm.hook("layers.1.k_roped", watch):
        assert llm.generate(prompts, GREEDY, use_tqdm=False) == expected
    llm.logits([1])
    assert sorted(rows) == [(2, position) for position in range(22)] + [
        (3, position) for position in range(5)
    ]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("v", ["layers.0.v", "layers.1.v"]),
        ("logits, layers.1.?_roped", ["layers.1.q_roped", "layers.1.k_roped", "logits"]),
        (["layers.0.q*", "layers.0.qkv"], ["layers.0.q_normed", "layers.0.q_roped", "layers.0.qkv"]),
    ],
)
def test_patterns(llm, pattern, names):
    called = []
    llm.hook(pattern, lambda name, *_: called.append(name))
    llm.logits([1, 2])
    assert called == llm.taps(pattern) == names


@pytest.mark.parametrize("pattern", ["layers.2.v", "v,topk", "", "v\0", "rope_angles"])
def test_a_pattern_that_matches_nothing_is_refused(llm, pattern):
    with pytest.raises(ValueError, match="no tap matches"):
        llm.hook(pattern, print)


@pytest.mark.parametrize(
    "convert",
    [np.asfortranarray, lambda x: x.astype(ml_dtypes.bfloat16), lambda x: torch.from_numpy(x).bfloat16()],
)
def test_patching_a_layers_input_gives_the_other_prompts_logits(tiny_model, convert):
    with LLM(tiny_model) as llm:
        taken = []
        with llm.hook("layers.0.x_input", lambda name, x, _: taken.append(convert(x)) or taken[0]):
            expected = llm.logits([1, 2, 3])
        with llm.hook("layers.0.x_input", lambda *_: taken[0]):
            assert llm.logits([7, 8, 9]).tobytes() == expected.tobytes()


def assign(array):
    array[:, 1:] = array[:, :1]


def assign_to_a_view(array):
    array.T[..., 1:, :] = array.T[..., :1, :]


def assign_in_pytorch(array):
    tensor = torch.from_numpy(array)
    tensor[:, 1:].copy_(tensor[:, :1].clone())


@pytest.mark.parametrize("tap", ["layers.0.q_roped", "layers.1.out", "topk", "experts", "logits"])
def test_an_edit_in_place_patches_the_pass_as_returning_it_does(v32, tap):
    ids = random_tokens(20)
    with LLM(v32) as llm:
        plain = llm.logits(ids)
        with llm.hook(tap, lambda name, x, _: x[:, :1].repeat(x.shape[1], 1)):
            expected = llm.logits(ids)
        assert np.abs(expected - plain).max() > 0.05
        for edit in (assign, assign_to_a_view, assign_in_pytorch):
            with llm.hook(tap, lambda name, x, _, edit=edit: edit(x)):
                assert llm.logits(ids).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("hook", "cached"), [(lambda x: None, 32), (lambda x: x, 32), (lambda x: x * 1.0, 32), (assign, 0)]
)
def test_only_a_hook_that_changes_a_bit_keeps_its_request_out_of_the_cache(tiny_model, hook, cached):
    with LLM(tiny_model, kvcache_block_size=16) as llm:
        with llm.hook("v", lambda name, x, _: hook(x)):
            llm.generate([random_tokens(40)], GREEDY, use_tqdm=False)
        assert llm.generate([random_tokens(40)], GREEDY, use_tqdm=False)[0]["cached_tokens"] == cached


def test_an_edit_that_cannot_be_used_is_refused(v32):
    with LLM(v32) as llm:
        for hook, words in [
            (lambda name, x, positions: x.fill(99), "can see, got 99"),
            (lambda name, x, positions: positions.fill(0), "layers.0.topk changed positions"),
            (lambda name, x, positions: positions.requests.fill(-1), "layers.0.topk changed positions"),
        ]:
            with llm.hook("topk", hook), pytest.raises(ValueError, match=words):
                llm.logits([1, 2, 3])


def test_patched_logits_decide_the_token(llm):
    llm.hook("logits", lambda name, logits, _: logits + 100 * (np.arange(320) == 77))
    assert llm.generate([[1]], GREEDY, use_tqdm=False)[0]["token_ids"] == [77] * 3


def test_forcing_another_runs_choices_removes_what_their_ties_cost(v32):
    ids, choices = random_tokens(100), {}
    with (
        LLM(v32, dtype="float32") as llm,
        llm.hook("topk,experts", lambda name, x, _: choices.update({name: x})),
    ):
        exact = llm.logits(ids)
    with LLM(v32, kv_cache_dtype="fp8") as llm:
        free = np.linalg.norm(llm.logits(ids) - exact)
        llm.hook("topk,experts", lambda name, _, positions: choices[name][positions, ::-1].astype(np.int64))
        assert np.linalg.norm(llm.logits(ids) - exact) < free / 3


@pytest.mark.parametrize(
    ("tap", "patch", "words"),
    [
        ("out", lambda x: x[1:], r"layers.0.out must be of shape \(4, 64\), got \(3, 64\)"),
        ("out", lambda x: 1.0, "an array or None"),
        ("out", lambda x: np.ma.masked_less(x, 0), "no masked values"),
        ("topk", lambda x: x.astype(float), "converts to int32"),
        ("topk", lambda x: x + 1, "one of the 1 rows that position 0 can see, got 1"),
        ("topk", lambda x: x.astype(np.int64) + 2**32, "can see"),
        ("experts", lambda x: x + 12, "from 0 to 11"),
        ("experts", lambda x: x - 12, "from 0 to 11"),
    ],
)
def test_a_bad_patch_is_refused(v32, tap, patch, words):
    with LLM(v32) as llm:
        expected = llm.logits([1, 2, 3, 4])
        with llm.hook(tap, lambda name, x, _: patch(x)), pytest.raises(ValueError, match=words):
            llm.logits([1, 2, 3, 4])
        assert llm.logits([1, 2, 3, 4]).tobytes() == expected.tobytes()


def test_an_exception_reaches_the_caller_as_it_is(llm):
    expected = llm.generate([random_tokens(40)], GREEDY, use_tqdm=False)
    with llm.hook("v", lambda name, x, positions: {0: None}[positions[0]]), pytest.raises(KeyError):
        llm.generate([random_tokens(40)], GREEDY, use_tqdm=False)
    assert llm.stats()["pages_live"] == 0
    assert llm.generate([random_tokens(40)], GREEDY, use_tqdm=False) == expected


def test_a_hook_may_remove_itself_but_not_run_the_model(llm):
    calls = []
    handle = llm.hook("*", lambda name, *_: calls.append(name) or handle.remove())
    llm.logits([1])
    assert calls == ["layers.0.x_input"]
    for run in (lambda: llm.logits([1]), lambda: llm.generate([[1]], use_tqdm=False)):
        with llm.hook("v", lambda *_, run=run: run()), pytest.raises(ValueError, match="a hook or a"):
            run()
    llm.close()
    handle.remove()


def test_a_hook_that_refers_to_its_llm_does_not_keep_it(tiny_model):
    llm = LLM(tiny_model)
    llm.hook("v", lambda *_, llm=llm: None)
    alive = weakref.ref(llm)
    del llm
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v32"])
def test_attention_mass_is_that_of_transformers(family, tmp_path):
    ids, starts = random_tokens(150), [0, 1, 40, 129, 149]
    model = AutoModelForCausalLM.from_pretrained(
        random_checkpoint(family, tmp_path), attn_implementation="eager"
    )
    with torch.no_grad():
        weights = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions)
    expected = np.add.reduceat(weights[:, :, -3:].mean(1).numpy(), starts, axis=-1).transpose(1, 0, 2)
    with LLM(tmp_path, dtype="float32") as llm:
        for _ in range(2):  # then from the prefix cache
            np.testing.assert_allclose(llm.attention_mass(ids, starts, last=3), expected, atol=1e-4)
        assert llm.stats()["cached_tokens"] == 128


def test_attention_mass_places_windows_and_compressed_entries(tmp_path):
    random_checkpoint("deepseek_v4", tmp_path, layer_types=[WINDOW, HCA, CSA])
    with LLM(tmp_path, dtype="float32") as llm:
        llm.hook("q_roped", lambda name, q, _: q * 0)  # every key weighs the same
        window, heavy, _ = llm.attention_mass(random_tokens(1100), [0, 15, 16, 1096])[0]
    np.testing.assert_allclose(window, np.array([0, 0, 2, 4]) / 6, atol=1e-6)
    np.testing.assert_allclose(heavy, np.array([1, 1, 135 + 2, 4]) / 143, atol=1e-6)


@pytest.mark.parametrize("starts", [[], [1], [0, 2, 2], [0, 3]])
def test_bad_starts(llm, starts):
    with pytest.raises(ValueError, match="starts must"):
        llm.attention_mass([1, 2, 3], starts)
