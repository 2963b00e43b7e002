"""From the name of a model to its path, which is a folder of safetensors or a GGUF file."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from farspan import _checks, _core
from farspan._sources import gguf_names, hub_folders, hub_gguf, ollama
from farspan._sources.hub_folders import TensorFilter
from farspan._text.tokens.from_folder import has_tokenizer, require_tokenizer

Name = str | os.PathLike[str]

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*(:[\w./+-]+)?)?")
_OLLAMA_NAME = re.compile(r"(hf\.co/[\w./-]+|\w[\w.-]*):[\w.-]+")
# The names of a vision tower's tensors begin so, and those of Qwen's and DeepSeek-V4's heads for drafts.
_VISION_TOWER = ("model.visual.", "visual.")
DRAFT_HEAD = "mtp."  # The names of its tensors begin so.


def find_model(
    model: Name,
    revision: str | None = None,
    check_config: Callable[[Path], object] = lambda path: None,
    needs_tensor: TensorFilter = lambda name: True,
) -> Path:
    """The hub is asked only if its cache lacks a file of the model, or `revision` is a branch or a tag.

    `check_config` sees the model before any weights are downloaded, and raises if they would be of no use.
    If safetensors are in several files, only those with a needed tensor are downloaded.
    """
    if path := _local("model", model, revision):
        return path
    if hub_gguf.names_gguf(str(model), revision):
        return hub_gguf.find_model(str(model), revision, check_config)
    return hub_folders.find_model(
        str(model),
        revision,
        check_config,
        lambda name: not name.startswith(_VISION_TOWER) and needs_tensor(name),
    )


def find_model_for(options: _core.EngineOptions, model: Name, revision: str | None) -> Path:
    """`find_model` for an engine with these options."""
    return find_model(
        model,
        revision,
        check_config=lambda path: _core.footprint(path, None, options),
        needs_tensor=lambda name: options.speculative == "mtp" or not name.startswith(DRAFT_HEAD),
    )


@contextlib.contextmanager
def find_config(model: Name, revision: str | None = None, *, with_tokenizer: bool = False) -> Iterator[Path]:
    """A path from which the engine can read the model's config. It downloads no weights."""
    if path := _local("model", model, revision):
        yield path
    elif hub_gguf.names_gguf(str(model), revision):
        with hub_gguf.find_headers(str(model), revision) as path:
            yield path
    elif with_tokenizer:
        yield hub_folders.find_small_files(str(model), revision)
    else:
        yield hub_folders.find_config(str(model), revision)


def find_tokenizer(name: Name) -> Path:
    """Downloads no weights."""
    if isinstance(name, str | os.PathLike) and has_tokenizer(folder := _checks.path("tokenizer", name)):
        return folder
    if (path := _local("tokenizer", name, None)) is None:
        if ":" in str(name):
            _checks.refuse("tokenizer", "a hub name without a tag, such as that of the original model", name)
        path = hub_folders.find_tokenizer(str(name))
    if path.is_dir():
        require_tokenizer(path)
    return path


def looks_like_model(word: str) -> bool:
    """Whether a word is the path of a model or the name of a GGUF file, as opposed to a document's."""
    if os.path.isdir(word):
        return os.path.exists(os.path.join(word, "config.json")) or bool(gguf_names.files_in(Path(word)))
    return gguf_names.is_gguf_name(word) or _begins_as_gguf(word)


def _local(argument: str, name: Name, revision: str | None) -> Path | None:
    """The path that `name` stands for on this machine, or None if it is a hub name."""
    if not isinstance(name, str | os.PathLike) or name == "":
        _checks.refuse(argument, "a folder, a GGUF file or a hub name", name)
    path = Path(os.path.expanduser(name))
    folder, _, tag = str(path).rpartition(":")
    if ollama.is_name(name):
        found = ollama.find(str(name)).weights
    elif path.is_dir():
        found = _model_in(path)
    elif path.exists():
        if not (gguf_names.is_gguf_name(path.name) or _begins_as_gguf(path)):
            raise NotADirectoryError(f"{argument} must be a folder or a GGUF file, got the file {path}")
        found = path
    elif os.path.isdir(folder):
        found = Path(folder, gguf_names.choose(folder, gguf_names.files_in(Path(folder)), tag))
    elif gguf_names.is_gguf_name(path.name) and not folder:
        raise FileNotFoundError(f"the {argument} file {path} does not exist")
    elif isinstance(name, str) and _HUB_NAME.fullmatch(name):
        return None
    elif _OLLAMA_NAME.fullmatch(str(name)):
        raise FileNotFoundError(
            f"the {argument} {name} does not exist; if it is Ollama's, name it ollama:{name}"
        )
    else:
        raise FileNotFoundError(f"the {argument} folder {folder or path} does not exist")
    if revision is not None:
        _checks.refuse("revision", f"None, since {path} is on this machine and not a hub name", revision)
    return found


def _model_in(folder: Path) -> Path:
    if any(os.path.lexists(folder / name) for name in hub_folders.WEIGHTS):
        return folder
    if files := gguf_names.files_in(folder):
        return folder / gguf_names.choose(str(folder), files, None)
    # The engine opens a lone GGUF file whatever its name, or says what else it holds.
    others = list(filter(_begins_as_gguf, folder.glob("[!.]*")))
    return others[0] if len(others) == 1 else folder


def _begins_as_gguf(path: Name) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # reading a pipe would use it up
        return False
    with open(path, "rb") as file:
        return file.read(4) == b"GGUF"
