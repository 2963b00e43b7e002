"""The sampling that a model's authors recommend, which the command line and the server take as defaults."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from farspan import _checks
from farspan._files import read_settings
from farspan._gguf import Metadata
from farspan._sampling import SamplingParams

_FILTERS = ("top_p", "top_k", "min_p")
_PENALTIES = ("presence_penalty", "frequency_penalty")

# For each source: its keys with their names in SamplingParams, and then its keys that would change answers
# and are not implemented, with the values that turn them off.
_CONFIG_KEYS = {
    **{name: name for name in ("temperature", *_FILTERS, "repetition_penalty", *_PENALTIES)},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
_CONFIG_UNUSED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **{name: [] for name in ("bad_words_ids", "force_words_ids", "sequence_bias")},
    **{name: [] for name in ("suppress_tokens", "begin_suppress_tokens")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    **dict.fromkeys(("top_h", "dola_layers", "watermarking_config")),
}
_GGUF_PREFIX = "general.sampling."
_GGUF_KEYS = {"temp": "temperature", "penalty_repeat": "repetition_penalty"} | {one: one for one in _FILTERS}
_GGUF_UNUSED: dict[str, object] = {"mirostat": 0, "xtc_probability": 0, "penalty_last_n": -1, "sequence": ""}
_OLLAMA_KEYS = {
    **{name: name for name in ("temperature", *_FILTERS, *_PENALTIES, "stop", "seed")},
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
}
_OLLAMA_UNUSED: dict[str, object] = {"mirostat": 0, "typical_p": 1, "tfs_z": 1, "repeat_last_n": -1}


def recommended_sampling(
    path: Path, overridden: Collection[str] = (), ollama_parameters: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Keywords of SamplingParams, and `do_sample`, which is None if the model does not say."""
    if not path.is_file():
        path = path / "generation_config.json"
        settings = read_settings(path)
        chosen = _keywords(path, settings, _CONFIG_KEYS, _CONFIG_UNUSED, overridden)
        return chosen | {"do_sample": settings.get("do_sample")}

    stored = {key: _as_written(one) for key, one in Metadata(path, _GGUF_PREFIX).under(_GGUF_PREFIX).items()}
    parameters = dict(ollama_parameters or {})
    if parameters.get("num_predict") in (0, -2):  # Like -1, these set no limit but the context.
        parameters["num_predict"] = -1
    chosen = _keywords(path, stored, _GGUF_KEYS, _GGUF_UNUSED, overridden)
    chosen |= _keywords("Ollama's Modelfile", parameters, _OLLAMA_KEYS, _OLLAMA_UNUSED, overridden)
    if chosen.get("max_tokens") == -1:
        del chosen["max_tokens"]
    # Neither source has a switch for sampling, so to set how it is done is to ask for it.
    samples = not {"temp", "temperature", *_FILTERS}.isdisjoint([*stored, *parameters])
    return chosen | {"do_sample": samples or None}


def _keywords(
    source: object,
    settings: Mapping[str, Any],
    names: Mapping[str, str],
    not_implemented: Mapping[str, object],
    overridden: Collection[str],
) -> dict[str, Any]:
    chosen = {
        name: _checks.as_integer(settings[key]) if name in ("top_k", "max_tokens") else settings[key]
        for key, name in names.items()
        if settings.get(key) is not None and name not in overridden
    }
    try:
        SamplingParams(**chosen)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    if unused := [key for key, off in not_implemented.items() if settings.get(key) not in (None, off)]:
        message = "farspan: %s sets %s, which is not supported; answers are generated without it"
        logging.getLogger("farspan").warning(message, source, ", ".join(unused))
    return chosen


def _as_written(value: object) -> object:
    """GGUF stores a float32, in which 0.6 becomes 0.60000002."""
    return float(f"{value:.6g}") if isinstance(value, float) else value
