"""What the clients of other engines send: other names for our parameters, and values that ask for nothing."""

from typing import Any

from farspan._checks import as_integer
from farspan.serve.errors import ApiError

TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
NO_LIMIT = (-1, -2)  # the second is Ollama's "fill the context"

# These objects hold more parameters: Ollama's, and what OpenAI's Python client would have unpacked.
_WRAPPERS = ("extra_body", "options")
_ALIASES = {
    **dict.fromkeys(("n_predict", "num_predict", "max_new_tokens"), "max_tokens"),
    "repeat_penalty": "repetition_penalty",
    "n_cmpl": "n",
    "min_new_tokens": "min_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    **dict.fromkeys(("thinking_budget", "thinking_budget_tokens"), "thinking_token_budget"),
    **dict.fromkeys(("reasoning_budget", "reasoning_budget_tokens"), "thinking_token_budget"),
}
_INTEGERS = (
    *TOKEN_LIMITS,
    "n",
    "seed",
    "top_k",
    "logprobs",
    "top_logprobs",
    "min_tokens",
    "thinking_token_budget",
)

# No value of these could change an answer.
_NO_EFFECT = frozenset(
    {
        # Labels and hints.
        *("user", "metadata", "safety_identifier", "service_tier", "request_id", "rid", "session_id"),
        *("verbosity", "prediction"),
        # Caching and placement. A cached prefix has the same bits as a computed one.
        *("cache_prompt", "prompt_cache_key", "prompt_cache_retention", "n_cache_reuse"),
        *("id_slot", "slot_id", "keep_alive", "ttl"),
        *("num_batch", "num_gpu", "main_gpu", "num_thread", "numa", "low_vram", "use_mmap", "use_mlock"),
        # A prompt is cut only by truncate_prompt_tokens.
        *("num_ctx", "n_keep", "num_keep"),
        # How often a silent stream gets a comment.
        "sse_ping_interval",
        # Settings of features that are refused unless they are off.
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("length_penalty", "early_stopping", "grammar_lazy", "guided_decoding_backend"),
    }
)


def _each(names: str, *values: object) -> dict[str, tuple[object, ...]]:
    return dict.fromkeys(names.split(), values)


# Parameters that a route does not implement are accepted with these values, which ask for nothing.
OFF_VALUES = {
    "modalities": (["text"],),
    "function_call": ("none", "auto"),  # `functions` must be empty
    "tool_choice": ("none", "auto"),  # on the route that takes no tools
    "reasoning_format": ("auto", "deepseek"),
    "repeat_last_n": (-1,),
    **_each("best_of typical_p typ_p tfs_z", 1),
    **_each("priority min_keep n_probs n_indent top_a top_logprobs", 0),
    **_each("mirostat dynatemp_range xtc_probability dry_multiplier", 0),
    **_each("top_n_sigma t_max_predict_ms", -1, 0),
    **_each("store raw use_beam_search", False),
    **_each("post_sampling_probs", False),
    **_each("return_tokens return_hidden_states", False),
    **_each("spaces_between_special_tokens include_reasoning separate_reasoning stream_reasoning", True),
    **_each("penalize_newline penalize_nl parse_tool_calls parse_special", True),
    **_each("suffix lora_path", ""),
    **_each("functions tools documents lora grammar_triggers", []),
    **_each("logits_processors preserved_tokens stop_regex", []),
    **_each("chat_template_kwargs mm_processor_kwargs vllm_xargs session_params", {}),
}


def translate(body: dict[str, Any]) -> dict[str, Any]:
    """Returns the same request under our names, without nulls and without what has no effect."""
    items: list[tuple[str, Any]] = []
    for name, value in body.items():
        items += value.items() if name in _WRAPPERS and isinstance(value, dict) else [(name, value)]
    fields: dict[str, Any] = {}
    for name, value in items:
        ours = _ALIASES.get(name, name)
        if value is not None and name not in _NO_EFFECT:
            value = as_integer(value) if ours in _INTEGERS else value
            if fields.setdefault(ours, value) is not value and fields[ours] != value:
                message = f"{ours[:100]} is given twice, with different values"
                raise ApiError(400, message + (f"; once as {name}" if name != ours else ""), param=ours[:100])

    if fields.get("seed") == -1:
        del fields["seed"]
    if fields.get("top_p") == 0:  # only the best token is left
        fields |= {"top_p": 1, "top_k": 1}
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    if fields.get("repeat_last_n") == 0:  # the window of the repetition penalty is empty
        fields["repetition_penalty"] = 1
    if fields.get("repetition_penalty", 1) == 1:
        for name in ("repeat_last_n", "penalize_newline", "penalize_nl"):
            fields.pop(name, None)
    return fields
