"""Opens a checkpoint in transformers, on the CPU, with none of the checkpoint's own code."""

import contextlib
import copy
import json
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM

from farspan._files import of_text_model, read_model_config, read_settings

Settings = dict[str, Any]

# An override in one spelling hides the file's value in all.
_SPELLINGS = (
    ("rope_scaling", "rope_parameters"),
    ("layer_types", "compress_ratios"),
    ("mlp_layer_types", "first_k_dense_replace", "num_hash_layers"),
)
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROTATED_SHARE = "partial_rotary_factor"
_MULTIMODAL = ("qwen3_5", "qwen3_5_moe")
_INDEX = "model.safetensors.index.json"
_FP8_TILE = 128
# Those of AWQ, GPTQ, compressed-tensors and ModelOpt. The FP8 that transformers reads has none of them.
_PACKED_SUFFIXES = (".qweight", ".weight_packed", ".weight_scale")


def read_config(path: Path, hf_overrides: Mapping[str, Any]) -> Settings:
    """Lays the overrides over config.json as the engine does. transformers would lose RoPE's base."""
    settings = _without_vision(read_model_config(path))
    if not hf_overrides:
        return settings
    overrides = _without_vision(copy.deepcopy(dict(hf_overrides)))
    if share := _rope_options(settings).pop(_ROTATED_SHARE, None):
        settings[_ROTATED_SHARE] = share
    for base, table in _rope_tables(settings).items():
        if theta := table.pop("rope_theta", None):
            settings[base] = theta
    hidden = {key for keys in _SPELLINGS if any(overrides.get(one, {}) != {} for one in keys) for key in keys}
    if _ORIGINAL_LENGTH in _rope_options(overrides):
        hidden.add(_ORIGINAL_LENGTH)

    settings = {key: value for key, value in settings.items() if key not in hidden} | overrides
    for base, table in _rope_tables(settings).items():
        if base in settings:
            table.setdefault("rope_theta", settings[base])
    return settings


def _without_vision(config: Settings) -> Settings:
    """One level of keys, which has transformers build no vision tower."""
    settings = of_text_model(config)
    if settings.get("model_type") in _MULTIMODAL:
        settings["model_type"] += "_text"
    return settings


def _rope_options(settings: Settings) -> Settings:
    return settings.get("rope_scaling") or settings.get("rope_parameters") or {}


def _rope_tables(settings: Settings) -> dict[str, Settings]:
    """The options that may hold a `rope_theta`, by the top-level key that means the same."""
    options = _rope_options(settings)
    if settings.get("model_type") == "deepseek_v4":
        return {"rope_theta": options.get("main") or {}, "compress_rope_theta": options.get("compress") or {}}
    return {"rope_theta": options}


def refuse_packed(folder: Path) -> None:
    """transformers leaves these formats to other packages. Alone, it may take codes for values."""
    for path in sorted(folder.glob("model*.safetensors")):
        # The engine says what is wrong with a damaged file.
        with contextlib.suppress(SafetensorError), safe_open(path, "pt") as file:
            if packed := [name for name in file.offset_keys() if name.endswith(_PACKED_SUFFIXES)]:
                raise ValueError(
                    f"{folder}: weights of AWQ, GPTQ, compressed-tensors or ModelOpt ({packed[0]}) cannot be "
                    "compared with transformers; run `farspan trace` on them and on the original checkpoint, "
                    "and compare the two with `farspan diff`"
                )


def load_model(path: Path, settings: Settings, dtype: str, attention: str) -> Any:
    """`settings` may have fewer layers than the checkpoint."""
    settings = copy.deepcopy(settings)
    for key in ("layer_types", "mlp_layer_types"):
        if settings.get(key):
            settings[key] = settings[key][: settings["num_hidden_layers"]]
    _fold_attn_factor(settings)
    options = {
        "dtype": getattr(torch, dtype),
        "attn_implementation": attention,
        "experts_implementation": "eager",
    }
    if path.is_file():
        from farspan._inspect.transformers_trace.dequantised import load_dequantised  # It needs gguf.

        divisors = _rope_options(settings).pop("frequency_divisors", None)
        return load_dequantised(path, AutoConfig.for_model(**settings), divisors, **options)
    if (settings.get("quantization_config") or {}).get("quant_method") != "fp8":
        settings.pop("quantization_config", None)  # The engine has found the weights to be plain floats.
    else:
        settings["quantization_config"]["dequantize"] = True  # its FP8 kernels need a GPU
        _refuse_partial_tiles(path)

    with _shards_at_hand(path) as folder:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=AutoConfig.for_model(**settings),
            trust_remote_code=False,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,  # its own error points to a log
            output_loading_info=True,
            **options,
        )
    if unread := sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}):
        raise ValueError(
            f"it finds no tensor of the right name and shape for {unread[0]} ({len(unread)} in all)"
        )
    return model


@contextlib.contextmanager
def _shards_at_hand(folder: Path) -> Iterator[Path]:
    """transformers opens every shard that the index lists, but those of a vision tower are not downloaded."""
    index = read_settings(folder / _INDEX)
    listed = index.get("weight_map", {})
    kept = {tensor: file for tensor, file in listed.items() if (folder / file).exists()}
    if kept == listed:
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.absolute().iterdir():
            if path.name != _INDEX:
                Path(scratch, path.name).symlink_to(path)
        Path(scratch, _INDEX).write_text(json.dumps(index | {"weight_map": kept}), encoding="utf-8")
        yield Path(scratch)


def _fold_attn_factor(settings: Settings) -> None:
    """transformers ignores YaRN's `attn_factor`, so it gets the whole scale as `attention_factor`."""
    options = _rope_options(settings)
    for table in (options, options.get("main") or {}, options.get("compress") or {}):
        attn_factor = table.pop("attn_factor", None)
        if not attn_factor or table.get("attention_factor") or not table.get("factor"):
            continue
        growth = 0.1 * math.log(max(table["factor"], 1))
        above, below = table.get("mscale"), table.get("mscale_all_dim")
        scale = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
        is_unscaled = settings["model_type"] == "deepseek_v4" and table is options
        table["attention_factor"] = attn_factor * (1 if is_unscaled else scale)


def _refuse_partial_tiles(folder: Path) -> None:
    """transformers divides a matrix's rows equally among its scales, which would be blamed on us."""
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                stored = file.get_slice(name)
                partial = any(side > _FP8_TILE and side % _FP8_TILE for side in stored.get_shape()[-2:])
                if partial and stored.get_dtype() == "F8_E4M3":
                    raise ValueError(f"it reads FP8 only in whole tiles, and {name} is {stored.get_shape()}")
