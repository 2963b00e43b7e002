"""What a model was opened with, as far as the cached values of a document depend on it."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farspan import _core
from farspan._options import OPTIONS, engine_options
from farspan._sources import Name

Settings = dict[str, Any]  # keywords of LLM, as JSON holds them


class Opening:
    def __init__(
        self, model: Name, path: Path, options: _core.EngineOptions, device: str, text_settings: Settings
    ) -> None:
        """`device` is what the engine chose, since `auto` may choose another one later."""
        kv_dir: Path | None = getattr(options, "kv_dir", None)
        self.model = lasting_name(model)
        self.path = path.absolute()
        self.kv_dir = kv_dir and kv_dir.absolute()
        self._options = options
        self._others = {"device": "cpu" if device == "cpu" else "cuda", **text_settings}

    @property
    def settings(self) -> Settings:
        return settings_of(self._options) | self._others


def settings_of(options: _core.EngineOptions) -> Settings:
    settings = {name: getattr(options, name) for name, option in OPTIONS.items() if option.in_disk_key}
    settings["hf_overrides"] = json.loads(settings["hf_overrides"] or "{}") or None
    if settings["speculative"] != "mtp":  # Only a model's own head has tracks in the cache.
        settings["speculative"] = None
    return settings


def given_settings(keywords: Mapping[str, Any]) -> Settings:
    """The engine's settings among keywords of `LLM`, in the spelling that is stored."""
    own = {name: value for name, value in keywords.items() if name in OPTIONS}
    return {name: value for name, value in settings_of(engine_options(**own)).items() if name in own}


def lasting_name(name: Name) -> str:
    """A name of a model or a tokenizer that means the same in any working directory."""
    path = os.path.expanduser(name)
    is_local = os.path.exists(path) or os.path.isdir(path.rpartition(":")[0])
    return os.path.abspath(path) if is_local else str(name)


def config_digest(path: Path) -> str:
    return hashlib.sha256(_core.model_config(path).encode()).hexdigest()
