"""A verdict of `diff` or `check` is true: "ok" stands only beside values that were compared and agree."""

import json
import shutil

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors, random_checkpoint, random_tokens
from port import read_raw, run_port, write_raw
from safetensors.numpy import load_file, save_file

TOKENS = ",".join(map(str, random_tokens(24)))
VALUES = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float32)


@pytest.fixture
def trace(cli, tiny_model, tmp_path):
    def trace(name, *flags, model=tiny_model):
        cli("trace", model, "--tokens", TOKENS, "-o", tmp_path / name, *flags)
        return tmp_path / name

    return trace


@pytest.fixture
def verdicts(cli):
    """Of each stage, without "layers."."""

    def verdicts(*command, status):
        report = json.loads(cli(*command, "--json", status=status).out)
        assert report["agree"] == (status == 0)
        for tap in report["taps"]:
            assert tap["agrees"] == (tap["verdict"] == "ok")
            assert bool(tap["parts_at"]) == (tap["verdict"] in ("differs", "not finite"))
        return {tap["tap"].removeprefix("layers."): tap["verdict"] for tap in report["taps"]}

    return verdicts


@pytest.fixture
def files(tmp_path):
    def files(a, b):
        save_file(a, tmp_path / "a")
        save_file(b, tmp_path / "b")
        return tmp_path / "a", tmp_path / "b"

    return files


def having(verdict, found):
    return [name for name in found if found[name] == verdict]


def test_a_wrong_theta_is_blamed_on_q_and_on_k_and_all_that_follows_inherits(trace, verdicts, cli):
    a, b = (trace(str(theta), "--hf-overrides", json.dumps({"rope_theta": theta})) for theta in (1e5, 1e4))
    found = verdicts("diff", a, b, status=1)
    assert having("ok", found) == ["0.x_input", "0.x_normed", "0.q_normed", "0.k_normed", "0.v"]
    assert having("differs", found) == ["0.q_roped", "0.k_roped"]
    assert having("inherited", found) == list(found)[7:] and found["logits"] == "inherited"
    table = cli("diff", a, b, status=1).out.partition("\n\n")[0].splitlines()
    marks = ["ok"] * 4 + ["DIFFERS"] * 2 + ["ok"] + ["inherited"] * 4
    assert [row.split()[-1] for row in table[1:-1]] == marks
    assert table[-1].startswith("... and 10 more, all inherited")


@pytest.mark.parametrize(
    ("faults", "blamed", "sound"),
    [
        ("q_normed v", "q_normed v", "k_normed k_roped"),
        ("k_normed k_roped q_roped", "k_normed q_roped", "q_normed v"),
        ("x_normed v", "x_normed", ""),
        ("q_roped index_k", "q_roped index_k", "q_normed latent index_q"),
        ("latent compressed", "latent compressed", "q_normed q_roped index_q index_k"),
    ],
)
def test_a_fault_excuses_only_what_follows_from_it(files, verdicts, faults, blamed, sound):
    stages = ["x_input", *faults.split(), *sound.split(), "attn_out"]
    a = {f"layers.2.{stage}": VALUES for stage in stages}
    found = verdicts(
        "diff", *files(a, a | {f"layers.2.{f}": VALUES * 1.01 for f in faults.split()}), status=1
    )
    assert having("differs", found) == [f"2.{stage}" for stage in blamed.split()]
    assert having("ok", found) == [f"2.{stage}" for stage in ["x_input", *sound.split()]]
    assert found["2.attn_out"] == "inherited"


def test_the_rounding_of_q_does_not_excuse_k(files, verdicts):
    a = {"layers.0.q_normed": VALUES, "layers.0.k_normed": VALUES}
    b = {"layers.0.q_normed": VALUES * 1.01, "layers.0.k_normed": VALUES * 1.03}
    found = verdicts("diff", *files(a, b), "--precision", "bfloat16", status=1)
    assert list(found.values()) == ["ok", "differs"]


def test_in_raw_folders_a_wrong_weight_or_table_is_the_fault(trace, verdicts, tmp_path):
    reference = trace("raw", "--format", "raw")
    found = verdicts("diff", reference, run_port(reference, tmp_path / "theta", "theta in table"), status=1)
    assert having("differs", found) == ["0.cos", "0.sin"]
    assert having("inherited", found) == ["0.q_roped", "0.k_roped", "0.attn_out", "0.final_out"]

    other = shutil.copytree(reference, tmp_path / "other")
    write_raw(other / "w_k_proj.bin", read_raw(other / "w_k_proj.bin").flip(0))
    found = verdicts("diff", reference, run_port(other, tmp_path / "port"), status=1)
    assert having("differs", found) == ["w_k_proj"]
    assert having("inherited", found) == ["0.k_normed", "0.k_roped", "0.attn_out", "0.final_out"]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_run_that_is_not_finite_is_traced_and_its_first_such_stage_named(trace, verdicts, tmp_path, value):
    model = random_checkpoint("qwen3", tmp_path / "model")
    with edit_tensors(model) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"][3, 5] = value
    whole, stepped = trace("whole", model=model), trace("stepped", "--decode", 3, model=model)
    assert np.isnan(load_file(stepped)["logits"]).all()
    for command in (["diff", whole, stepped], ["check", model, "--tokens", TOKENS]):
        found = verdicts(*command, status=1)
        assert list(found.values()) == ["ok"] * 9 + ["not finite"] + ["inherited"] * 11
        assert found["0.out"] == "not finite"
    found = verdicts("check", trace("raw", "--format", "raw", "--layer", 1, model=model), status=1)
    assert (having("differs", found), having("ok", found)) == (["1.x_input"], ["1.cos", "1.sin"])


@pytest.mark.parametrize(
    ("name", "fill", "rows", "verdict"),
    [
        ("logits", np.nan, 1, "not finite"),
        ("logits", -np.inf, 1, "ok"),
        ("logits", -np.inf, 6, "not finite"),
        ("lse", -np.inf, 1, "ok"),
        ("cache", np.nan, 1, "unclear"),
        ("cache", np.nan, 6, "not finite"),
        ("layers.0.out", 0, 6, "unclear"),
    ],
)
def test_values_that_say_nothing_on_both_sides(files, verdicts, name, fill, rows, verdict):
    tensors = {name: np.where(np.arange(6)[:, None] < rows, np.float32(fill), VALUES)}
    found = verdicts("diff", *files(tensors, tensors), status=int(verdict == "not finite"))
    assert list(found.values()) == [verdict]


def test_an_error_that_creeps_up_within_each_allowance_is_not_ok(files, verdicts, cli):
    errors = {f"layers.{layer}.out": error for layer, error in enumerate([0.02, 0.06, 0.18, 0.4])}
    pair = files(
        dict.fromkeys(errors, VALUES), {name: VALUES * (1 - error) for name, error in errors.items()}
    )
    command = ["diff", *pair, "--precision", "bfloat16"]
    assert list(verdicts(*command, status=0).values()) == ["ok", "ok", "unclear", "unclear"]
    assert "but 2 of 4 compared stages cannot be judged, first layers.2.out." in cli(*command).out


def test_inputs_alone_are_no_agreement(files, trace, cli, tmp_path):
    given = {"layers.0.x_input": VALUES}
    reference = given | {"layers.0.out": VALUES, "logits": VALUES}
    misnamed = files(reference, given | {"layer0.out": VALUES})
    assert "no stage in common but inputs" in cli("diff", *misnamed, status=2).err
    assert "Another 2 could not be compared." in cli("diff", *files(reference, given)).out

    raw = trace("raw", "--format", "raw", "--layer", 1)
    port = shutil.copytree(
        raw, tmp_path / "port", ignore=shutil.ignore_patterns("*ed.bin", "*out.bin", "???.bin")
    )
    assert "in layer 1 but inputs" in cli("diff", raw, port, "--partial", status=2).err
    assert "has layer=1" in cli("diff", raw, raw, "--layer", 0, status=2).err


def test_only_choices_may_come_in_another_order(files, verdicts):
    ids = np.array([[5, 6, 7]], np.int64)
    a = dict.fromkeys(["indices", "input_ids"], ids)
    found = verdicts("diff", *files(a, dict.fromkeys(a, ids[:, ::-1].copy())), status=1)
    assert found == {"indices": "ok", "input_ids": "differs"}


def test_a_tensor_that_cannot_be_read_is_named(files, cli):
    tensors = {"logits": VALUES, "hidden": VALUES.astype(np.float64)}
    assert "/b: hidden" in cli("diff", *files(tensors, tensors)).out


def test_a_check_that_could_not_have_failed_is_unclear(tiny_model, trace, verdicts, cli, tmp_path):
    cli("trace", tiny_model, "--tokens", 5, "--format", "raw", "-o", tmp_path / "one")
    found = verdicts("check", run_port(tmp_path / "one", tmp_path / "port", "interleaved"), status=0)
    assert having("unclear", found) == ["0.cos", "0.sin", "0.q_roped", "0.k_roped", "0.attn_out"]

    zeros = trace("zeros", "--format", "raw")
    write_raw(zeros / "x_input.bin", torch.zeros(24, 64))
    assert set(verdicts("check", run_port(zeros, tmp_path / "idle"), status=0).values()) == {"unclear"}
