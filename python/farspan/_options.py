"""From the keywords of `LLM` to the engine's options."""

import json
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from farspan import _checks, _core
from farspan._sizes import parse_size


def _json_object(name: str, value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, Mapping):
        _checks.refuse(name, "a dict", value)
    try:
        return json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        _checks.refuse(name, "a dict of values that JSON can hold", value)


def _gpu_blocks(name: str, value: object) -> int | None:
    count = _checks.optional(_checks.integer, name, value, low=-1)
    return None if count == -1 else count  # as nano-vllm spells "unset"


def _command(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    if isinstance(value, str):
        try:
            value = shlex.split(value)
        except ValueError as error:
            _checks.refuse(name, f"a command as a shell takes it ({error})", value)
    if not _checks.is_list(value):
        _checks.refuse(name, "a command, as a string or a list of words", value)
    return [_checks.text(name, word) for word in value]


GPU_KEYWORDS: dict[str, Callable[[str, object], object]] = {
    "enable_cpu_offload": _checks.boolean,
    "num_gpu_blocks": _gpu_blocks,
    "gpu_memory_utilization": partial(_checks.optional, _checks.number),
    "enforce_eager": _checks.boolean,
}
ENGINE_KEYWORDS: dict[str, Callable[[str, object], object]] = {
    "dtype": _checks.text,
    "device": _checks.text,
    "threads": partial(_checks.optional, _checks.integer, low=1, high=2**31 - 1),
    "max_model_len": partial(_checks.optional, _checks.integer),
    "max_num_seqs": _checks.integer,
    "max_num_batched_tokens": _checks.integer,
    "kvcache_block_size": _checks.integer,
    "enable_prefix_caching": _checks.boolean,
    "kv_cache_dtype": _checks.text,
    "kv_memory": partial(_checks.optional, parse_size),
    "kv_dir": partial(_checks.optional, _checks.path),
    "kv_disk": partial(_checks.optional, parse_size),
    "hf_overrides": _json_object,
    "tensor_parallel_size": _checks.integer,
    "launcher": _command,
    "quantization": partial(_checks.optional, _checks.text),
    "speculative": partial(_checks.optional, _checks.text),
    **GPU_KEYWORDS,
}


def engine_options(**given: object) -> _core.EngineOptions:
    """Those left out keep the engine's defaults."""
    options = _core.EngineOptions()
    for name, value in given.items():
        setattr(options, name, ENGINE_KEYWORDS[name](name, value))
    options.validate()
    return options
