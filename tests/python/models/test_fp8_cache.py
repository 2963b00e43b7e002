"""kv_cache_dtype="fp8" rounds where and as DeepSeek's code does: transformers is patched to do the same."""

import numpy as np
import pytest
import torch
from checkpoints import CSA, HCA, WINDOW, logits_of, random_checkpoint, random_tokens, relative_errors
from published import fp4_values, nearest_fp4, power_of_two_above, quantise
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

from bench.accuracy import oracle_logits
from farspan import LLM

ROPE = 64
_LATENT = {"kv_lora_rank": 256, "qk_rope_head_dim": ROPE}
_ENTRIES = {"head_dim": 256, "partial_rotary_factor": 0.25, "index_head_dim": 128, "mlp_layer_types": ["moe"]}


def q8(x, group):
    groups = x.unflatten(-1, (-1, group))
    scales = power_of_two_above(groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448)
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def q4(x):
    groups = x.unflatten(-1, (-1, 32))
    scales = power_of_two_above(groups.abs().amax(-1, keepdim=True).clamp(min=6 * 2.0**-126) / 6)
    return (fp4_values(nearest_fp4(groups / scales)) * scales).flatten(-2)


def hadamard(x):
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return x @ matrix * len(matrix) ** -0.5


def bf16(x):
    return x.bfloat16().float()


def change_arguments(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *given, **options: original(*change(*given), **options))


def round_latents(patch, attention):
    change_arguments(patch, attention, "expand_kv", lambda self, c, rope: (self, q8(c, 128), bf16(rope)))


def patch_qwen3(patch):
    def round_both(q, k, v):
        return q, q8(k, k.shape[-1]), q8(v, v.shape[-1])

    change_arguments(patch, torch.nn.functional, "scaled_dot_product_attention", round_both)


def patch_v3(patch):
    round_latents(patch, v3.DeepseekV3Attention)


def patch_v32(patch):
    round_latents(patch, v32.DeepseekV32Attention)

    def round_index(q, k):
        if q.shape[2:] != (24, 128):  # the indexer alone multiplies [1, T, heads, 128] by [1, 1, 128, T]
            return q, k
        return q8(hadamard(q), 128), q8(hadamard(k.mT), 128).mT

    change_arguments(patch, torch, "matmul", round_index)


def patch_v4(patch):
    def round_entries(module, q, entries, _, mask):
        entries = torch.cat([q8(entries[..., :-ROPE], 64), bf16(entries[..., -ROPE:])], -1)
        return module, q, entries, entries, mask

    def round_index(self, q, keys, x):
        return self, q4(hadamard(q)), q4(hadamard(keys)), x

    change_arguments(patch, v4, "eager_attention_forward", round_entries)
    change_arguments(patch, v4.DeepseekV4IndexerScorer, "forward", round_index)


@pytest.mark.parametrize(
    ("family", "options", "patch"),
    [
        ("qwen3", {}, patch_qwen3),
        ("deepseek_v3", _LATENT, patch_v3),
        ("deepseek_v32", {**_LATENT, "index_head_dim": 128}, patch_v32),
        *(("deepseek_v4", {**_ENTRIES, "layer_types": [kind]}, patch_v4) for kind in (WINDOW, CSA, HCA)),
    ],
    ids=["qwen3", "v3", "v32", "v4-window", "v4-csa", "v4-hca"],
)
def test_rounding(family, options, patch, tmp_path, monkeypatch):
    """A value within float32's noise of a tie may round either way. With one layer that moves little."""
    folder, ids = random_checkpoint(family, tmp_path, num_hidden_layers=1, **options), random_tokens(200)
    ours = logits_of(folder, ids, dtype="float32", kv_cache_dtype="fp8")
    assert np.median(relative_errors(ours, oracle_logits(folder, ids).numpy())) > 1e-2
    patch(monkeypatch)
    errors = relative_errors(ours, oracle_logits(folder, ids).numpy())
    assert np.median(errors) < 1e-4
    assert np.quantile(errors, 0.98) < 2e-3


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "deepseek_v32", "deepseek_v4"])
def test_it_is_never_the_default(family, tmp_path):
    def cache_of(folder, **options):
        with LLM(folder, **options) as llm:
            return llm.info()["kv_cache_dtype"]

    floats = random_checkpoint(family, tmp_path / "floats")
    quantised = quantise(floats, tmp_path / "quantised")
    assert cache_of(floats) == ("12-bit" if family == "qwen3" else "16-bit")
    assert cache_of(quantised) == ("12-bit" if family == "qwen3" else "16-bit")
    assert cache_of(quantised, kv_cache_dtype="float16") == "16-bit"
    assert cache_of(quantised, dtype="float32") == "float32"
    assert cache_of(floats, kv_cache_dtype="fp8") == "fp8"


def test_chunks_change_no_bit_of_a_gqa_model(tiny_model):
    ids = random_tokens(150)
    whole = logits_of(tiny_model, ids, kv_cache_dtype="fp8")
    for chunk in (1, 7):
        chunked = logits_of(tiny_model, ids, kv_cache_dtype="fp8", max_num_batched_tokens=chunk)
        assert np.array_equal(chunked, whole)
