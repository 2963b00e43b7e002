"""A folder's tokenizer.json, loaded with the corrections that transformers takes from its settings."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, pre_tokenizers

from farspan._files import read_settings, read_text
from farspan._text.tokens.vocabulary import NoTokenizer, Vocabulary

_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# Farspan does not read these, but transformers can make a tokenizer.json from them.
OLDER_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model", "tekken.json")


def read_vocabulary(folder: Path, settings: Mapping[str, Any]) -> Vocabulary:
    """`settings` are those of tokenizer_config.json."""
    backend = _load_backend(folder / "tokenizer.json")
    _apply_llama_spacing(backend, settings)
    with reading_settings(folder):
        _add_missing_tokens(backend, settings)
        special_tokens = _special_tokens({**read_settings(folder / "special_tokens_map.json"), **settings})
    return Vocabulary(backend, special_tokens)


@contextlib.contextmanager
def reading_settings(folder: Path) -> Iterator[None]:
    """Blames tokenizer_config.json for what goes wrong while its entries are used."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise OSError(f"{folder / 'tokenizer_config.json'} has a malformed entry: {error!r}") from None


def has_tokenizer(folder: Path) -> bool:
    # A link to nothing is a damaged tokenizer, and not the lack of one.
    return os.path.lexists(folder / "tokenizer.json")


def require_tokenizer(folder: Path) -> None:
    """Says what the folder lacks, and how to make it. A download from the hub leaves the older files out."""
    if has_tokenizer(folder):
        return
    older = " and ".join(name for name in OLDER_FILES if (folder / name).exists())
    origin = str(folder) if older else "NAME"
    command = f"AutoTokenizer.from_pretrained({origin!r}).save_pretrained({str(folder)!r})"
    source = f", only {older}; transformers makes it" if older else "; if the model has a tokenizer, make it"
    raise NoTokenizer(f"{folder} has no tokenizer.json{source} with {command}")


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    source = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(source)
    except Exception as error:  # the library raises nothing narrower
        raise OSError(f"{path} is not a valid tokenizer: {error}") from None
    # Some files keep the limits that they were trained with, which would cut a long prompt.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _apply_llama_spacing(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """For tokenizers like Llama 2's, transformers takes the leading space from the settings, not the file."""
    is_llama = settings.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if not (is_llama and getattr(backend.model, "byte_fallback", False)):  # DeepSeek's have only the name.
        return
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    stages = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*stages, decoders.Strip(" ", left=1)] if adds_space else stages)


def _add_missing_tokens(backend: tokenizers.Tokenizer, settings: Mapping[str, Any]) -> None:
    """Some models list their newest tokens in tokenizer_config.json alone."""
    listed = settings.get("added_tokens_decoder") or {}
    for token_id in sorted(listed, key=int):
        if backend.token_to_id(listed[token_id]["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**listed[token_id])])


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    named = {name: token for name in _SPECIAL_TOKENS if (token := settings.get(name))}
    return {name: token if isinstance(token, str) else token["content"] for name, token in named.items()}
