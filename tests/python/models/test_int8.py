"""`quantization="int8"` and `kv_cache_dtype="int8"`. test_accuracy.py has them on real weights."""

import json

import numpy as np
import pytest
from checkpoints import logits_of, random_checkpoint, random_tokens, relative_errors
from published import twins

from farspan import LLM, SamplingParams

IDS = random_tokens(200)
BOTH = {"quantization": "int8", "kv_cache_dtype": "int8"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"hidden_size": 320, "head_dim": 128, "intermediate_size": 448}
    return random_checkpoint("qwen3", tmp_path_factory.mktemp("wide"), dtype="bfloat16", **sizes)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantization": "int8"}, {"kv_cache_dtype": "int8"}, BOTH], ids=str)
@pytest.mark.parametrize("size", [1, 2])
def test_each_stays_near_float32(model, options, size):
    logits = logits_of(model, IDS, tensor_parallel_size=size, **options)
    assert 2e-3 < np.median(relative_errors(logits, logits_of(model, IDS, dtype="float32"))) < 7e-2


def test_each_format_takes_its_bits(model):
    def sizes(**options):
        with LLM(model, **options) as llm:
            info = llm.info()
        return info["kv_cache_dtype"], np.array([info["weight_bytes"], info["kv_bytes_per_token"]])

    _, floats = sizes(dtype="float32")
    for options, name, bits in [({"dtype": "float16"}, "16-bit", 16), ({}, "12-bit", 12), (BOTH, "int8", 8)]:
        found, held = sizes(**options)
        assert found == name
        assert ((bits <= 32 * held / floats) & (32 * held / floats <= bits + 0.5)).all()


@pytest.mark.parametrize("family", ["deepseek_v32", "deepseek_v4"])
def test_deepseek_takes_int8_weights_but_has_its_own_cache(family, tmp_path):
    for folder in twins(family, tmp_path, {}):
        errors = relative_errors(logits_of(folder, IDS, quantization="int8"), logits_of(folder, IDS))
        assert 0 < np.median(errors[:8]) < 0.1
    with pytest.raises(ValueError, match=f"{family} has not; use 'fp8'"):
        LLM(folder, kv_cache_dtype="int8")


@pytest.mark.parametrize("name", BOTH)
def test_what_cannot_round_refuses(model, name):
    with pytest.raises(ValueError, match=f"{name}.*float32"):
        LLM(model, dtype="float32", **{name: "int8"})
    with pytest.raises(ValueError, match=f"{name}.*only on the CPU"):
        LLM(model, device="cuda", **{name: "int8"})


def test_no_format_finds_the_pages_of_another(model, tmp_path):
    def cached(options):
        with LLM(model, kv_dir=tmp_path, **options) as llm:
            return llm.generate([IDS], SamplingParams(max_tokens=1), use_tqdm=False)[0]["cached_tokens"]

    formats = [{}, {"dtype": "float16"}, {"quantization": "int8"}, {"kv_cache_dtype": "int8"}, BOTH]
    assert list(map(cached, formats * 2)) == [0] * 5 + [128] * 5


def test_diff_allows_for_each_formats_rounding(model, cli, tmp_path):
    flags = {
        "exact": ["--dtype", "float32"],
        "12-bit": ["--dtype", "auto"],
        "int8": ["--quantization", "int8"],
    }
    for name, own in flags.items():
        cli("trace", model, "--tokens", ",".join(map(str, IDS[:40])), "-o", tmp_path / name, *own)
    for name in ("12-bit", "int8"):
        assert json.loads(cli("diff", tmp_path / "exact", tmp_path / name, "--json").out)["precision"] == name
    cli("diff", tmp_path / "exact", tmp_path / "int8", "--precision", "12-bit", status=1)


@pytest.mark.parametrize(("dtype", "precision"), [("bfloat16", "12-bit"), ("float16", "16-bit")])
def test_a_trace_is_as_coarse_as_its_weights_beside_a_wider_cache(dtype, precision, cli, tmp_path):
    latent = random_checkpoint("deepseek_v32", tmp_path / "model", dtype="bfloat16")
    trace = tmp_path / "trace"
    cli("trace", latent, "--tokens", "1,2,3", "--dtype", dtype, "-o", trace)
    assert json.loads(cli("diff", trace, trace, "--json").out)["precision"] == precision


def test_experts_and_finer_checkpoints_keep_16_bits_unless_bfloat16_is_asked_for(tiny_model, tmp_path):
    experts = random_checkpoint("qwen3_moe", tmp_path, dtype="bfloat16")
    for folder, cache in [(experts, "16-bit"), (tiny_model, "12-bit")]:
        with (
            LLM(folder) as auto,
            LLM(folder, dtype="float16") as wide,
            LLM(folder, dtype="bfloat16") as narrow,
        ):
            assert auto.info()["weight_bytes"] == wide.info()["weight_bytes"] > narrow.info()["weight_bytes"]
            assert (auto.info()["kv_cache_dtype"], narrow.info()["kv_cache_dtype"]) == (cache, "12-bit")
            assert np.median(relative_errors(narrow.logits(IDS), wide.logits(IDS))) < 3e-3
