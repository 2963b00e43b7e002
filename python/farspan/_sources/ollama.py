"""Finds a model that Ollama has on this machine, by a name such as `ollama:qwen3:8b`."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from farspan._files import read_settings, read_text

_PREFIX = "ollama:"
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models")
_MANIFESTS = ("manifests-v2", "manifests")  # the newer layout first
_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_LAYER = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_MAX_NAMES_SHOWN = 30


@dataclass(frozen=True)
class Modelfile:
    """What Ollama keeps beside the weights. It is empty for a model from anywhere else."""

    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] = field(default_factory=list)  # The system message comes first.
    has_template: bool = False  # It is in Go's language, so it only tells that the model is for chat.


@dataclass(frozen=True)
class OllamaModel:
    weights: Path
    modelfile: Modelfile


def is_name(model: object) -> bool:
    return isinstance(model, str) and model.startswith(_PREFIX)


def modelfile_of(model: object) -> Modelfile:
    return find(str(model)).modelfile if is_name(model) else Modelfile()


def find(model: str) -> OllamaModel:
    """The name is compared with those that exist, in any case as in Ollama, and never becomes a path."""
    variable = os.environ.get("OLLAMA_MODELS")
    stores = [Path(os.path.expanduser(store)) for store in ([variable] if variable else _STORES)]
    wanted, names = _short_name(model.removeprefix(_PREFIX).removeprefix("//")), set()
    for store in stores:
        for name, manifest in _manifests(store):
            if name.lower() == wanted.lower():
                return _read(model, store, manifest)
            names.add(name)
    shown = ", ".join(sorted(names)[:_MAX_NAMES_SHOWN]) + (", ..." if len(names) > _MAX_NAMES_SHOWN else "")
    places = " or ".join(map(str, stores))
    has = f"it has {shown}" if names else "if its models are elsewhere, set OLLAMA_MODELS"
    raise FileNotFoundError(f"Ollama has no model {wanted!r} that can be read in {places}; {has}")


def _short_name(name: str) -> str:
    """`[[HOST/]NAMESPACE/]MODEL[:TAG]` as `ollama list` shows it."""
    *origin, model = name.split("/")
    if len(origin) == 2 and origin[0] in _OWN_HOSTS:
        del origin[0]
    if origin == ["library"]:
        del origin[0]
    return "/".join([*origin, model if ":" in model else f"{model}:latest"])


def _manifests(store: Path) -> Iterator[tuple[str, Path]]:
    for layout in _MANIFESTS:
        if os.path.isdir(store / layout):  # Path's own raises in another user's folder
            for path in sorted((store / layout).glob("*/*/*/*")):
                yield _short_name("{}/{}/{}:{}".format(*path.parts[-4:])), path


def _read(model: str, store: Path, path: Path) -> OllamaModel:
    manifest = read_settings(path)
    for variant in _entries(path, manifest, "manifests"):  # A model may come in several formats.
        if variant.get("format") == "gguf" and (blob := _blob(store, path, variant)).exists():
            manifest = read_settings(blob)
            break
    layers: dict[str, Path] = {}
    for layer in _entries(path, manifest, "layers"):
        layers.setdefault(str(layer.get("mediaType")).removeprefix(_LAYER), _blob(store, path, layer))
    if "adapter" in layers:
        raise ValueError(f"{model} has an ADAPTER, which is not supported; merge it into the weights first")
    if "model" not in layers:
        raise ValueError(f"{model} has no GGUF weights on this machine, as {path} shows")
    for kind in ("model", "params", "system", "messages", "template"):
        if kind in layers and not layers[kind].is_file():
            raise FileNotFoundError(f"{model} lacks its {kind} layer, {layers[kind]}; pull it again")

    system = read_text(layers["system"]) if "system" in layers else ""
    template = read_text(layers["template"]) if "template" in layers else ""
    modelfile = Modelfile(
        parameters=read_settings(layers["params"]) if "params" in layers else {},
        messages=([{"role": "system", "content": system}] if system else []) + _messages(layers),
        has_template="".join(template.split()) not in ("", "{{.Prompt}}"),
    )
    return OllamaModel(layers["model"], modelfile)


def _messages(layers: dict[str, Path]) -> list[dict[str, Any]]:
    if not (path := layers.get("messages")):
        return []
    try:
        return _entries(path, {"messages": json.loads(read_text(path))}, "messages")
    except (ValueError, RecursionError) as error:
        raise OSError(f"{path} is not valid JSON: {error}") from None


def _entries(path: Path, settings: dict[str, Any], key: str) -> list[dict[str, Any]]:
    entries = settings.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise OSError(f"{path}: {key} must be a list of objects")
    return entries


def _blob(store: Path, manifest: Path, entry: dict[str, Any]) -> Path:
    """A manifest comes from a registry, so only a true digest may become a path."""
    if not (digest := _DIGEST.fullmatch(str(entry.get("digest")))):
        raise OSError(f"{manifest}: a digest must be a SHA-256, got {str(entry.get('digest'))[:100]!r}")
    return store / "blobs" / f"sha256-{digest[1]}"
