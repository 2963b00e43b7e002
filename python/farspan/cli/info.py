"""Describes this build and machine. Given a model, it loads that and describes it too."""

import argparse
from typing import Any

from farspan import LLM, _core
from farspan._options import engine_options
from farspan._sizes import format_size
from farspan.cli import _flags
from farspan.cli._model import ENGINE_FLAGS, add_model_arguments, open_model
from farspan.cli._output import print_json

_SIZES = ("available_memory", "weight_bytes", "kv_bytes_per_token", "state_bytes")
_SHAPING_FLAGS = {name: ENGINE_FLAGS[name] for name in ("hf_overrides", "tensor_parallel_size")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, optional=True)


def run(arguments: argparse.Namespace) -> int:
    system = {**_core.system_info(), "cuda": _core.cuda_obstacle() or "usable"}
    model: dict[str, Any] = {}
    if arguments.model is not None:
        with open_model(arguments) as llm:
            model = {
                "folder": str(llm.folder),
                **({"file": llm.path.name} if llm.path != llm.folder else {}),
                **llm.info(),
                **_state_of(llm, arguments),
                "kernels": llm.stats()["kernels"],
                "tokenizer": llm.tokenizer is not None,
                "chat_template": llm.tokenizer is not None and llm.tokenizer.can_chat,
            }
    elif given := _flags.given(arguments, ENGINE_FLAGS):
        raise ValueError(f"{_flags.spell(next(iter(given)))} needs a MODEL")

    if arguments.json:
        print_json({**system, "model": model or None})
    else:
        print("\n\n".join(_describe(fields) for fields in (system, model) if fields))
    return 0


def _state_of(llm: LLM, arguments: argparse.Namespace) -> dict[str, int]:
    """The size of one sequence's recurrent state, if the model has one."""
    if not any(tap.endswith(".state") for tap in llm.taps()):
        return {}
    options = engine_options(**_flags.given(arguments, _SHAPING_FLAGS))
    return {"state_bytes": _core.footprint(llm.path, None, options)["state_bytes"]}


def _describe(fields: dict[str, Any]) -> str:
    return "\n".join(
        f"{name.replace('_', ' '):21}{format_size(value) if name in _SIZES else _show(value)}"
        for name, value in fields.items()
        if value != ""
    )


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return ", ".join(f"{key}: {item}" for key, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return str(value)
