"""vLLM's keywords that are not Farspan's: renamed, passed over if they change no answer, or refused."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from farspan import _checks

T = TypeVar("T")


@dataclass(frozen=True)
class Keywords:
    without_effect: Sequence[str]
    # With None or one of its values, such a keyword asks for what Farspan does anyway.
    usual_values: Mapping[str, Sequence[object]]
    advice: Mapping[str, str] = field(default_factory=dict)
    is_frequent: bool = False  # A script may make a million such calls, so each line is logged once.

    def knows(self, name: str) -> bool:
        return name in self.without_effect or name in self.usual_values

    def pass_over(self, given: Mapping[str, object]) -> None:
        """Logs one line, unless a keyword may change the answer. All of them must be known."""
        for name, value in given.items():
            if value is not None and value not in self.usual_values.get(name, [value]):
                raise ValueError(
                    f"the keyword {name} is not supported, and may change the answer; "
                    + self.advice.get(name, "leave it out")
                )
        if given:
            (_log_once if self.is_frequent else _log)(", ".join(sorted(given)))

    def take_from(self, keywords: Mapping[str, T]) -> dict[str, T]:
        """Returns the keywords that are not in this table."""
        self.pass_over({name: value for name, value in keywords.items() if self.knows(name)})
        return {name: value for name, value in keywords.items() if not self.knows(name)}


def _names(text: str) -> list[str]:
    return text.split()


def _each(names: str, *values: object) -> dict[str, Sequence[object]]:
    return dict.fromkeys(_names(names), values)


# Those without effect set memory, scheduling, kernels or logging, or prepare for requests that are refused.
ENGINE = Keywords(
    without_effect=_names("""
        swap_space cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step offload_params kv_offloading_size kv_offloading_backend preemption_mode
        enable_chunked_prefill max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold
        scheduling_policy async_scheduling num_scheduler_steps stream_interval prefix_caching_hash_algo
        disable_hybrid_kv_cache_manager mamba_cache_mode mamba_block_size performance_mode optimization_level
        max_seq_len_to_capture cudagraph_capture_sizes max_cudagraph_capture_size compilation_config
        attention_backend attention_config kernel_config moe_backend enable_flashinfer_autotune
        disable_cascade_attn pipeline_parallel_size data_parallel_size enable_expert_parallel
        distributed_executor_backend disable_custom_all_reduce disable_async_output_proc
        max_parallel_loading_workers safetensors_load_strategy enable_sleep_mode max_logprobs
        disable_log_stats disable_log_requests enable_log_requests log_level use_tqdm_on_load profiler_config
        served_model_name trust_remote_code code_revision download_dir model_impl
        limit_mm_per_prompt language_model_only skip_mm_profiling mm_processor_kwargs mm_processor_cache_gb
        allowed_local_media_path allowed_media_domains
        enable_lora max_loras max_lora_rank max_cpu_loras lora_dtype fully_sharded_loras
        guided_decoding_backend reasoning_parser reasoning_config
    """),
    usual_values={
        **_each("runner task", "auto", "generate"),
        **_each("convert", "auto", "none"),
        **_each("tokenizer_mode", "auto", "slow", "hf"),
        **_each("load_format", "auto", "safetensors", "gguf"),
        **_each("config_format", "auto", "hf"),
        **_each("generation_config", "auto", "vllm"),
        **_each("logprobs_mode", "raw_logprobs"),
        **_each("skip_tokenizer_init disable_sliding_window enable_prompt_embeds calculate_kv_scales", False),
        **_each("logits_processors", []),
        **_each("override_generation_config", {}),
        **_each(
            "structured_outputs_config", {}, *({"backend": name} for name in ("auto", "guidance", "xgrammar"))
        ),
        **_each("hf_token hf_config_path rope_scaling rope_theta pooler_config quantization_config"),
        **_each("tokenizer_revision speculative_config spec_model"),
    },
    advice={
        "rope_scaling": "put it in hf_overrides",
        "rope_theta": "put it in hf_overrides",
        "hf_token": "set HF_TOKEN",
        "tokenizer_revision": "give a folder as tokenizer",
        "speculative_config": "its method must be 'ngram' or 'mtp'",
        "override_generation_config": "give those values to SamplingParams",
        "structured_outputs_config": "give those values to StructuredOutputsParams",
    },
)
_RENAMED = {
    "block_size": "kvcache_block_size",
    "kv_cache_memory_bytes": "kv_memory",
    "num_gpu_blocks_override": "num_gpu_blocks",
    "spec_method": "speculative",
}

_SAMPLING = Keywords(
    without_effect=("output_kind", "stream_interval", "skip_clone", "flat_logprobs", "detokenize"),
    usual_values={
        **_each("best_of", 1),
        **_each("spaces_between_special_tokens", True, False),
        **_each("use_beam_search skip_reading_prefix_cache watermarking", False),
        **_each("logits_processors", []),
        **_each("extra_args", {}),
        **_each("guided_decoding truncate_prompt_tokens repetition_detection"),
    },
    advice={"guided_decoding": "use structured_outputs", "best_of": "use n"},
    is_frequent=True,
)
_CALLS = Keywords(
    without_effect=("priority", "mm_processor_kwargs", "chat_template_content_format"),
    usual_values={**_each("lora_request"), **_each("tokenization_kwargs", {})},
    is_frequent=True,
)


def engine_keywords(given: Mapping[str, Any], revision: str | None) -> dict[str, Any]:
    """Returns the keywords under Farspan's names. An unknown one is left for the caller to refuse."""
    keywords = dict(given)
    if keywords.get("tokenizer_revision") == revision and "tokenizer_revision" in keywords:
        keywords["tokenizer_revision"] = None
    # The engine chooses the number of drafts itself, and drafts change no answer.
    if isinstance(drafts := keywords.get("speculative_config"), Mapping) and drafts.get("method") in (
        "ngram",
        "mtp",
    ):
        keywords["spec_method"] = keywords.pop("speculative_config")["method"]
    for theirs, ours in _RENAMED.items():
        if (value := keywords.pop(theirs, None)) is not None and keywords.setdefault(ours, value) != value:
            _checks.refuse(theirs, f"left out or equal to {ours}", value)
    return ENGINE.take_from(keywords)


def check_call_keywords(function: str, given: Mapping[str, object]) -> None:
    if unknown := _CALLS.take_from(given):
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(unknown))!r}")


def takes_sampling_keywords(params: type[T]) -> type[T]:
    """Lets the class take the keywords of vLLM's SamplingParams that it has no field for."""
    own = params.__init__

    @functools.wraps(own)
    def __init__(self: T, *arguments: Any, **keywords: Any) -> None:
        own(self, *arguments, **_SAMPLING.take_from(keywords))

    params.__init__ = __init__  # type: ignore[assignment, method-assign]
    return params


def _log(names: str) -> None:
    logging.getLogger("farspan").warning("farspan: these are ignored: %s", names)


_log_once = functools.lru_cache(maxsize=64)(_log)
