"""The text files of a model folder. A damaged one raises an OSError that names it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farspan import _core


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise OSError(f"{path} is not UTF-8 text: {error}") from None
    if text.startswith("version https://git-lfs."):
        raise OSError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return text


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON object, which is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        settings = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise OSError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise OSError(f"{path} must hold a JSON object, got a {type(settings).__name__}")
    return settings


def read_model_config(path: Path) -> dict[str, Any]:
    """A folder's config.json, or what the engine makes of a GGUF file's metadata."""
    if path.is_file():
        return dict(json.loads(_core.model_config(path)))
    return read_settings(path / "config.json")


def of_text_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Lifts a multimodal model's text_config to the top level, where tie_word_embeddings may stand too."""
    if not isinstance(text := config.get("text_config"), Mapping):
        return dict(config)
    outer = {key: one for key, one in config.items() if key not in ("text_config", "vision_config")}
    return outer | dict(text) | {key: outer[key] for key in outer.keys() & {"tie_word_embeddings"}}
