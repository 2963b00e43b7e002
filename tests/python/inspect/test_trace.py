"""`llm.trace` and `farspan trace`."""

import json
import os
import re
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from checkpoints import DEEPSEEK, random_checkpoint, random_tokens
from port import read_raw
from safetensors import safe_open
from safetensors.numpy import load_file
from text_models import with_tokenizer

from farspan import LLM, SamplingParams

IDS = random_tokens(21)
TOKENS = ",".join(map(str, IDS))


@pytest.fixture(scope="module", params=["qwen3_moe", *list(DEEPSEEK)[1:]])
def sharded(request, tmp_path_factory):
    """With about one tensor in each shard."""
    return random_checkpoint(request.param, tmp_path_factory.mktemp("sharded"), max_shard_size=100)


@pytest.fixture
def trace(cli, tmp_path):
    def trace(model, *flags):
        cli("trace", model, "--tokens", TOKENS, "-o", tmp_path / "trace", *flags)
        return load_file(tmp_path / "trace")

    return trace


def assert_same(found, expected):
    assert {name: x.tobytes() for name, x in found.items()} == {
        name: x.tobytes() for name, x in expected.items()
    }


def as_bf16(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def test_a_trace_holds_what_hooks_see_however_it_is_run(sharded, trace):
    seen = {
        "token_ids": np.int32(IDS),
        "positions": np.arange(21, dtype=np.int32),
        "requests": np.zeros(21, np.int32),
    }

    def keep(name, array, positions):
        seen[name] = array
        if len(array) < len(IDS):
            seen[f"rows.{name}"] = positions

    with LLM(sharded, dtype="float32") as llm, llm.hook("*", keep):
        llm.logits(IDS)
    for flags in ([], ["--decode", 5], ["--decode", 21], ["--max-num-batched-tokens", 3]):
        assert_same(trace(sharded, *flags), seen)


@pytest.mark.parametrize(
    ("flags", "gone"), [(["--layer", 1], ()), (["--taps", "layers.1.attn_out"], ("mlp", "ffn"))]
)
def test_only_the_shards_that_the_taps_need_are_opened(sharded, trace, cli, tmp_path, flags, gone):
    whole = trace(sharded)
    part = shutil.copytree(sharded, tmp_path / "part")
    shards = json.loads((part / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {
        file
        for name, file in shards.items()
        if "embed" in name
        or "layers.0." in name
        or ("layers.1." in name and not any(word in name for word in gone))
    }
    for file in set(shards.values()) - needed:
        (part / file).unlink()
    found = trace(part, *flags)
    assert {name.split(".")[1] for name in found if name.startswith("layers")} == {"1"}
    assert_same(found, {name: whole[name] for name in found})
    assert (
        "safetensors: the file is missing"
        in cli("trace", part, "--tokens", 1, "-o", tmp_path / "x", status=2).err
    )


def test_a_start_position_turns_queries_and_keys_alike(sharded, trace):
    near, far = trace(sharded), trace(sharded, "--start-position", "1K")
    assert far["positions"].tolist() == list(range(1024, 1045))
    assert np.abs(far["layers.1.q_roped"] - near["layers.1.q_roped"]).max() > 0.5
    np.testing.assert_allclose(far["logits"], near["logits"], atol=5e-3)


def test_rounding_is_carried_through_each_stage(sharded, trace, tmp_path):
    exact, rounded = trace(sharded), trace(sharded, "--round", "bfloat16")
    assert all(np.array_equal(as_bf16(x), x) for x in rounded.values() if x.dtype == np.float32)
    assert not np.array_equal(as_bf16(exact["layers.0.attn_out"]), rounded["layers.0.attn_out"])
    with safe_open(tmp_path / "trace", "numpy") as file:
        assert (
            file.metadata().items()
            >= {"format": "farspan-trace", "version": "1", "precision": "bfloat16"}.items()
        )


def test_a_raw_folder_has_the_stages_and_weights_as_bare_bfloat16(tiny_model, trace, cli, tmp_path):
    taps, weights = trace(tiny_model), load_file(tiny_model / "model.safetensors")
    cli("trace", tiny_model, "--tokens", TOKENS, "-o", tmp_path / "raw", "--format", "raw", "--decode", 2)
    files = {path.stem: read_raw(path).float().numpy() for path in tmp_path.glob("raw/*.bin")}
    lines = "S=21 D=64 Hq=4 Hkv=2 Dh=32 Q_DIM=128 KV_DIM=64 eps=1e-06 theta=10000"
    assert (tmp_path / "raw/shape.txt").read_text().split() == lines.split()
    assert np.fromfile(tmp_path / "raw/token_ids.bin", "<i4").tolist() == [21, *IDS]

    stages = ["x_input", "x_normed", "q_normed", "k_normed", "q_roped", "k_roped", "attn_out", "final_out"]
    expected = {name: taps[f"layers.0.{name}"] for name in stages}
    for name in ["q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm"]:
        expected[f"w_{name}"] = weights[f"model.layers.0.self_attn.{name}.weight"]
    expected["w_input_norm"] = weights["model.layers.0.input_layernorm.weight"]
    assert files.keys() == {*expected, "cos", "sin", "token_ids"}
    for name, values in expected.items():
        assert np.array_equal(files[name], as_bf16(values).ravel()), name
    angles = np.tile(np.outer(range(21), 1e4 ** -np.linspace(0, 1, 16, endpoint=False)), 2).ravel()
    np.testing.assert_allclose([files["cos"], files["sin"]], [np.cos(angles), np.sin(angles)], atol=2**-8)


def test_rows_stand_once_and_by_request_though_requests_are_preempted(tiny_model, tmp_path):
    prompts, params = [IDS[:16], IDS[3:18], IDS[5:]], SamplingParams(temperature=0, max_tokens=30)
    traces = []
    for memory in (None, 5 * 16 * 600):
        with LLM(tiny_model, kvcache_block_size=16, kv_memory=memory) as llm:
            with llm.trace(tmp_path / "trace", taps=["layers.1.out", "logits"]):
                outs = llm.generate(prompts, params, use_tqdm=False)
            assert (llm.stats()["preemptions"] > 0) == (memory is not None)
        traces.append(load_file(tmp_path / "trace"))
    assert_same(*traces)
    own = traces[0]["requests"] == 1
    assert traces[0]["token_ids"][own].tolist() == prompts[1] + outs[1]["token_ids"][:-1]
    assert traces[0]["logits"][own[traces[0]["rows.logits"]]].argmax(1).tolist() == outs[1]["token_ids"]


def test_a_block_that_raises_still_leaves_its_trace(tiny_model, tmp_path):
    with LLM(tiny_model) as llm, pytest.raises(ZeroDivisionError), llm.trace(tmp_path / "trace", "v"):
        llm.hook("layers.1.x_input", lambda *_: 1 / 0)
        llm.logits(IDS)
    assert load_file(tmp_path / "trace").keys() == {"layers.0.v", "token_ids", "positions", "requests"}


def test_every_file_and_a_pipe_are_traced(tiny_model, tmp_path):
    model = with_tokenizer(tiny_model, tmp_path / "model")
    for name in "xy":
        (tmp_path / name).write_text(name * 3)

    def run(*flags):
        command = [sys.executable, "-m", "farspan", "trace", model, "-o", "out", "--taps", "logits", *flags]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run(command, input=b"zzz", cwd=tmp_path, env=environment, capture_output=True)

    run("--file", "x", "y", "--prompt", "Why?").check_returncode()
    text = bytes(load_file(tmp_path / "out")["token_ids"].tolist())
    assert re.fullmatch(rb".*xxx.*yyy.*zzz\n\nWhy\?", text, re.DOTALL)
    assert b"--no-stdin" in run("--tokens", "7").stderr
    run("--tokens", "7", "--no-stdin").check_returncode()


def test_memory_stays_flat(tmp_path):
    model = random_checkpoint("qwen3", tmp_path / "model", vocab_size=16384)
    script = (
        "import sys, farspan.cli; farspan.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    )
    peaks = []
    for length in (256, 2048):
        flags = [
            "--tokens",
            ",".join(["1"] * length),
            "-o",
            tmp_path / "trace",
            "--max-num-batched-tokens",
            "128",
        ]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        status = subprocess.check_output(
            [sys.executable, "-c", script, "trace", model, *flags], env=environment
        )
        peaks.append(1024 * int(status.partition(b"VmHWM:")[2].split()[0]))
    assert peaks[1] - peaks[0] < (tmp_path / "trace").stat().st_size / 8


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "give --prompt, --file or --tokens"),
        (["--prompt", "a"], "no tokenizer.json; if the model has a tokenizer, make it"),
        (["--prompt", "a", "--tokens", 1], "only one of --prompt and --tokens"),
        (["--tokens", 320], "from 0 to 319"),
        (["--tokens", 1, "--layer", 2], "layer must be from 0 to 1, got 2"),
        (["--tokens", 1, "--layer", 0, "--taps", "logits"], "no tap of the chosen layers"),
        (["--tokens", 1, "--layer", 0, "--taps", "out,logits"], "chosen layers matches 'logits'"),
        (["--tokens", 1, "--layer", "0,1", "--taps", "layers.0.out"], "no tap of layer 1 matches"),
        (["--tokens", 1, "--decode", 2], "decode must be from 0 to the number of tokens, 1, got 2"),
        (["--tokens", 1, "--start-position", "2048M"], "start_position must be"),
        (["--tokens", 1, "--round", "int8"], "round must be"),
        (["--tokens", 1, "--format", "raw", "--layer", "0,1"], "one layer"),
        (["--tokens", 1, "--format", "raw"], "cannot be made a folder"),
        (["--tokens", 1, "-o", "."], "not a regular file"),
        (["--tokens", 1, "-o", "no/such/folder"], "No such file"),
    ],
    ids=str,
)
def test_bad_input_leaves_the_output_as_it_was(tiny_model, cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old").write_text("old")
    output = [] if "-o" in flags else ["-o", "old"]
    assert words in cli("trace", tiny_model, *output, *flags, status=2).err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
