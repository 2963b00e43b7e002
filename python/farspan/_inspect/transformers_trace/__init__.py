"""A trace of transformers' own forward pass, under Farspan's tap names. Needs PyTorch and transformers."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from transformers.utils import logging

from farspan import _checks, _core
from farspan._inspect.transformers_trace.loading import load_model, read_config
from farspan._inspect.transformers_trace.recording import record_taps
from farspan._inspect.transformers_trace.stages import STAGES
from farspan.ops._arrays import View

_DTYPES = ("float32", "bfloat16", "float16")


def trace_transformers(
    path: Path,
    tokens: Sequence[int],
    output: Path,
    *,
    taps: Sequence[str],
    hf_overrides: Mapping[str, Any] | None,
    start_position: int,
    dtype: str = "float32",
    attention: str = "eager",
) -> None:
    """`taps` are whole names. The layers after the last of them are not loaded."""
    if dtype not in _DTYPES:
        _checks.refuse("dtype", f"one of {', '.join(_DTYPES)}", dtype)
    settings = read_config(path, hf_overrides or {})
    if settings.get("model_type") not in STAGES:
        _checks.refuse("model_type", f"one of {', '.join(STAGES)}", settings.get("model_type"))
    if "logits" not in taps:
        settings["num_hidden_layers"] = 1 + max(int(tap.split(".")[1]) for tap in taps)

    with _silenced():
        with _blaming_transformers(f"load {path}"):
            model = load_model(path, settings, dtype, attention)
        with _blaming_transformers(f"trace {path}"):
            tensors = record_taps(model, tokens, taps, start_position)

    indices = np.arange(len(tokens), dtype=np.int32)
    tensors |= {
        "token_ids": np.array(tokens, np.int32),
        "positions": indices + start_position,
        "requests": np.zeros_like(indices),
    }
    metadata = {
        "format": "farspan-trace",
        "version": "1",
        "model_type": model.config.model_type,
        "heads": str(model.config.num_attention_heads),
        "precision": dtype,
    }
    _core.save_tensors(output, {name: View(name, array) for name, array in tensors.items()}, metadata)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """transformers would draw bars, and list each tensor of the layers that are left out."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


@contextlib.contextmanager
def _blaming_transformers(action: str) -> Iterator[None]:
    """transformers raises errors of every type for a checkpoint that it does not take."""
    try:
        yield
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"transformers {transformers.__version__} cannot {action}: {cause}") from error
