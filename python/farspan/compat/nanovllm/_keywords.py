"""The keywords that scripts give to nano-vllm, which passes over those that it does not know."""

import inspect
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import farspan
from farspan._vllm import ENGINE, Keywords

FARSPAN_KEYWORDS = set(inspect.signature(farspan.LLM).parameters)

# Beside vLLM's, these keywords of nano-vllm and its forks change no answer.
_WITHOUT_EFFECT = [
    *("num_*_blocks", "num_gpu_blocks_override", "block_size", "kv_cache_memory_*"),
    *("*_offload_gb", "offload_policy", "num_transfer_streams", "num_kv_buffers"),
    *("*chunked_prefill", "*cuda_graph*", "*log_stats*", "verbose", "use_tqdm*", "max_lora*"),
    # These only tune a sparse_policy, and any but the full one is refused.
    *("sparse_*_blocks", "minference_*"),
]
_USUAL_VALUES = {**ENGINE.usual_values, "eos": [-1], "sparse_policy": ["full", "FULL"]}
_ADVICE = {
    **ENGINE.advice,
    "eos": "give stop_token_ids to SamplingParams",
    "hf_config": "use hf_overrides",
    "torch_dtype": "use dtype",
}


def farspan_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `farspan.LLM` takes. Any other is refused, unless it cannot change an answer."""
    others = {name: keywords[name] for name in sorted(keywords.keys() - FARSPAN_KEYWORDS)}
    if "sparse_policy" in others:
        others["sparse_policy"] = getattr(others["sparse_policy"], "name", others["sparse_policy"])
    patterns = [*ENGINE.without_effect, *_WITHOUT_EFFECT]
    harmless = [name for name in others if any(fnmatchcase(name, glob) for glob in patterns)]
    usual = {name: _USUAL_VALUES.get(name, ()) for name in others if name not in harmless}
    Keywords(harmless, usual, _ADVICE).pass_over(others)
    return {name: value for name, value in keywords.items() if name in FARSPAN_KEYWORDS}
