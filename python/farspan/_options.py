"""From the keywords of `LLM` to the engine's options."""

import json
import numbers
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from farspan import _checks, _core
from farspan._sizes import parse_size

# What other engines and libraries call the same choices.
_FLOAT16 = dict.fromkeys(["float16", "half", "fp16", "f16"], "float16")
_BFLOAT16 = dict.fromkeys(["bfloat16", "bf16"], "bfloat16")
_FLOAT32 = dict.fromkeys(["float32", "float", "fp32", "f32"], "float32")
_INT8 = dict.fromkeys(["int8", "q8_0"], "int8")
_FP8 = dict.fromkeys(["fp8", "fp8_e4m3", "fp8_e4m3fn", "float8_e4m3fn", "fp8_ds_mla"], "fp8")
_AUTO = {"auto": "auto"}
_OFF = dict.fromkeys(["", "none", "null", "off", "false"])
_DTYPES = _AUTO | _FLOAT16 | _BFLOAT16 | _FLOAT32
# The cache has one format of 16 bits, which is at least as close to float32 as bfloat16.
_CACHE_DTYPES = _AUTO | _FLOAT16 | dict.fromkeys(_BFLOAT16, "float16") | _FLOAT32 | _INT8 | _FP8
_DEVICES = _AUTO | dict.fromkeys(["cpu", "cpu:0"], "cpu") | dict.fromkeys(["cuda", "cuda:0", "gpu"], "cuda")


def _choice(spellings: Mapping[str, str | None], name: str, value: object) -> str | None:
    """PyTorch's and NumPy's objects count by their names. The engine refuses any other string."""
    spelling = str(getattr(value, "__name__", value)).strip().lower().removeprefix("torch.")
    return spellings[spelling] if spelling in spellings else _checks.text(name, value)


def _or_default(check: Callable[[str, object], object], name: str, value: object) -> object:
    """None for -1 and "auto", by which other engines' users leave a count to the engine."""
    is_default = isinstance(value, str | numbers.Integral) and str(value).strip().lower() in ("-1", "auto")
    return None if is_default else check(name, value)


def _size(name: str, value: object) -> int | None:
    return None if isinstance(value, str) and value.strip().lower() == "auto" else parse_size(name, value)


def _json_object(name: str, value: object) -> str:
    if not isinstance(value, Mapping):
        _checks.refuse(name, "a dict", value)
    try:
        return json.dumps(dict(value), allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        _checks.refuse(name, "a dict of values that JSON can hold", value)


def _command(name: str, value: Any) -> list[str]:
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
    "num_gpu_blocks": partial(_or_default, partial(_checks.integer, low=0)),
    "gpu_memory_utilization": _checks.number,
    "enforce_eager": _checks.boolean,
}
ENGINE_KEYWORDS: dict[str, Callable[[str, object], object]] = {
    "dtype": partial(_choice, _DTYPES),
    "device": partial(_choice, _DEVICES),
    "threads": partial(_or_default, partial(_checks.integer, low=1, high=2**31 - 1)),
    "max_model_len": partial(_or_default, _checks.integer),
    "max_num_seqs": _checks.integer,
    "max_num_batched_tokens": _checks.integer,
    "kvcache_block_size": _checks.integer,
    "enable_prefix_caching": _checks.boolean,
    "kv_cache_dtype": partial(_choice, _CACHE_DTYPES),
    "kv_memory": _size,
    "kv_dir": _checks.path,
    "kv_disk": _size,
    "hf_overrides": _json_object,
    "tensor_parallel_size": _checks.integer,
    "launcher": _command,
    "quantization": partial(_choice, _OFF | _INT8 | {"auto": None}),
    "speculative": partial(_choice, _OFF | {"ngram": "ngram"}),
    **GPU_KEYWORDS,
}


def engine_options(**given: object) -> _core.EngineOptions:
    """Those that are left out or None keep the engine's defaults."""
    options = _core.EngineOptions()
    for name, value in given.items():
        if value is not None and (checked := ENGINE_KEYWORDS[name](name, value)) is not None:
            setattr(options, name, checked)
    if options.kv_cache_dtype == "float32":
        if options.dtype != "float32":
            raise ValueError("kv_cache_dtype 'float32' needs dtype 'float32'; the tuned path has 'float16'")
        options.kv_cache_dtype = "auto"
    options.validate()
    return options
