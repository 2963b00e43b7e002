"""Finds a folder of safetensors by its hub name, and downloads what the engine reads of it."""

import contextlib
import glob
from collections.abc import Callable
from pathlib import Path

from farspan._files import read_settings
from farspan._sources import hub
from farspan._text.tokens.from_folder import OLDER_FILES, has_tokenizer

_INDEX = "model.safetensors.index.json"
WEIGHTS = ("model.safetensors", _INDEX)  # A model has one of these.
_ADAPTER = "adapter_config.json"  # fetched so that the engine can refuse the model
_MODELOPT = "hf_quant_config.json"
_CONFIG_FILES = ["config.json", _ADAPTER, _MODELOPT]
_USUAL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    *_USUAL_FILES,
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _INDEX,
    _ADAPTER,
    _MODELOPT,
]

TensorFilter = Callable[[str], bool]


def find_model(
    name: str, revision: str | None, check_config: Callable[[Path], object], needs_tensor: TensorFilter
) -> Path:
    cached = _cached(name, revision, needs_tensor)
    if (folder := _newest(name, revision, _SMALL_FILES, cached)) != cached:
        _complete(name, folder, check_config, needs_tensor)
    return folder


def find_config(name: str, revision: str | None) -> Path:
    """A folder with the model's config.json, and perhaps nothing else."""
    cached = None
    with contextlib.suppress(FileNotFoundError):
        cached = _with_config(hub.snapshot(name, revision, _CONFIG_FILES, offline=True))
    return _newest(name, revision, _CONFIG_FILES, cached)


def find_small_files(name: str, revision: str | None) -> Path:
    """A folder with all of a model but its weights."""
    cached = _cached(name, revision, needs_tensor=None)
    return _newest(name, revision, _SMALL_FILES, cached)


def find_tokenizer(name: str) -> Path:
    """A folder with the repository's small files, which need not be those of a model."""
    with contextlib.suppress(FileNotFoundError):
        folder = hub.snapshot(name, None, _SMALL_FILES, offline=True)
        if all((folder / file).exists() for file in ("tokenizer.json", "tokenizer_config.json")):
            return folder
    with hub.fetching(name):
        return hub.snapshot(name, None, _SMALL_FILES)


def _weight_files(folder: Path, needs_tensor: TensorFilter) -> list[str]:
    shards = read_settings(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        return ["model.safetensors"]
    return sorted({str(file) for tensor, file in shards.items() if needs_tensor(tensor)})


def _cached(name: str, revision: str | None, needs_tensor: TensorFilter | None) -> Path | None:
    try:
        folder = hub.snapshot(name, revision, _SMALL_FILES, offline=True)
    except FileNotFoundError:
        return None
    # Another library, or a download that was cut off, may have left only a part.
    needed = [
        *_usual_files_of(name, revision),
        *(_weight_files(folder, needs_tensor) if needs_tensor else []),
    ]
    return folder if all((folder / file).exists() for file in needed) else None


def _usual_files_of(name: str, revision: str | None) -> list[str]:
    """The usual files, less those that the repository lacks by the listing in the hub's local cache."""
    if (listed := hub.cached_listing(name, revision)) is None:
        return _USUAL_FILES
    return [file for file in [*_USUAL_FILES, _ADAPTER, _MODELOPT] if file in listed or file == "config.json"]


def _newest(name: str, revision: str | None, files: list[str], cached: Path | None) -> Path:
    def fetch() -> Path:
        with hub.fetching(name):
            return _with_config(hub.snapshot(name, revision, files))

    return hub.newest(revision, cached, fetch)


def _complete(
    name: str, folder: Path, check_config: Callable[[Path], object], needs_tensor: TensorFilter
) -> None:
    """Downloads the rest of a snapshot, which is named after its commit."""
    try:
        check_config(folder)
    except ValueError:
        if not _quantization_may_be_stale(name, folder):
            raise
    with hub.fetching(name):
        files = _weight_files(folder, needs_tensor)
        if not has_tokenizer(folder):
            files += OLDER_FILES  # They are not read, but let an error say how to make tokenizer.json.
        if not all((folder / file).exists() for file in files):
            hub.snapshot(name, folder.name, [glob.escape(file) for file in files])


def _quantization_may_be_stale(name: str, folder: Path) -> bool:
    """Whether config.json may claim a quantisation that the tensors lack, by their dtypes on the hub."""
    if (folder / _INDEX).exists() or (folder / _ADAPTER).exists():
        return False
    config = read_settings(folder / "config.json")
    if not any(map(config.get, ["quantization_config", "compression_config", "quantization"])):
        return False
    from huggingface_hub import parse_safetensors_file_metadata

    try:
        header = parse_safetensors_file_metadata(name, "model.safetensors", revision=folder.name)
    except Exception:  # a mirror may serve no part of a file; the engine then judges the whole
        return True
    return header.parameter_count.keys() <= {"BF16", "F16", "F32"}


def _with_config(folder: Path) -> Path:
    if not any((folder / file).exists() for file in _CONFIG_FILES):
        raise FileNotFoundError("it has no config.json")
    return folder
