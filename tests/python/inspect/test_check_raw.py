"""Raw folders: planted faults are blamed on their own stage, and sound ports are not."""

import json
import shutil

import pytest
import torch
from checkpoints import random_checkpoint, random_tokens
from port import read_raw, run_port, write_raw

from farspan.cli import main

# The stages to blame, and words of the cause.
FAULTS = {
    "no input norm": ("x_normed", "input norm is missing"),
    "eps": ("x_normed", "eps is about 0.001"),
    "1 + weight": ("x_normed", "1 + weight"),
    "no q norm": ("q_normed", "q norm is missing"),
    "no k norm": ("k_normed", "k norm is missing"),
    "norms swapped": ("k_normed", "swapped"),
    "q transposed": ("q_normed", "w_q_proj is read transposed"),
    "interleaved": ("q_roped k_roped", "interleaved"),
    "sin flipped": ("q_roped k_roped", "wrong way"),
    "k not roped": ("k_roped", "not applied"),
    "theta in rope": ("q_roped k_roped", "theta is about 1000000,"),
    "theta in table": ("cos sin", "theta is about 1000000,"),
    "position in rope": ("q_roped k_roped", "position is off by +1"),
    "position in table": ("cos sin", "position is off by +1"),
    "no mask": ("attn_out", "causal mask is missing"),
    "mask off by one": ("attn_out", "sees the next"),
    "no scale": ("attn_out", "scale of the scores is about"),
    "heads in turn": ("attn_out", "h % Hkv"),
    "v transposed": ("attn_out", "w_v_proj is read transposed"),
    "no residual": ("final_out", "residual is not added"),
    "normed residual": ("final_out", "residual is x_normed"),
    "o transposed": ("final_out", "w_o_proj is read transposed"),
    "not waited for": ("final_out", "all zeros"),
    "rope in place": ("q_normed", "overwritten in place"),
    "residual in place": ("x_input", "overwritten in place: it holds final_out"),
    "norm in place": ("x_input", "overwritten in place: it holds x_normed"),
    "heads first": ("k_normed", "[heads, S, Dh]"),
}


def trace_raw(model, folder, length, *flags):
    tokens = ",".join(map(str, random_tokens(length)))
    assert (
        main(["trace", str(model), "-q", "--tokens", tokens, "-o", str(folder), "--format", "raw", *flags])
        == 0
    )
    return folder


@pytest.fixture(scope="module", params=[6, 200])
def reference(request, tiny_model, tmp_path_factory):
    return trace_raw(tiny_model, tmp_path_factory.mktemp("raw"), request.param)


@pytest.fixture
def folder(tiny_model, tmp_path):
    return trace_raw(tiny_model, tmp_path / "raw", 6)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_blamed_alone_and_named(reference, fault, cli, tmp_path):
    stages, cause = FAULTS[fault]
    port = run_port(reference, tmp_path / "port", fault)
    report = json.loads(cli("check", port, "--json", status=1).out)
    blamed = [tap for tap in report["taps"] if not tap["agrees"]]
    assert [tap["tap"] for tap in blamed] == [f"layers.0.{stage}" for stage in stages.split()]
    assert all(cause in tap["cause"] for tap in blamed)
    compared = json.loads(cli("diff", reference, port, "--json", status=1).out)
    assert compared["first_divergence"]["tap"] == report["first_divergence"]["tap"]


def test_a_fault_of_one_head_is_placed(reference, cli, tmp_path):
    port = run_port(reference, tmp_path / "port", "one head")
    for command in (["check", port], ["diff", reference, port]):
        shown = cli(*command, status=1).out
        assert "First divergence: layers.0.attn_out, at position 4, head 2," in shown
        assert "cause" not in shown


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", []),
        ("qwen3", ["--round", "bfloat16", "--decode", "3"]),
        ("qwen3", ["--layer", "1", "--start-position", "100000"]),
        ("qwen2", []),
        ("llama", ["--dtype", "auto"]),
    ],
    ids=str,
)
def test_a_sound_port_is_not_blamed(family, flags, cli, tmp_path):
    reference = trace_raw(random_checkpoint(family, tmp_path / "model"), tmp_path / "raw", 300, *flags)
    port = run_port(reference, tmp_path / "port")
    for command in (["check", reference], ["check", port], ["diff", reference, port]):
        assert json.loads(cli(*command, "--json").out)["first_divergence"] is None


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["0", "3"])
def test_on_trained_weights_a_sound_port_passes_and_a_faulty_one_does_not(real_model, layer, cli, tmp_path):
    cli(
        "trace",
        real_model,
        "--prompt",
        run_port.__doc__ * 3,
        "-o",
        tmp_path / "raw",
        "--format",
        "raw",
        "--layer",
        layer,
    )
    for fault in (None, "interleaved", "mask off by one"):
        port = run_port(tmp_path / "raw", tmp_path / str(fault), fault)
        for command in (["check", port], ["diff", tmp_path / "raw", port]):
            first = json.loads(cli(*command, "--json", status=int(bool(fault))).out)["first_divergence"]
            assert not fault or first["tap"] == f"layers.{layer}.{FAULTS[fault][0].split()[0]}"


def test_a_scaled_rope_is_taken_from_the_table(tiny_model, cli, tmp_path):
    yarn = {"rope_scaling": {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}}
    folder = trace_raw(tiny_model, tmp_path, 50, "--hf-overrides", json.dumps(yarn))
    assert "rope=scaled" in cli("check", folder).out
    for broken in (torch.nan, 0):
        write_raw(folder / "cos.bin", torch.full([50, 32], broken))
        assert "First divergence: layers.0.cos" in cli("check", folder, status=1).out
    (folder / "cos.bin").unlink()
    cli("trace", tiny_model, "--tokens", 1, "-o", folder, "--format", "raw")
    assert "rope=scaled" not in cli("check", folder).out


def test_a_port_may_start_at_another_position(tiny_model, cli, tmp_path):
    folder = trace_raw(tiny_model, tmp_path, 6, "--start-position", "700")
    (folder / "shape.txt").write_text((folder / "shape.txt").read_text().replace("start=700", ""))
    assert "position is off by +700" in cli("check", folder, status=1).out
    cli("check", folder, "--start-position", 700)


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_shape_txt_as_editors_save_it(folder, cli, line_end):
    clean = cli("check", folder, "--json").out
    lines = (folder / "shape.txt").read_text().replace("10000", "1.0E+4").split()
    edited = line_end.join(
        ["\ufeff# a layer", "", *(f"\t{line.replace('=', ' = ')}  " for line in lines[::-1]), "note=x"]
    )
    (folder / "shape.txt").write_bytes(edited.encode())
    assert cli("check", folder, "--json").out == clean


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("Hq=4\n", "", "the line Hq= is missing"),
        ("S=6", "S=six", "S must be a number from 1 to 16777216, got 'six'"),
        ("S=6", "S=6.5", "a whole number"),
        ("S=6", "S=6\nS=7", "S is both 6 and 7"),
        ("S=6", "S 6", "expected lines like S=6"),
        ("S=6", "S=7", "x_input.bin: the file has the wrong size: 768 bytes, but shape.txt implies 896"),
        ("S=6", "S=3", "is it float32?"),
        ("Hkv=2", "Hkv=3", "a divisor of Hq"),
        ("KV_DIM=64", "KV_DIM=128", "KV_DIM must be Hkv * Dh, 64, got 128"),
        ("S=6", "S=6\nversion=2", "version must be at most 1"),
    ],
)
def test_a_bad_shape_txt(folder, cli, old, new, words):
    (folder / "shape.txt").write_text((folder / "shape.txt").read_text().replace(old, new))
    assert words in cli("check", folder, status=2).err


def test_a_missing_stage_is_named(folder, cli, tmp_path):
    port = shutil.copytree(folder, tmp_path / "port")
    (port / "k_roped.bin").unlink()
    for command in (["check", port], ["diff", folder, port]):
        assert "k_roped.bin is missing" in cli(*command, status=2).err
        assert "k_roped" in cli(*command, "--partial").out.partition("Note:")[2]
    (folder / "w_k_norm.bin").unlink()
    assert "w_k_norm.bin is missing" in cli("check", folder, status=2).err


def test_differing_tokens_are_named(folder, cli, tmp_path):
    port = shutil.copytree(folder, tmp_path / "port")
    ids = bytearray((port / "token_ids.bin").read_bytes())
    ids[12] ^= 1
    (port / "token_ids.bin").write_bytes(ids)
    assert "the tokens differ: at index 2" in cli("diff", folder, port, status=2).err
    (port / "token_ids.bin").write_bytes(ids[4:])
    assert "token_ids.bin: the file has the wrong size" in cli("check", port, status=2).err


def test_nan_cannot_pass_by_being_everywhere(folder, cli, tmp_path):
    x = read_raw(folder / "x_input.bin")
    x[2 * 64] = torch.nan
    write_raw(folder / "x_input.bin", x)
    assert (
        "layers.0.x_input, at position 2" in cli("check", run_port(folder, tmp_path / "port"), status=1).out
    )
