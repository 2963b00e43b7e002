"""From a folder or a hub name to a folder, with a stand-in for the hub."""

import fnmatch
import json
import os
from types import SimpleNamespace
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from checkpoints import HYBRID
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from farspan import LLM, _sources
from farspan._options import engine_options
from farspan._sources import find_model, find_tokenizer

INDEX = "model.safetensors.index.json"
SMALL = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", INDEX]
SHARDS = ["a.safetensors", "b.safetensors"]


class Hub:
    def __init__(self, snapshot):
        self.snapshot = snapshot
        self.files = dict.fromkeys([*SMALL, *SHARDS, "other.safetensors", "pytorch_model.bin"], "{}")
        self.files[INDEX] = json.dumps({"weight_map": dict(zip("xy", SHARDS, strict=True))})
        self.newest = snapshot  # of the branch
        self.reachable = True
        self.listing_is_cached = True

    def get_cached_repo_tree(self, name, *, revision):
        if not self.listing_is_cached:
            raise CachedRepoTreeNotFoundError(name)
        return [SimpleNamespace(path=file) for file in self.files]

    def model_info(self, name, *, revision, files_metadata):
        if not self.reachable:
            raise RuntimeError("no route\nto the hub")
        return SimpleNamespace(
            sha="0", siblings=[SimpleNamespace(rfilename=one, size=0) for one in self.files]
        )

    def snapshot_download(self, name, *, revision, allow_patterns, local_files_only):
        if local_files_only and not self.snapshot.exists():
            raise FileNotFoundError(name)
        if not local_files_only:
            if not self.reachable:
                raise RuntimeError("no route\nto the hub")
            self.snapshot = self.newest
            self.snapshot.mkdir(exist_ok=True)
            for pattern in allow_patterns:
                for file in fnmatch.filter(self.files, pattern):
                    (self.snapshot / file).write_text(self.files[file])
        return str(self.snapshot)


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "snapshot")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", hub.get_cached_repo_tree)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", hub.model_info)
    monkeypatch.chdir(tmp_path)
    return hub


def find_config(*arguments):
    with _sources.find_config(*arguments) as folder:
        return folder


def test_a_tokenizer_is_downloaded_without_weights_and_only_once(hub):
    del hub.files["config.json"]
    assert {path.name for path in find_tokenizer("maker/model").iterdir()} == set(SMALL[1:])
    hub.reachable = False
    assert find_tokenizer("maker/model") == hub.snapshot


def test_only_the_files_that_the_engine_reads_are_downloaded(hub):
    hub.files["model-Q4_K_M.gguf"] = ""
    assert {path.name for path in find_model("maker/model").iterdir()} == {*SMALL, *SHARDS}


@pytest.mark.parametrize("find", [find_config, find_model])
def test_modelopts_settings_are_downloaded_with_the_config(hub, find):
    hub.files["hf_quant_config.json"] = "{}"
    assert (find("maker/model") / "hf_quant_config.json").exists()


def test_a_cached_model_that_lacks_modelopts_settings_is_completed(hub):
    find_model("maker/model")
    hub.files["hf_quant_config.json"] = "{}"
    assert (find_model("maker/model") / "hf_quant_config.json").exists()


@pytest.mark.parametrize(
    ("flags", "shards"),
    [
        (["--format", "raw"], "ab"),
        (["--layer", "0"], "abc"),
        (["--taps", "layers.1.v"], "abcd"),
        ([], "abcdef"),
    ],
)
def test_a_trace_downloads_only_the_shards_that_it_needs(hub, tiny_model, cli, flags, shards):
    modules = [
        "embed_tokens",
        "layers.0.self_attn.q_proj",
        "layers.0.mlp.up_proj",
        "layers.1.self_attn.q_proj",
    ]
    names = [f"model.{module}.weight" for module in [*modules, "layers.1.mlp.up_proj", "norm"]]
    hub.files |= dict.fromkeys("abcdef", "") | {"config.json": (tiny_model / "config.json").read_text()}
    hub.files[INDEX] = json.dumps({"weight_map": dict(zip(names, "abcdef", strict=True))})
    cli("trace", "maker/model", "--tokens", "1", "-o", "out", *flags, status=2)  # the shards are empty
    assert {path.name for path in hub.snapshot.glob("?")} == set(shards)


@pytest.mark.parametrize(("speculative", "shards"), [(None, "ab"), ("mtp", "abd")])
def test_a_vision_tower_is_not_downloaded_nor_an_unused_head_for_drafts(hub, speculative, shards):
    text = "model.language_model.norm.weight"
    names = {text: "a", "lm_head.weight": "b", "model.visual.0": "b", "model.visual.1": "c", "mtp.fc": "d"}
    config = {"model_type": "qwen3_5", "text_config": HYBRID["qwen3_5_text"], "vision_config": {"depth": 1}}
    hub.files |= dict.fromkeys("abcd", "") | {"config.json": json.dumps(config)}
    hub.files[INDEX] = json.dumps({"weight_map": names})
    _sources.find_model_for(engine_options(speculative=speculative), "maker/model", None)
    assert {path.name for path in hub.snapshot.glob("?")} == set(shards)


@pytest.mark.parametrize("lacking", [None, "generation_config.json", "tokenizer.json"])
def test_a_downloaded_model_needs_no_hub(hub, lacking):
    hub.files.pop(lacking, None)
    find_model("maker/model")
    hub.reachable = False
    assert find_model("maker/model") == hub.snapshot


@pytest.mark.parametrize("listing_is_cached", [True, False])
@pytest.mark.parametrize("file", [*SMALL, SHARDS[1]])
def test_a_download_that_was_cut_off_is_completed(hub, file, listing_is_cached):
    hub.listing_is_cached = listing_is_cached
    (find_model("maker/model") / file).unlink()
    assert (find_model("maker/model") / file).exists()


def test_the_config_alone_is_fetched_once_and_does_not_pass_for_the_model(hub):
    assert [path.name for path in find_config("maker/model").iterdir()] == ["config.json"]
    hub.reachable = False
    assert find_config("maker/model") == hub.snapshot
    hub.reachable = True
    assert (find_model("maker/model") / SHARDS[0]).exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hf_overrides": {"model_type": "mamba"}}, "mamba"),
        ({"hf_overrides": {"rope_scaling": {"rope_type": "longrope"}}}, "longrope"),
        ({"max_model_len": 5000}, "5000.*yarn"),
    ],
)
def test_a_model_that_is_refused_has_no_weights_downloaded(hub, tiny_model, options, cause):
    hub.files["config.json"] = (tiny_model / "config.json").read_text()
    with pytest.raises(ValueError, match=cause):
        LLM("maker/model", **options)
    assert {path.name for path in hub.snapshot.iterdir()} == set(SMALL)
    with pytest.raises(ValueError, match="is missing"):  # from the stand-in's shards
        LLM("maker/model")
    assert (hub.snapshot / SHARDS[0]).exists()


@pytest.mark.parametrize("find", [find_model, find_config])
def test_a_hub_that_cannot_be_reached(hub, find):
    hub.reachable = False
    with pytest.raises(OSError, match=r"maker/model is not a folder.*no route to the hub"):
        find("maker/model")


@pytest.mark.parametrize("find", [find_model, find_config])
def test_a_named_branch_is_followed_while_the_hub_can_be_reached(hub, tmp_path, find, caplog):
    old = find("maker/model")
    hub.newest = tmp_path / "newer"
    assert find("maker/model") == find("maker/model", "a" * 40) == old
    hub.reachable = False
    assert find("maker/model", "main") == old
    assert "no route to the hub" in caplog.text
    hub.reachable = True
    assert find("maker/model", "main") == hub.newest
    assert set(os.listdir(hub.newest)) == set(os.listdir(old))


@pytest.mark.parametrize("kind", [RepositoryNotFoundError, GatedRepoError])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_hubs_own_explanation_is_given(monkeypatch, kind, is_wrapped):
    error = kind("401 Client Error.\n\nCheck the name, or ask for access.", response=MagicMock())
    error.__cause__ = RuntimeError("401 Unauthorized")
    wrapped = LocalEntryNotFoundError("Check your connection.")
    wrapped.__cause__ = error

    def refuse(name, *, local_files_only, **options):
        raise wrapped if local_files_only or is_wrapped else error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(OSError, match=r"hub: 401 Client Error\. Check the name, or ask for access\.$"):
        find_model("maker/model")


@pytest.mark.parametrize("has_fast_tokenizer", [False, True])
def test_older_tokenizer_files_are_fetched_only_to_explain_a_missing_one(hub, has_fast_tokenizer):
    older = ["vocab.json", "merges.txt", "tokenizer.model"]
    hub.files |= dict.fromkeys(older, "")
    if not has_fast_tokenizer:
        del hub.files["tokenizer.json"]
    folder = find_model("maker/model")
    assert [(folder / file).exists() for file in older] == [not has_fast_tokenizer] * 3


@pytest.mark.parametrize("has_base", [False, True])
def test_an_adapter_is_refused_before_any_weights_are_downloaded(hub, cli, has_base):
    hub.files = (hub.files if has_base else {}) | {"adapter_config.json": "{}"}
    for command in ("plan", "info"):
        assert "merge it" in cli(command, "maker/model", status=2).err
    assert not list(hub.snapshot.glob("*.safetensors"))


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize(("tensor", "dtype"), [("up_proj.weight", "BF16"), ("up_proj.qweight", "I32")])
def test_the_tensors_decide_whether_a_quantised_model_is_downloaded(
    hub, tiny_model, monkeypatch, is_sharded, tensor, dtype
):
    config = json.loads((tiny_model / "config.json").read_text())
    hub.files["config.json"] = json.dumps(config | {"quantization_config": {"quant_method": "awq"}})
    hub.files[INDEX] = json.dumps({"weight_map": {tensor: SHARDS[0]}})
    if not is_sharded:
        hub.files["model.safetensors"] = hub.files.pop(INDEX)
    header = SimpleNamespace(parameter_count={dtype: 1})
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", lambda *_, revision: header)
    with pytest.raises((ValueError, OSError)) as error:  # The stand-in's weights are of no use.
        LLM("maker/model")
    is_downloaded = any(hub.snapshot.glob("*.safetensors"))
    assert (is_downloaded, "awq" in str(error.value)) == (dtype == "BF16", dtype != "BF16")


def test_a_folder_wins_over_a_hub_name(tmp_path):
    (tmp_path / "maker/model").mkdir(parents=True)
    assert find_model("maker/model").resolve() == tmp_path / "maker/model"


@pytest.mark.parametrize(
    ("model", "error", "cause"),
    [
        ("./missing", FileNotFoundError, "missing does not exist"),
        ("model.bin", NotADirectoryError, r"got the file model\.bin"),
        ("models/missing.gguf", FileNotFoundError, r"file models/missing\.gguf does not exist"),
        ("qwen3:8b", FileNotFoundError, "name it ollama:qwen3:8b"),
        ("./missing:Q8_0", FileNotFoundError, "folder missing does not exist"),
        ("", ValueError, "a folder, a GGUF file or a hub name"),
        (None, ValueError, "a folder, a GGUF file or a hub name"),
    ],
)
def test_what_is_neither(tmp_path, model, error, cause):
    (tmp_path / "model.bin").touch()
    with pytest.raises(error, match=cause):
        find_model(model)
