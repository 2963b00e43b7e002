"""The disk tier, as Python and the command line offer it. tests/cache/tiers has its faults."""

import contextlib
import json
import resource
import shutil

import numpy as np
import pytest

from farspan import LLM, CacheError, SamplingParams
from farspan.cli import main

LONG = np.random.default_rng(0).integers(0, 320, 3500).tolist()
GREEDY = SamplingParams(temperature=0, max_tokens=5, logprobs=3)
TIGHT = "1MiB"


def answer(model, prompt=LONG, **options):
    with LLM(model, **options) as llm:
        return llm.generate([prompt], GREEDY, use_tqdm=False)[0]


@contextlib.contextmanager
def files_stay_small():
    """It is no fixture, since pytest reports before a fixture ends, perhaps into a file that is larger."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_context_that_memory_cannot_hold_runs_on_the_disk(tiny_model, tmp_path):
    with pytest.raises(ValueError, match="kv_dir"):
        answer(tiny_model, kv_memory=TIGHT)
    with LLM(tiny_model, kv_memory=TIGHT, kv_dir=tmp_path / "new" / "földer", kv_disk="1GB") as llm:
        assert llm.generate([LONG], GREEDY, use_tqdm=False) == [answer(tiny_model)]
        held = llm.stats()["kv_bytes"]
    assert 0 < held["memory"] <= 2**20 < held["disk"]


def test_a_tilde_is_the_home_folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert answer(tiny_model, kv_dir="~/kv")["cached_tokens"] == 0
    assert answer(tiny_model, kv_dir=tmp_path / "kv")["cached_tokens"] == 3456


def test_weights_from_the_hub_are_known_by_their_hash_wherever_they_lie(tiny_model, tmp_path):
    def snapshot(name, blob):
        folder = shutil.copytree(tiny_model, tmp_path / name / "snapshots" / "commit")
        (tmp_path / name / "blobs").mkdir()
        (folder / "model.safetensors").rename(tmp_path / name / "blobs" / blob)
        (folder / "model.safetensors").symlink_to(f"../../blobs/{blob}")
        return folder

    hits = [
        answer(snapshot(name, digit * 64), LONG[:200], kv_dir=tmp_path)["cached_tokens"]
        for name, digit in [("first", "a"), ("moved", "a"), ("other", "b")]
    ]
    assert hits == [0, 128, 0]


def test_a_request_that_fits_nowhere_fails_alone(tiny_model, tmp_path, caplog):
    with files_stay_small(), LLM(tiny_model, kv_memory=TIGHT, kv_dir=tmp_path) as llm:
        with pytest.raises(CacheError, match=r"^prompts\[0\]: .*fits nowhere.*kv_memory") as error:
            llm.generate([LONG, LONG[-50:]], GREEDY, use_tqdm=False)
        with pytest.raises(CacheError, match="fits nowhere"):
            list(llm.stream(LONG, GREEDY))
        assert llm.stats()["pages_live"] == 0
    failed, other = error.value.outputs
    assert failed["finish_reason"] == "error"
    assert other == answer(tiny_model, LONG[-50:])
    assert caplog.text.count("cannot be written to (File too large)") == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_dir": ""}, "kv_dir must be a path"),
        ({"kv_dir": True}, "kv_dir must be a path"),
        ({"kv_dir": "a\0b"}, "kv_dir must be a path"),
        ({"kv_dir": __file__}, "a file is in the way"),
        ({"kv_disk": "1GB"}, "kv_disk.*kv_dir"),
        ({"kv_dir": "kv", "kv_disk": -1}, "kv_disk"),
        ({"kv_dir": "kv", "kv_memory": 1000}, r"kv_memory must be at least \d+ bytes"),
    ],
)
def test_bad_options(tiny_model, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((ValueError, OSError), match=cause):
        LLM(tiny_model, **options)
    assert not list(tmp_path.iterdir())


def test_the_cache_command(tiny_model, tmp_path, capsys):
    def cache(*words, status=0):
        assert main(["cache", *words]) == status
        return "".join(capsys.readouterr())

    (tmp_path / "mine.txt").write_text("mine")
    answer(tiny_model, kv_dir=tmp_path)
    [model] = json.loads(cache("list", str(tmp_path), "--json"))["models"]
    assert [prefix["tokens"] for prefix in model["prefixes"]] == [3456]
    assert tiny_model.name in cache("list", str(tmp_path))
    assert f"Removed {model['files']} files" in cache("clear", str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
    assert cache("list", str(tmp_path)) == "0 B in all\n"
    assert "No such file" in cache("clear", str(tmp_path / "typo"), status=2)
