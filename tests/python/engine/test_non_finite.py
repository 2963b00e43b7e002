"""A NaN or an infinity fails the request that meets it. Nothing of it is cached, and other requests go on."""

import shutil

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors, logits_of, random_checkpoint, random_tokens
from published import quantise
from safetensors.torch import load_file

from farspan import LLM, NonFiniteError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=4)
IDS = random_tokens(300)


def damaged(folder, destination, name, value, index=1):
    shutil.copytree(folder, destination, dirs_exist_ok=True)
    with edit_tensors(destination) as tensors:
        flat = tensors[name].view(-1)
        flat = flat.view(torch.uint8) if flat.dtype == torch.float8_e4m3fn else flat
        flat[index % len(flat)] = value
    return destination


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "deepseek_v32", "deepseek_v4"])
def test_a_nan_in_any_tensor_is_found(family, tmp_path):
    folder = random_checkpoint(family, tmp_path / "whole", dtype="bfloat16")
    unnoticed = []
    for name, tensor in load_file(folder / "model.safetensors").items():
        # The prompt need not use every row of the embedding, nor every expert.
        if not tensor.is_floating_point() or "embed" in name or ("experts." in name and ".0." not in name):
            continue
        try:
            logits_of(damaged(folder, tmp_path / "damaged", name, torch.nan), IDS[:40], threads=1)
            unnoticed.append(name)
        except ValueError as error:
            assert "NaN" in str(error)
    assert not unnoticed


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantization": "int8"}])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("name", "cause"), [("model.layers.1.mlp.down_proj.weight", "layer 1"), ("lm_head.weight", "output head")]
)
def test_the_error_names_the_place_and_nothing_is_stored(tiny_model, tmp_path, name, cause, value, options):
    folder = damaged(tiny_model, tmp_path / "model", name, value)
    with LLM(folder, kv_dir=tmp_path / "kv", **options) as llm:
        for _ in range(2):
            with pytest.raises(NonFiniteError, match=f"{cause} gave a value that is not finite") as failure:
                llm.generate([IDS], GREEDY, use_tqdm=False)
            [output] = failure.value.outputs
            assert (output["finish_reason"], output["token_ids"]) == ("error", [])
        assert (llm.stats()["cached_tokens"], llm.stats()["pages_live"]) == (0, 0)
    assert [path.name for path in (tmp_path / "kv").rglob("*") if path.suffix in (".run", ".spill")] == []


def test_a_value_whose_square_overflows_is_no_zero(tiny_model, tmp_path):
    folder = damaged(tiny_model, tmp_path, "model.layers.0.mlp.down_proj.weight", 1e30)
    with pytest.raises(ValueError, match=r"not finite.*weights are probably damaged"):
        logits_of(folder, IDS[:8])
    with (
        LLM(tiny_model) as llm,
        llm.hook("layers.0.out", lambda name, array, positions: array * 0 + 1e30),
        pytest.raises(ValueError, match=r"not finite.*a hook patched"),
    ):
        llm.logits(IDS[:8])


def test_the_code_for_nan_in_an_fp8_weight(tmp_path):
    folder = quantise(random_checkpoint("qwen3", tmp_path / "floats", dtype="bfloat16"), tmp_path / "fp8")
    folder = damaged(folder, tmp_path / "damaged", "model.layers.0.mlp.up_proj.weight", 0x7F)
    for count in (1, 40):
        with pytest.raises(ValueError, match="layer 0 gave a value that is not finite"):
            logits_of(folder, IDS[:count])


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_other_requests_of_the_step_go_on(tiny_model, tmp_path, ranks):
    folder = damaged(tiny_model, tmp_path, "model.embed_tokens.weight", torch.nan, index=64 * 7)
    sound = [token for token in IDS if token != 7]
    with LLM(folder, tensor_parallel_size=ranks, enable_prefix_caching=False) as llm:
        [alone] = llm.generate([sound], GREEDY, use_tqdm=False)
        with pytest.raises(NonFiniteError, match=r"prompts\[0\].*layer 0 .* at position 2") as failure:
            llm.generate([[1, 2, 7, 3], sound], GREEDY, use_tqdm=False)
    assert failure.value.outputs[1] == alone


@pytest.mark.parametrize("tap", ["layers.0.k_roped", "layers.1.out", "logits"])
def test_a_hook_that_returns_a_nan_is_named(tiny_model, tap):
    def spoil(name, array, positions):
        return np.where((positions == 301).reshape(-1, *[1] * (array.ndim - 1)), np.nan, array)

    with LLM(tiny_model) as llm:
        [cold] = llm.generate([IDS], GREEDY, use_tqdm=False)
        with llm.hook(tap, spoil), pytest.raises(NonFiniteError, match=f"patch of {tap} .* 301") as failure:
            llm.generate([IDS], GREEDY, use_tqdm=False)
        assert failure.value.outputs[0]["token_ids"] == cold["token_ids"][:2]
        assert llm.generate([IDS], GREEDY, use_tqdm=False)[0]["token_ids"] == cold["token_ids"]


def test_a_hook_may_ban_tokens_with_minus_infinity_but_not_all(tiny_model):
    with LLM(tiny_model) as llm:
        with llm.hook("logits", lambda name, array, positions: np.where(np.arange(320) == 9, array, -np.inf)):
            assert llm.generate([[1, 2]], GREEDY, use_tqdm=False)[0]["token_ids"] == [9] * 4
        with llm.hook("logits", lambda name, array, positions: array - np.inf), pytest.raises(NonFiniteError):
            llm.generate([[1, 2]], GREEDY, use_tqdm=False)


def test_the_command_fails_and_a_trace_shows_where_it_begins(tiny_model, tmp_path, cli):
    folder = damaged(tiny_model, tmp_path / "model", "model.layers.1.self_attn.o_proj.weight", torch.nan)
    assert "layer 1 gave a value that is not finite" in cli("run", folder, "--tokens", "1,2", status=2).err
    cli("trace", folder, "--tokens", "1,2,3", "--decode", 1, "-o", tmp_path / "trace.safetensors")
    taps = load_file(tmp_path / "trace.safetensors")
    assert taps["layers.1.attn_out"].isfinite().all()
    assert taps["layers.1.final_out"].isnan().any(dim=1).tolist() == [True] * 3
