"""The keywords that scripts give to nano-vllm, which passes over those that it does not know."""

import inspect
import logging
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import farspan

FARSPAN_KEYWORDS = set(inspect.signature(farspan.LLM).parameters)

# These keywords of nano-vllm, its forks and vLLM set memory, scheduling or logging, and change no answer.
_WITHOUT_EFFECT = [
    *("num_*_blocks", "num_gpu_blocks_override", "block_size", "kv_cache_memory_*", "swap_space"),
    *("*_offload_gb", "offload_policy", "num_transfer_streams", "num_kv_buffers", "preemption_mode"),
    *("*chunked_prefill", "*_partial_prefills", "scheduling_policy", "async_scheduling"),
    *("num_scheduler_steps", "*cuda_graph*", "max_seq_len_to_capture", "compilation_config"),
    *("pipeline_parallel_size", "data_parallel_size", "enable_expert_parallel", "attention_backend"),
    *("distributed_executor_backend", "disable_custom_all_reduce", "disable_async_output_proc"),
    *("disable_cascade_attn", "enable_sleep_mode", "max_logprobs", "limit_mm_per_prompt"),
    *("*log_stats*", "*log_requests", "log_level", "verbose", "use_tqdm*", "served_model_name"),
    *("trust_remote_code", "download_dir", "enable_lora", "max_lora*"),
    # These only tune a sparse_policy, and any but the full one is refused.
    *("sparse_*_blocks", "minference_*"),
]
# These are the values that ask for what Farspan does anyway.
_USUAL_VALUES: dict[str, list[object]] = {
    "eos": [-1],
    "generation_config": ["vllm"],
    "load_format": ["auto", "safetensors"],
    "runner": ["auto", "generate"],
    "task": ["auto", "generate"],
    "tokenizer_mode": ["auto", "slow"],
    "skip_tokenizer_init": [False],
    "disable_sliding_window": [False],
    "sparse_policy": ["full", "FULL"],
}
_ADVICE = {
    "eos": "give stop_token_ids to SamplingParams",
    "hf_config": "use hf_overrides",
    "rope_scaling": "put it in hf_overrides",
    "rope_theta": "put it in hf_overrides",
    "torch_dtype": "use dtype",
    "hf_token": "set HF_TOKEN",
}


def farspan_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords that `farspan.LLM` takes. Any other is refused, unless it cannot change an answer."""
    others = sorted(keywords.keys() - FARSPAN_KEYWORDS)
    for name in others:
        value = getattr(keywords[name], "name", keywords[name]) if name == "sparse_policy" else keywords[name]
        usual = _USUAL_VALUES.get(name, [])
        if not (value is None or value in usual or any(fnmatchcase(name, glob) for glob in _WITHOUT_EFFECT)):
            advice = _ADVICE.get(name, "leave it out")
            raise ValueError(f"the keyword {name} is not supported, and may change the answer; {advice}")
    if others:
        logging.getLogger("farspan").warning("farspan: these are ignored: %s", ", ".join(others))
    return {name: value for name, value in keywords.items() if name in FARSPAN_KEYWORDS}
