"""`--context N`: the overrides that extend a model's length. The engine works them out."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from farspan import _core
from farspan._options import OPTIONS, engine_options

Plan = dict[str, Any]  # as `_core.footprint` gives it
Keywords = Mapping[str, Any]  # those of LLM

_USUAL_FACTOR = 4
_SCALING_KEYS = ("rope_scaling", "rope_parameters")


@dataclass(frozen=True)
class Extension:
    context: int
    overrides: dict[str, Any]
    original: int  # the length that is stretched

    @property
    def method(self) -> str:
        kind: str = self.overrides["rope_scaling"]["rope_type"]
        return "YaRN" if kind == "yarn" else f"{kind} scaling"

    @property
    def is_far(self) -> bool:
        return self.context > _USUAL_FACTOR * self.original

    def describe(self) -> str:
        times = -(-self.context // self.original)
        stretch = f"{self.method} stretches the model's original {self.original:,} tokens {times} times"
        return f"{stretch}; at more than four times, expect worse answers" if self.is_far else stretch


def options_of(keywords: Keywords) -> _core.EngineOptions:
    return engine_options(**{name: value for name, value in keywords.items() if name in OPTIONS})


def plan_for(path: Path, keywords: Keywords, context: int | None) -> Plan:
    return _core.footprint(path, context, options_of(keywords))


def find_extension(path: Path, keywords: Keywords, context: int) -> Extension | None:
    """None if the model's length is enough."""
    plan = plan_for(path, {"hf_overrides": keywords.get("hf_overrides")}, context)
    if not plan["extension"]:
        return None
    overrides = json.loads(plan["extension"])
    # Llama 3 was trained at its scaled length, so that is the one to go by.
    is_llama3 = overrides["rope_scaling"]["rope_type"] == "llama3"
    original = (
        plan["model_len"] if is_llama3 else overrides["rope_scaling"]["original_max_position_embeddings"]
    )
    return Extension(context, overrides, original)


def extend(path: Path, keywords: Keywords, context: int) -> tuple[dict[str, Any], Extension | None]:
    """The keywords under which the model takes `context` tokens, and what was added to them."""
    if (limit := keywords.get("max_model_len")) is not None and limit < context:
        raise ValueError(
            f"--context {context} is more than --max-model-len {limit}; raise that or leave it out"
        )
    if (extension := find_extension(path, keywords, context)) is None:
        return dict(keywords), None
    given = keywords.get("hf_overrides") or {}
    if keys := clashing_keys(given, extension):
        raise ValueError(
            f"--context {context} is more than the {keys[0]} of --hf-overrides allows; leave one of them out"
        )
    return {**keywords, "hf_overrides": given | extension.overrides}, extension


def clashing_keys(overrides: Mapping[str, Any], extension: Extension) -> list[str]:
    """Those of the user's overrides that the extension would replace or hide."""
    keys = {*overrides, *(overrides.get("text_config") or ())}
    return sorted(keys & {*_SCALING_KEYS, *extension.overrides})
