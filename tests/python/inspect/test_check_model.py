"""`farspan check MODEL`: transformers, traced under our tap names, agrees unless it is made wrong."""

import functools
import importlib
import json
import shutil

import pytest
import torch
from checkpoints import (
    DEEPSEEK,
    FAMILIES,
    HYBRID,
    REAL_RATES,
    edit_json,
    edit_tensors,
    random_checkpoint,
    random_tokens,
)
from published import quantise, use_published_config, use_published_names
from safetensors.torch import load_file

from farspan._inspect.transformers_trace import trace_transformers
from farspan.cli import main

V3, V32, V4 = DEEPSEEK
TOKENS = random_tokens(43)  # the last group is unfinished
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.fixture(scope="module", autouse=True)
def on_one_thread():
    """PyTorch's threads only slow these small models down."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """RoPE's bases are not the defaults, so that it shows if they are lost."""

    @functools.cache
    def checkpoint(family):
        bases = {"rope_theta": 500.0, **({"compress_rope_theta": 3000.0} if family == V4 else {})}
        return random_checkpoint(family, tmp_path_factory.mktemp(family), **bases)

    return checkpoint


@pytest.fixture
def check(capsys):
    def check(folder, *flags, tokens=TOKENS, status=0):
        given = ["--tokens", ",".join(map(str, tokens))] if tokens else []
        actual = main(["check", str(folder), "--json", "-q", *given, *flags])
        shown = capsys.readouterr()
        assert actual == status, shown
        if status == 2:
            [line] = shown.err.splitlines()
            return line
        report = json.loads(shown.out)
        assert (report["notes"], shown.err) == ([], "")
        return report

    return check


def both_traces(folder, scratch, capsys, pattern="*", **options):
    ours, theirs = scratch / "ours", scratch / "theirs"
    tokens = ",".join(map(str, TOKENS))
    assert main(["trace", str(folder), "--tokens", tokens, "--taps", pattern, "-o", str(ours), "--json"]) == 0
    taps = json.loads(capsys.readouterr().out)["taps"]
    trace_transformers(folder, TOKENS, theirs, taps=taps, hf_overrides=None, start_position=0, **options)
    return ours, theirs


def source_of(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.mark.parametrize("family", FAMILIES | DEEPSEEK | HYBRID)
def test_each_family_agrees(family, checkpoint, check):
    report = check(checkpoint(family))
    assert (report["agree"], report["precision"], report["taps"][-1]["tap"]) == (True, "float32", "logits")


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", V32, V4])
def test_the_two_traces_hold_the_same_tensors(family, checkpoint, tmp_path, capsys):
    pattern = "*,qkv" if family in FAMILIES else "*"
    ours, theirs = map(load_file, both_traces(checkpoint(family), tmp_path, capsys, pattern))
    for trace in ours, theirs:
        trace |= {name: chosen.sort().values for name, chosen in trace.items() if name.endswith("experts")}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)


@pytest.mark.parametrize("options", [{"q_lora_rank": None}, {"rope_interleave": False}], ids=str)
def test_v3s_other_forms(options, check, tmp_path):
    check(random_checkpoint(V3, tmp_path, num_hidden_layers=1, **options))


def test_v4_as_published(check, tmp_path):
    random_checkpoint(V4, tmp_path, **REAL_RATES, rope_parameters=YARN)
    use_published_config(tmp_path)
    use_published_names(tmp_path)
    check(tmp_path, tokens=None)


@pytest.mark.parametrize("family", ["qwen3_5_text", V32, V4])
def test_one_token(family, checkpoint, check):
    check(checkpoint(family), tokens=[7])


@pytest.mark.parametrize("family", ["llama", V32, V4])
def test_the_start_position_and_yarn_reach_transformers(family, checkpoint, check):
    overrides = json.dumps({"rope_scaling": YARN})
    check(checkpoint(family), "--start-position", "1001", "--hf-overrides", overrides, "--decode", "5")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3", {"rope_theta": 70.0, "num_hidden_layers": 1}),
        ("qwen3", {"rope_parameters": {**YARN, "rope_theta": 70.0}}),
        (V4, {"compress_rope_theta": 70.0, "compress_ratios": [0, 0, 0]}),
    ],
    ids=str,
)
def test_an_override_hides_the_files_other_spellings(family, overrides, checkpoint, check):
    check(checkpoint(family), "--hf-overrides", json.dumps(overrides))


def test_later_layers_are_not_loaded(checkpoint, check, tmp_path):
    folder = shutil.copytree(checkpoint(V32), tmp_path / "copy")
    with edit_tensors(folder) as tensors:
        del tensors["model.layers.2.self_attn.o_proj.weight"]
    report = check(folder, "--layer", "1", "--taps", "latent,topk")
    assert [tap["tap"] for tap in report["taps"]] == ["layers.1.latent", "layers.1.topk"]


def swapped_halves(rotate_half):
    return lambda x: -rotate_half(x)


def no_mask(attend):
    return lambda module, q, k, v, mask, **options: attend(module, q, k, v, None, **options)


def worst_keys(select):
    return lambda scores, *arguments, **options: select(-scores, *arguments, **options)


def no_position_bias(compress):
    return lambda kv, gate, bias, *arguments, **options: compress(kv, gate, 0 * bias, *arguments, **options)


def negated_input(forward):
    return lambda self, x: forward(self, -x)


@pytest.mark.parametrize(
    ("family", "op", "fault", "tap"),
    [
        ("llama", "rotate_half", swapped_halves, "layers.0.q_roped"),
        ("qwen2", "Qwen2MLP.forward", negated_input, "layers.0.out"),
        ("qwen3", "eager_attention_forward", no_mask, "layers.0.attn_out"),
        ("qwen3_moe", "Qwen3MoeTopKRouter.forward", negated_input, "layers.0.experts"),
        (V32, "rotate_half", swapped_halves, "layers.0.index_q"),
        (V32, "select_indexer_tokens", worst_keys, "layers.0.topk"),
        (V4, "compress_kv", no_position_bias, "layers.1.compressed"),
        (V4, "DeepseekV4GroupedLinear.forward", negated_input, "layers.0.final_out"),
    ],
)
def test_a_wrong_op_is_blamed_on_its_tap(family, op, fault, tap, checkpoint, check, monkeypatch):
    *path, name = op.split(".")
    owner = functools.reduce(getattr, path, source_of(family))
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    assert check(checkpoint(family), status=1)["first_divergence"]["tap"] == tap


def test_a_sound_run_in_bfloat16_is_not_blamed(checkpoint, tmp_path, capsys):
    traces = both_traces(checkpoint("qwen3"), tmp_path, capsys, dtype="bfloat16", attention="sdpa")
    assert main(["diff", *map(str, traces), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["precision"] == "bfloat16"
    assert report["taps"][-1]["relative_l2"] > 1e-3


def test_a_failure_within_transformers_is_one_line_and_leaves_it_as_it_was(checkpoint, check, monkeypatch):
    def fail(x):
        raise RuntimeError("no kernel\n  for this processor")

    source = source_of("llama")
    rope = source.apply_rotary_pos_emb
    monkeypatch.setattr(source, "rotate_half", fail)
    assert check(checkpoint("llama"), status=2).endswith("RuntimeError: no kernel for this processor")
    assert source.apply_rotary_pos_emb is rope


def test_weights_that_transformers_would_make_up_are_refused(checkpoint, check, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    with edit_tensors(folder) as tensors:
        del tensors["model.layers.0.mlp.up_proj.weight"]  # we stop before it
    line = check(folder, "--taps", "layers.0.v", status=2)
    assert "cannot load" in line
    assert "model.layers.0.mlp.up_proj.weight" in line


def test_fp8_that_transformers_would_misread_is_refused(check, tmp_path):
    floats = random_checkpoint("qwen3", tmp_path / "floats", num_hidden_layers=1, intermediate_size=160)
    assert "FP8 only in whole tiles" in check(quantise(floats, tmp_path / "fp8"), status=2)


def test_a_checkpoints_own_code_is_not_run(checkpoint, check, tmp_path):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "copy")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    with edit_json(folder / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    check(folder)


@pytest.mark.parametrize(
    "overrides",
    [
        '{"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.7}}',
        '{"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": true}}',
    ],
    ids=["attn_factor", "stale quantisation"],
)
def test_keys_that_transformers_reads_otherwise(tiny_model, cli, overrides):
    assert json.loads(cli("check", tiny_model, "--hf-overrides", overrides, "--json").out)["agree"]
