"""`farspan diff` on traces."""

import json

import numpy as np
import pytest
import torch
from checkpoints import DEEPSEEK, random_checkpoint, random_tokens
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from farspan import LLM
from farspan._inspect.transformers_trace import trace_transformers

IDS = random_tokens(40)


def record(model, path, ids=IDS, patches=(), **options):
    with LLM(model, **{"dtype": "float32", **options}) as llm:
        for tap, patch in dict(patches).items():
            llm.hook(tap, lambda name, x, positions, patch=patch: patch(x))
        with llm.trace(path):
            llm.logits(ids)
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_checkpoint("deepseek_v32", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reference(model):
    return record(model, model / "trace")


@pytest.fixture
def diff(cli, reference, tmp_path):
    """Against the reference, of a file or of tensors as a port would save them."""

    def diff(other, *flags, status, metadata=None):
        if isinstance(other, dict):
            save_file({name: x.contiguous() for name, x in other.items()}, tmp_path / "other", metadata)
            other = tmp_path / "other"
        shown = cli("diff", reference, other, "--json", *flags, status=status)
        return shown.err if status == 2 else json.loads(shown.out)

    return diff


def test_the_figures_are_as_defined(diff, reference):
    tensors = load_file(reference)
    a = tensors["layers.1.q_roped"].double()
    b = tensors["layers.1.q_roped"] = tensors["layers.1.q_roped"].clone()
    b[17, 2, 5] += 0.25
    b[30, 1] *= 1.001
    tensors["layers.2.out"][3, :2] = torch.nan
    tensors["layers.2.experts"][:5, 0] = 99
    report = diff(tensors, status=1)
    taps = {tap["tap"]: tap for tap in report["taps"]}
    with LLM(reference.parent) as llm:
        assert list(taps) == llm.taps()
    place = {"request": 0, "position": 17, "token_id": IDS[17], "head": 2}
    assert report["first_divergence"] == {"tap": "layers.1.q_roped", **place, "cause": None}
    found, error = taps["layers.1.q_roped"], (b - a).abs()
    assert found["max_error_at"] == {**place, "channel": 5}
    expected = [error.norm() / a.norm(), error.max(), error.max() / a.abs().max(), error.mean()]
    np.testing.assert_allclose(
        [found[key] for key in ("relative_l2", "max_error", "error_over_peak", "mean_error")],
        expected,
        rtol=1e-6,
    )
    assert (taps["layers.2.out"]["nans"], taps["layers.2.out"]["agrees"]) == ([0, 2], False)
    assert taps["layers.2.experts"]["overlap"] == pytest.approx(115 / 120)


@pytest.mark.parametrize(
    ("tap", "patch"),
    [
        ("layers.0.x_normed", lambda x: x * 1.001),
        ("layers.1.latent", lambda x: np.roll(x, 1, axis=0)),
        ("layers.2.attn_out", lambda x: x * 1.002),
        ("layers.1.topk", lambda x: np.minimum(x, 3)),
        ("layers.2.experts", lambda x: (x + 1) % 12),
    ],
)
def test_the_first_tap_that_parts_is_named(diff, model, tmp_path, tap, patch):
    assert (
        diff(record(model, tmp_path / "patched", patches={tap: patch}), status=1)["first_divergence"]["tap"]
        == tap
    )


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", *DEEPSEEK])
def test_sound_runs_in_lower_precision_are_not_blamed(family, cli, tmp_path):
    model, ids = random_checkpoint(family, tmp_path / "model"), random_tokens(150)
    exact, other = record(model, tmp_path / "exact", ids), tmp_path / "other"
    for flags in (
        ["--round", "bfloat16"],
        ["--round", "float16"],
        ["--dtype", "auto"],
        ["--kv-cache-dtype", "fp8"],
    ):
        cli("trace", model, "--tokens", ",".join(map(str, ids)), "-o", other, *flags)
        cli("diff", exact, other)
    cli("diff", exact, other, "--precision", "float32", status=1)
    with LLM(model) as llm:
        taps = llm.taps()
    trace_transformers(model, ids, other, taps=taps, hf_overrides=None, start_position=0, dtype="bfloat16")
    cli("diff", exact, other)


@pytest.mark.slow
def test_on_trained_weights_bfloat16_is_not_blamed_but_a_late_fault_in_it_is(real_model, cli, tmp_path):
    with LLM(real_model) as llm:
        ids, taps = (
            llm.tokenizer.encode("Boats wait in the harbour until the fog has lifted, and then they sail."),
            llm.taps(),
        )
    exact, other = record(real_model, tmp_path / "exact", ids), tmp_path / "other"
    trace_transformers(
        real_model, ids, other, taps=taps, hf_overrides=None, start_position=0, dtype="bfloat16"
    )
    cli("diff", exact, other)
    faulty = record(
        real_model, tmp_path / "faulty", ids, {"layers.20.k_roped": lambda k: np.roll(k, 1, axis=0)}
    )
    assert "First divergence: layers.20.k_roped" in cli("diff", other, faulty, status=1).out


@pytest.mark.parametrize(
    ("tap", "factor"), [("layers.0.attn_out", 0), ("layers.0.attn_out", 0.8), ("layers.1.out", 0.7)]
)
def test_ties_do_not_hide_a_fault_that_follows_them(diff, model, cli, tmp_path, tap, factor):
    cli(
        "trace", model, "--tokens", ",".join(map(str, IDS)), "-o", tmp_path / "rounded", "--round", "bfloat16"
    )
    tensors = load_file(tmp_path / "rounded")
    tensors["layers.0.topk"][20, 0] = -1
    assert "choices differ at layers.0.topk" in diff(tensors, status=0)["notes"][0]
    assert diff(tensors | {tap: tensors[tap] * factor}, status=1)["first_divergence"]["tap"] == tap


def test_what_else_ports_put_in_their_files(diff, reference):
    port = {"logits": load_file(reference)["logits"][-1], "attention_mask": torch.ones(40, dtype=torch.bool)}
    report = diff(port, status=0, metadata={"precision": "fp32"})
    assert report["notes"][-1] == "compared only on the rows that both have: logits (1 of 40)"
    assert diff(port | {"logits": -port["logits"]}, status=1)["first_divergence"]["position"] == 39


def test_a_kernels_result_must_be_whole_and_its_choices_exact(cli, tmp_path):
    expected = {"out": torch.ones(2, 3), "indices": torch.arange(8000).view(8, -1)}
    save_file(
        expected, tmp_path / "a", {"format": "farspan-vectors", "version": "1", "precision": "bfloat16"}
    )
    save_file({"indices": expected["indices"].clamp(max=7998)}, tmp_path / "b")
    assert "out is missing" in cli("diff", tmp_path / "a", tmp_path / "b", status=2).err
    cli("diff", tmp_path / "a", tmp_path / "b", "--partial", status=1)


@pytest.mark.parametrize("widened", [False, True])
def test_a_ports_own_file_needs_only_the_names(diff, reference, widened):
    tensors = load_file(reference)
    rounded = {name: tensors[name].bfloat16() for name in ("layers.0.x_normed", "layers.0.q_roped", "logits")}
    port = {name: (x.float() if widened else x).flatten(1)[None] for name, x in rounded.items()}
    report = diff(
        port | {"layers.0.topk": tensors["layers.0.topk"].flip(1).long(), "extra": torch.ones(1)}, status=0
    )
    assert (report["precision"], len(report["taps"])) == ("bfloat16", 4)
    assert "missing from" in report["notes"][0] and "layers.0.x_input" in report["notes"][0]
    assert report["notes"][1].endswith("not compared: extra")


def test_taps_that_have_some_rows_are_compared_on_those(diff, model, tmp_path):
    with LLM(model, dtype="float32") as llm, llm.hook("logits", lambda name, x, at: x + (at == 38)[:, None]):
        with llm.trace(tmp_path / "last", "logits"):
            llm.logits(IDS, last=3)
        assert diff(tmp_path / "last", status=1)["first_divergence"]["position"] == 38


def test_a_raw_folder_meets_its_own_layer_of_a_trace(tiny_model, cli, tmp_path):
    whole, raw = record(tiny_model, tmp_path / "whole"), tmp_path / "raw"
    cli("trace", tiny_model, "--tokens", ",".join(map(str, IDS)), "-o", raw, "--format", "raw", "--layer", 1)
    for pair in ([whole, raw], [raw, whole]):
        report = json.loads(cli("diff", *pair, "--json").out)
        assert (report["taps"][0]["tap"], len(report["taps"]), report["notes"]) == ("layers.1.x_input", 8, [])
    (raw / "shape.txt").write_text((raw / "shape.txt").read_text().replace("layer=1", ""))
    cli("diff", whole, raw, status=1)
    cli("diff", whole, raw, "--layer", 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t: {"token_ids": t["token_ids"].flip(0)}, "the tokens differ: at index 0"),
        (lambda t: {"token_ids": t["token_ids"][1:]}, "has 40, and"),
        (lambda t: {"logits": t["logits"][:, 1:]}, "logits differs in shape"),
        (lambda t: {"logits": t["logits"][1:]}, "logits differs in shape"),
        (lambda t: {"layers.0.q_roped": t["layers.0.q_roped"].transpose(0, 1)[None]}, "[1, 4, 40, 32]"),
        (lambda t: {"layers.0.topk": t["layers.0.topk"].float()}, "shape or kind"),
        (lambda t: {"logits": t["logits"].double()}, "logits is F64"),
        (lambda t: {"other": t["logits"]}, "no stage in common"),
        (
            lambda t: {
                "logits": t["logits"][:1],
                "rows.logits": torch.tensor([40]),
                "token_ids": t["token_ids"],
            },
            "rows.logits must",
        ),
    ],
)
def test_dumps_that_cannot_be_compared(diff, reference, change, words):
    assert words in diff(change(load_file(reference)), status=2)


def test_files_that_cannot_be_read(diff, reference, tmp_path):
    assert "the file is missing" in diff(tmp_path / "nothing", status=2)
    assert "shape.txt: the file is missing" in diff(tmp_path, status=2)
    (tmp_path / "cut").write_bytes(reference.read_bytes()[:-1])
    assert "cut off" in diff(tmp_path / "cut", status=2)
    with safe_open(reference, "torch") as file:
        assert "up to version 1" in diff(
            load_file(reference), metadata=file.metadata() | {"version": "2"}, status=2
        )
