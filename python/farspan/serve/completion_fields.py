"""The parameters that OpenAI's two kinds of completion share."""

from dataclasses import dataclass
from typing import Any

from farspan import _checks
from farspan.serve.call import MAX_CHOICES
from farspan.serve.errors import ApiError
from farspan.serve.fields import MAX_LOGPROBS, Fields, mapping
from farspan.serve.model import ServedModel, Truncation
from farspan.serve.shapes import take_answer

_MAX_BIAS_PAIRS, _MAX_BIAS_CHARACTERS = 4096, 256
_LOWEST_BIAS = -100.0


@dataclass(frozen=True)
class ChunkOptions:
    include_usage: bool
    continuous_usage: bool
    with_token_ids: bool
    tokens_as_ids: bool  # Log-probabilities spell a token as token_id:N.
    prompt_logprobs: int | None
    timings_per_token: bool

    @classmethod
    def take(cls, fields: Fields) -> "ChunkOptions":
        stream = Fields(fields.take("stream_options", mapping, {}), "stream_options.")
        include_usage = stream.take("include_usage", _checks.boolean, False)
        continuous_usage = stream.take("continuous_usage_stats", _checks.boolean, False)
        stream.take("include_obfuscation", _checks.boolean, False)
        stream.finish()
        prompt_logprobs = fields.take("prompt_logprobs", _checks.integer, None, low=0, high=MAX_LOGPROBS)
        if prompt_logprobs is not None and fields.peek("stream") is True:
            raise ApiError(400, "prompt_logprobs cannot be used with stream", param="prompt_logprobs")
        return cls(
            include_usage,
            include_usage and continuous_usage,
            fields.take("return_token_ids", _checks.boolean, False),
            fields.take("return_tokens_as_token_ids", _checks.boolean, False),
            prompt_logprobs,
            fields.take("timings_per_token", _checks.boolean, False),
        )


def take_settings(fields: Fields, model: ServedModel) -> dict[str, Any]:
    """The keywords of Settings that both kinds spell alike."""
    biases = {}
    if isinstance(fields.peek("logit_bias"), list):
        biases = fields.need("logit_bias", _listed_biases, model=model)
    return {
        "model": fields.take("model", _checks.text, ""),
        "stream": fields.take("stream", _checks.boolean, False),
        "reports_progress": fields.take("return_progress", _checks.boolean, False),
        "n": fields.take("n", _checks.integer, 1, low=1, high=MAX_CHOICES),
        "sampling": fields.sampling() | ({"logit_bias": biases} if biases else {}),
        "asks_for_no_limit": fields.asks_for_no_limit,
        "answer": take_answer(fields),
        "cache_salt": fields.take("cache_salt", _checks.text, ""),
    }


def _listed_biases(name: str, value: list[Any], model: ServedModel) -> dict[int, float]:
    """llama.cpp's form. A text stands for each of its tokens, and false is the lowest bias."""
    if len(value) > _MAX_BIAS_PAIRS:
        _checks.refuse(name, f"an object, or a list of at most {_MAX_BIAS_PAIRS} pairs", value)
    biases: dict[int, float] = {}
    for index, pair in enumerate(value):
        place = f"{name}[{index}]"
        if not (isinstance(pair, list) and len(pair) == 2):
            _checks.refuse(place, "a token id or a text, and its bias", pair)
        bias = _LOWEST_BIAS if pair[1] is False else _checks.number(place, pair[1])
        if not isinstance(pair[0], str):
            tokens = _checks.token_ids(place, pair[:1])
        elif len(pair[0]) <= _MAX_BIAS_CHARACTERS:
            tokens = model.tokenizer_for(name).encode(pair[0], add_special_tokens=False)
        else:
            _checks.refuse(place, f"a text of at most {_MAX_BIAS_CHARACTERS} characters", pair[0])
        biases |= dict.fromkeys(tokens, bias)
    return biases


def take_truncation(fields: Fields, model: ServedModel, max_tokens: int | None) -> Truncation | None:
    """As in vLLM, -1 keeps as many tokens as leave room for `max_tokens`."""
    if (side := fields.take("truncation_side", _checks.text, "left")) not in ("left", "right"):
        raise ApiError(400, "truncation_side must be 'left' or 'right'", param="truncation_side")
    name = "truncate_prompt_tokens"
    if (kept := fields.take(name, _checks.integer, None, low=-1, high=model.max_model_len)) is None:
        return None
    if kept == -1:
        kept = model.max_model_len - (max_tokens or 1)
    if kept < 1:
        raise ApiError(400, f"{name} leaves no token of the prompt", param=name)
    return Truncation(kept, keeps_end=side == "left")


def take_reported_tokens(fields: Fields, *, has_logprobs: bool) -> list[int]:
    """The tokens whose log-probabilities take the place of the best ones'."""
    name = "logprob_token_ids"
    ids: list[int] = fields.take(name, _checks.token_ids, [])
    if len(ids) > MAX_LOGPROBS or (ids and not has_logprobs):
        message = f"{name} may have {MAX_LOGPROBS} ids, and needs logprobs and a token to generate"
        raise ApiError(400, message, param=name)
    return ids
