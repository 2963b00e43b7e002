"""No command replaces a file that Farspan did not write, and those with prompts are their owner's alone."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from port import run_port
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from farspan import LLM

RELEASED = Path(__file__).parents[2] / "data" / "released_traces"
MODEL = RELEASED / "model"
TRACE = ["trace", MODEL, "--tokens", "3,1,4,15,9"]
RAW = [*TRACE, "--format", "raw", "--layer", 1]
DIFF = ["diff", RELEASED / "trace.safetensors", RELEASED / "raw"]


@pytest.fixture(autouse=True)
def in_a_folder_that_others_may_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    yield
    os.umask(umask)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def copy_released_raw(folder):
    """Git keeps no times. The release wrote the stages first."""
    shutil.copytree(RELEASED / "raw", folder)
    for path in Path(folder).iterdir():
        os.utime(path, (0, 2 if path.name.startswith(("w_", "shape", "token")) else 1))
    return Path(folder)


@pytest.fixture
def refused(cli):
    def refused(*command):
        before = contents()
        error = cli(*command, status=2).err
        assert "Farspan wrote" in error
        assert contents() == before
        return error

    return refused


def test_what_the_release_wrote_opens_whole_and_agrees_with_a_new_run(cli):
    cli(*TRACE, "-o", "trace")
    cli(*RAW, "-o", "raw")
    for command, stages in [
        (["diff", RELEASED / "trace.safetensors", "trace"], 21),
        (["diff", RELEASED / "raw", "raw"], 17),
        (["check", RELEASED / "raw"], 9),
    ]:
        report = json.loads(cli(*command, "--json").out)
        assert (report["verdict"], report["notes"], len(report["taps"])) == ("ok", [], stages)


def test_what_the_release_wrote_is_replaced(cli):
    for name in ("trace.safetensors", "page.html"):
        shutil.copyfile(RELEASED / name, name)
    copy_released_raw("raw")
    for _ in range(2):
        cli("trace", MODEL, "--tokens", "7,8", "-o", "trace.safetensors")
        cli("trace", MODEL, "--tokens", "7,8", "-o", "raw", "--format", "raw")
        cli("diff", "trace.safetensors", "raw", "--html", "page.html")
    assert load_file("trace.safetensors")["token_ids"].tolist() == [7, 8]
    assert "layers.0.q_roped" in Path("page.html").read_text()
    assert {mode(path) for path in contents()} == {0o600}


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize("target", ["doc.txt", "index.html", "model/model.safetensors", "port", "vector"])
def test_anothers_file_is_kept(refused, cli, target, link):
    shutil.copytree(MODEL, "model")
    Path("doc.txt").write_text("The only copy")
    Path("index.html").write_text('<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n')
    with safe_open(RELEASED / "trace.safetensors", "numpy") as file:  # a port may state our format
        save_file(load_file(RELEASED / "trace.safetensors"), "port", file.metadata())
    cli("vectors", ".", "--cases", "merge-plain-bf16")
    os.rename("merge-plain-bf16.expected.safetensors", "vector")
    if link:
        link(target, target := "link")
    assert target in refused(*TRACE, "-o", target)
    for command in (DIFF, ["check", RELEASED / "raw"], ["needle", MODEL]):
        assert target in refused(*command, "--html", target)
    with LLM(MODEL) as llm, pytest.raises(OSError, match="not a trace that Farspan wrote"), llm.trace(target):
        pytest.fail("the block must not run")


def test_the_refusal_comes_before_the_weights_are_opened(refused):
    shutil.copytree(MODEL, "model", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("shape.txt").write_text("mine")
    refused("trace", "model", "--tokens", 1, "-o", "shape.txt")
    refused("trace", "model", "--tokens", 1, "-o", ".", "--format", "raw")


def test_the_refusal_comes_before_the_weights_are_downloaded(refused, monkeypatch):
    def find_model(model, revision, check_config, needs_tensor):
        check_config(MODEL)
        pytest.fail("the weights were asked for")

    monkeypatch.setattr("farspan.cli._tracing.find_model", find_model)
    Path("doc.txt").write_text("mine")
    refused("trace", MODEL, "--file", "doc.txt", "-o", "doc.txt")


def test_a_file_that_appears_during_a_trace_is_kept_and_so_is_the_trace():
    with LLM(MODEL) as llm, pytest.raises(OSError, match="The new file is") as raised, llm.trace("path"):
        llm.logits([1, 2])
        Path("path").write_text("mine")
    assert Path("path").read_text() == "mine"
    assert load_file(str(raised.value).rpartition(" is ")[2])["token_ids"].tolist() == [1, 2]


@pytest.mark.parametrize("released", [False, True])
def test_a_ports_dumps_are_kept(refused, cli, released):
    reference = copy_released_raw("reference") if released else Path("reference")
    if not released:
        cli(*RAW, "-o", reference)
    sound = run_port(reference, Path("sound"))
    refused(*RAW, "-o", sound)
    (sound / ".farspan-checksums").unlink(missing_ok=True)  # as if only the inputs had been copied
    refused(*RAW, "-o", sound)

    faulty = run_port(reference, Path("faulty"), "interleaved")
    for path in faulty.iterdir():
        os.utime(path, (0, 0))  # as in an archive that keeps no times
    refused(*RAW, "-o", faulty)

    (reference / "b_q_proj.bin").write_text("this model has none, so it would be removed")
    refused(*RAW, "-o", reference)
    Path("begun").mkdir()
    shutil.copy(sound / "x_normed.bin", "begun")
    assert "x_normed.bin" in refused(*RAW, "-o", "begun")


def test_files_of_other_names_may_share_a_raw_folder(cli):
    cli(*RAW, "-o", "raw")
    Path("raw/notes.txt").write_text("mine")
    os.remove("raw/cos.bin")
    cli(*RAW, "-o", "raw")
    assert (Path("raw/notes.txt").read_text(), mode("raw")) == ("mine", 0o700)


def test_vectors_are_written_only_if_none_would_replace_anothers_file(refused, cli):
    for _ in range(2):
        cli("vectors", ".", "--cases", "merge-sink-bf16", "--cases", "merge-sink-fp16")
    assert [mode(path) for path in contents()] == [0o644] * 4
    name = "merge-sink-fp16.expected.safetensors"
    save_file(load_file(name), name)
    assert name in refused("vectors", ".", "--cases", "merge-*")


@pytest.mark.parametrize("prepare", [lambda path: None, Path.touch, lambda path: path.symlink_to("target")])
@pytest.mark.parametrize("command", [[*TRACE, "-o"], [*DIFF, "--html"]])
def test_new_and_empty_files_and_links_to_nothing_are_written_for_the_owner_alone(cli, command, prepare):
    path = Path("path")
    prepare(path)
    was_link = path.is_symlink()
    cli(*command, path)
    assert (path.stat().st_size > 0, mode(path), path.is_symlink()) == (True, 0o600, was_link)


def test_a_page_goes_to_devices_and_follows_what_standard_output_holds(cli):
    cli(*DIFF, "--html", os.devnull)
    Path("log").write_text("earlier\n")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with open("log", "a") as log:
        command = [sys.executable, "-m", "farspan", *DIFF, "--html", "/dev/stdout"]
        subprocess.run(command, env=environment, stdout=log, check=True)
    before, page = Path("log").read_text().split("<!DOCTYPE html>")
    assert before.startswith("earlier\n") and "stages agree" in before
    assert page.endswith("</html>")
