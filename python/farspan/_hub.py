"""Finds a model's folder, and downloads it from the Hugging Face hub if need be."""

import contextlib
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from farspan import _checks
from farspan._files import read_settings
from farspan._text.tokens.vocabulary import OLDER_FILES, has_tokenizer

_INDEX = "model.safetensors.index.json"
_ADAPTER = "adapter_config.json"  # fetched so that the engine can refuse the model
_CONFIG_FILES = ["config.json", _ADAPTER]
_USUAL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
_SMALL_FILES = [
    *_USUAL_FILES,
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    _INDEX,
    _ADAPTER,
]
_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")

TensorFilter = Callable[[str], bool]


def find_model(
    model: str | os.PathLike[str],
    revision: str | None = None,
    check_config: Callable[[Path], object] = lambda folder: None,
    needs_tensor: TensorFilter = lambda name: True,
) -> Path:
    """The hub is asked only if its cache lacks a file of the model, or `revision` is a branch or a tag.

    `check_config` sees the folder before any weights are downloaded, and raises if they would be of no use.
    If the weights are in several files, only those with a needed tensor are downloaded.
    """
    if folder := _local_folder(model, revision):
        return folder
    name = str(model)
    cached = _cached(name, revision, needs_tensor)
    if (folder := _newest(name, revision, _SMALL_FILES, cached)) != cached:
        _complete(name, folder, check_config, needs_tensor)
    return folder


def find_config(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """A folder with the model's config.json, and perhaps nothing else."""
    if folder := _local_folder(model, revision):
        return folder
    cached = None
    with contextlib.suppress(FileNotFoundError):
        cached = _with_config(_snapshot(str(model), revision, _CONFIG_FILES, offline=True))
    return _newest(str(model), revision, _CONFIG_FILES, cached)


def _local_folder(model: str | os.PathLike[str], revision: str | None) -> Path | None:
    """The folder that `model` names, or None if it is a hub name."""
    if not isinstance(model, str | os.PathLike) or model == "":
        _checks.refuse("model", "a folder or a hub name", model)
    folder = Path(os.path.expanduser(model))
    if folder.is_dir():
        if revision is not None:
            _checks.refuse("revision", f"None, since {folder} is a folder and not a hub name", revision)
        return folder
    if folder.exists():
        raise NotADirectoryError(f"model must be the folder that holds config.json, got the file {folder}")
    if not isinstance(model, str) or not _HUB_NAME.fullmatch(model):
        raise FileNotFoundError(f"the model folder {folder} does not exist")
    return None


def _snapshot(name: str, revision: str | None, files: list[str], *, offline: bool = False) -> Path:
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    return Path(snapshot_download(name, revision=revision, allow_patterns=files, local_files_only=offline))


def _weight_files(folder: Path, needs_tensor: TensorFilter) -> list[str]:
    shards = read_settings(folder / _INDEX).get("weight_map")
    if not isinstance(shards, dict):
        return ["model.safetensors"]
    return sorted({str(file) for tensor, file in shards.items() if needs_tensor(tensor)})


def _cached(name: str, revision: str | None, needs_tensor: TensorFilter) -> Path | None:
    try:
        folder = _snapshot(name, revision, _SMALL_FILES, offline=True)
    except FileNotFoundError:
        return None
    # Another library, or a download that was cut off, may have left only a part.
    needed = [*_usual_files_of(name, revision), *_weight_files(folder, needs_tensor)]
    return folder if all((folder / file).exists() for file in needed) else None


def _usual_files_of(name: str, revision: str | None) -> list[str]:
    """The usual files, less those that the repository lacks by the listing in the hub's local cache."""
    try:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError
    except ImportError:  # older versions keep no listing
        return _USUAL_FILES
    try:
        listed = {file.path for file in get_cached_repo_tree(name, revision=revision)}
    except CachedRepoTreeNotFoundError:
        return _USUAL_FILES
    return [file for file in [*_USUAL_FILES, _ADAPTER] if file in listed or file == "config.json"]


def _newest(name: str, revision: str | None, files: list[str], cached: Path | None) -> Path:
    """Returns `cached`, unless `revision` is a branch or a tag and the hub can say where it points now."""
    if cached is not None and (revision is None or _COMMIT.fullmatch(revision)):
        return cached
    try:
        with _fetching(name):
            return _with_config(_snapshot(name, revision, files))
    except OSError as error:
        if cached is None:
            raise
        logging.getLogger("farspan").warning(
            "farspan: using the downloaded commit %s; %s", cached.name, error
        )
        return cached


def _complete(
    name: str, folder: Path, check_config: Callable[[Path], object], needs_tensor: TensorFilter
) -> None:
    """Downloads the rest of a snapshot, which is named after its commit."""
    try:
        check_config(folder)
    except ValueError:
        if not _quantization_may_be_stale(name, folder):
            raise
    with _fetching(name):
        files = _weight_files(folder, needs_tensor)
        if not has_tokenizer(folder):
            files += OLDER_FILES  # They are not read, but let an error say how to make tokenizer.json.
        if not all((folder / file).exists() for file in files):
            _snapshot(name, folder.name, [glob.escape(file) for file in files])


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


@contextlib.contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's HTTP client has classes of its own, which change with its version
        from huggingface_hub.errors import HfHubHTTPError

        # The hub's errors explain a bare status. The library's others hide their cause behind general advice.
        explained = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        reason = " ".join(str(explained).split())
        raise OSError(f"{name} is not a folder, and could not be fetched from the hub: {reason}") from error
