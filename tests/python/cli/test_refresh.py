"""`farspan cache refresh`, on a folder that release 0.1.0 wrote. tests/cache/tiers has its faults."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest

from farspan import LLM, SamplingParams

DATA = Path(__file__).parents[2] / "data" / "kv-0.1.0"
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=3)


def pages(*seeds):
    return [(seed + i * i // 7) % 16 for seed in seeds for i in range(128)] + [0]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("FARSPAN_ISA", "baseline")
    snapshot = shutil.copytree(DATA / "model", tmp_path / "hub" / "snapshots" / "commit")
    weights = snapshot / "model.safetensors"
    blob = tmp_path / "hub" / "blobs" / hashlib.sha256(weights.read_bytes()).hexdigest()
    blob.parent.mkdir()
    weights.rename(blob)
    weights.symlink_to(blob)
    return snapshot


@pytest.fixture
def kv_dir(tmp_path):
    return shutil.copytree(DATA / "farspan-kv", tmp_path / "my kv" / "farspan-kv").parent


def answers(model, prompts, **options):
    with LLM(model, **options) as llm:
        outputs = llm.generate(prompts, GREEDY, use_tqdm=False)
    return [output.pop("cached_tokens") for output in outputs], outputs


def test_a_released_folder_is_refreshed(cli, model, kv_dir, caplog):
    LLM(model, kv_dir=kv_dir).close()
    assert caplog.text.count(f"`farspan cache refresh '{kv_dir}' {model}`") == 1
    assert cli("cache", "list", kv_dir).out.count(", outdated: ") == 4

    shown = cli("cache", "refresh", kv_dir, model)
    assert "Refreshed 512 tokens, and removed 3 old files" in shown.out
    assert shown.out.count("Left alone: ") == 3
    assert "512/512" in shown.err
    assert "nothing to refresh" in cli("cache", "refresh", kv_dir, model, "--kv-dir", kv_dir).out

    caplog.clear()
    prompts = [pages(1, 2), pages(1, 3), pages(4)]
    assert answers(model, prompts, kv_dir=kv_dir) == ([256, 256, 128], answers(model, prompts)[1])
    assert not caplog.text
    assert cli("cache", "list", kv_dir).out.count(", outdated: ") == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keyword", "value", "seed", "files"),
    [("kv_cache_dtype", "fp8", 5, 1), ("tensor_parallel_size", 2, 6, 2)],
)
def test_flags_choose_the_entries(cli, model, kv_dir, keyword, value, seed, files):
    shown = cli("cache", "refresh", kv_dir, model, "--" + keyword.replace("_", "-"), value, "--json", "-q")
    result = json.loads(shown.out)
    assert (result["tokens"], result["files_removed"], shown.err) == (128, files, "")
    assert sum(other["files"] for other in result["others"]) == 6 - files
    assert answers(model, [pages(seed)], kv_dir=kv_dir, **{keyword: value})[0] == [128]


def test_a_model_of_the_same_name_is_not_taken_for_it(cli, model, kv_dir):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rope_theta": 500.0}))
    assert cli("cache", "refresh", kv_dir, model).out.count("Left alone: ") == 4


def test_bad_arguments_change_nothing(cli, model, kv_dir):
    for words, cause in [
        (["refresh", kv_dir], "needs a MODEL"),
        (["refresh", kv_dir / "typo", model], "No such file"),
        (["refresh", kv_dir, model, "--kv-dir", model], "--kv-dir must be DIR"),
        (["refresh", kv_dir, model, "--no-enable-prefix-caching"], "enable_prefix_caching"),
        (["refresh", kv_dir, model, "--kv-disk", "20kB"], "at its cap"),
        (["clear", kv_dir, model], "MODEL is for `cache refresh`"),
        (["clear", kv_dir, "--dtype", "float32"], "--dtype is for `cache refresh`"),
    ]:
        assert cause in cli("cache", *words, status=2).err
    assert len(list(kv_dir.glob("*/*.run"))) == 6
