"""`farspan plan`, on configs with no weights and against engines that have them."""

import json
import re
import shutil

import pytest
from safetensors.numpy import load_file

from farspan import LLM, SamplingParams
from farspan.cli import main

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 2,
    "vocab_size": 100,
    "max_position_embeddings": 4096,
}
V4 = {
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "compress_ratios": [0, 4, 128],
    "hidden_size": 128,
    "num_attention_heads": 2,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 128,
    "index_n_heads": 2,
    "index_head_dim": 128,
    "index_topk": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "vocab_size": 100,
    "max_position_embeddings": 2**20,
    "expert_dtype": "fp4",
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}


@pytest.fixture
def folder_of(tmp_path):
    def folder_of(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return folder_of


@pytest.fixture
def plan(capsys):
    def plan(*arguments):
        assert main(["plan", "--json", *map(str, arguments)]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def notes(result):
    return " ".join(result["notes"])


def test_a_dense_model(plan, folder_of):
    result = plan(folder_of(LLAMA), "--context", "2K", "--kv-cache-dtype", "fp8")
    layer = 4 * 64 * 64 + 3 * 64 * 96 + 2 * 64
    assert result["weight_bytes"] == 2 * (2 * layer + 2 * 100 * 64 + 64)
    per_token = 2 * 2 * 68  # layers, heads; 32 codes and a scale, for key and value, rounded up to 4 bytes
    assert (result["kv_bytes_per_token"], result["cache_bytes"]) == (per_token, 2048 * per_token)
    assert result["notes"] == ["The weights fit in memory.", "The cache fits."]


@pytest.mark.parametrize(
    ("option", "value"), [("dtype", "auto"), ("dtype", "float16"), ("quantization", "int8")]
)
def test_the_weights_take_the_memory_that_was_planned(plan, tmp_path, option, value):
    from checkpoints import random_checkpoint  # PyTorch takes seconds to import

    folder = random_checkpoint(
        "qwen3", tmp_path, dtype="bfloat16", hidden_size=256, intermediate_size=256, head_dim=64
    )
    with LLM(folder, **{option: value}) as llm:
        held = llm.info()["weight_bytes"]
    assert plan(folder, f"--{option}", value)["weight_memory"] == pytest.approx(held, rel=0.01)


def test_the_windows_of_v4_stay_bounded_while_its_other_tracks_grow(plan, folder_of):
    assert plan(folder_of(V4))["kv_cache_dtype"] == "16-bit"
    short, long = (
        plan(folder_of(V4), "--context", context, "--kv-cache-dtype", "fp8") for context in ("128K", "1M")
    )
    assert (long["context"], long["kv_cache_dtype"]) == (2**20, "fp8")
    sizes = {(track["name"], track["tokens_per_row"]): track["bytes"] for track in long["tracks"]}
    assert sizes["window", 1] == 3 * 128 * 584
    assert (sizes["compressed", 4], sizes["compressed", 128]) == (2**18 * 584, 2**13 * 584)
    assert sizes["index keys", 4] == 2**18 * 68
    assert sum(sizes.values()) == long["cache_bytes"]
    for few, many in zip(short["tracks"], long["tracks"], strict=True):
        assert many["bytes"] == few["bytes"] * (1 if many["bounded"] else 8)


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v32", "deepseek_v4"])
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_an_engine_does_as_planned(plan, tmp_path, family, kv_cache_dtype):
    from checkpoints import random_checkpoint  # PyTorch takes seconds to import

    folder = random_checkpoint(family, tmp_path, max_position_embeddings=16384)
    flags = [folder, "--context", "16K", "--kv-cache-dtype", kv_cache_dtype]
    tight = plan(*flags, "--kv-memory", "384KiB")
    assert not tight["cache_fits"]
    [advice] = re.findall(r"--kv-memory (\w+)", notes(tight))
    roomy = plan(*flags, "--kv-memory", advice)
    assert roomy["cache_fits"]
    assert roomy["weight_bytes"] == sum(
        one.nbytes for one in load_file(folder / "model.safetensors").values()
    )

    for planned, kv_memory in [(tight, "384KiB"), (roomy, advice)]:
        with LLM(folder, kv_cache_dtype=kv_cache_dtype, kv_memory=kv_memory) as llm:
            info = llm.info()
            for name in ("kv_cache_dtype", "kv_bytes_per_token", "kv_capacity_tokens", "max_model_len"):
                assert planned[name] == info[name], name
            if planned["cache_fits"]:
                llm.stream([1] * 16383, SamplingParams(max_tokens=1)).close()
            else:
                with pytest.raises(ValueError, match="kv_memory"):
                    llm.stream([1] * 16383, SamplingParams(max_tokens=1))


def test_what_no_machine_holds(plan, folder_of):
    """The time to plan grows with the layers, so the terabytes are in the vocabulary and the context."""
    huge = LLAMA | {"num_hidden_layers": 4, "hidden_size": 2**18, "num_attention_heads": 2048}
    huge |= {"vocab_size": 2**24, "max_position_embeddings": 2**21}
    result = plan(folder_of(huge), "--context", "2M", "--kv-memory", "16TiB")
    assert not any(result[name] for name in ("weights_fit", "cache_fits", "both_fit"))
    assert "read from disk" in notes(result)
    assert "cache does not fit in memory" in notes(result)


def test_a_context_past_the_length(plan, folder_of):
    folder = folder_of(LLAMA)
    assert plan(folder)["context"] == 4096
    assert "past" not in notes(plan(folder))
    extended = plan(folder, "--context", 4097)
    assert extended["max_model_len"] == 8192
    assert "YaRN stretches the model's original 4,096 tokens 2 times" in notes(extended)
    assert "more than --max-model-len 1024" in notes(plan(folder, "--context", "2K", "--max-model-len", "1K"))
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}}
    assert "past" not in notes(plan(folder, "--context", "16K", "--hf-overrides", json.dumps(yarn)))


def test_the_table(folder_of, capsys):
    assert main(["plan", str(folder_of(V4)), "--context", "1M", "--kv-cache-dtype", "fp8"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0].endswith("(deepseek_v4), one sequence of 1,048,576 tokens")
    assert "compressed 1 a row per 4 tokens 146.0 MiB" in lines
    assert "window 3 the latest rows 219.0 KiB" in lines


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({}, ["--context", "0"], "--context"),
        ({}, ["--context", "4096M"], "context must be from 1"),
        ({}, ["--kv-cache-dtype", "fp4"], "kv_cache_dtype"),
        ({}, ["--kv-memory", "lots"], "kv_memory"),
        ({"model_type": "mamba"}, [], "mamba"),
        ({"quantization_config": {"quant_method": "awq"}}, [], "awq"),
    ],
)
def test_bad_input(folder_of, capsys, changes, flags, cause):
    assert main(["plan", str(folder_of(LLAMA | changes)), *flags]) == 2
    shown = capsys.readouterr()
    assert (shown.out, shown.err.count("\n")) == ("", 1)
    assert cause in shown.err


def test_the_plan_goes_by_the_weights_where_the_config_misstates_them(plan, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    other = "float32" if config["dtype"] == "bfloat16" else "bfloat16"
    (folder / "config.json").write_text(json.dumps(config | {"dtype": other}))
    planned = plan(folder)
    assert planned["weight_memory"] == plan(tiny_model)["weight_memory"]
    (folder / "model.safetensors").unlink()
    assert plan(folder)["weight_memory"] != planned["weight_memory"]
