"""nano-vllm's tokenizer is that of transformers, and scripts use all of it."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import farspan


class Tokenizer(farspan.Tokenizer):
    """Farspan's tokenizer, which turns to transformers for what it lacks, and imports that only then."""

    def __init__(self, own: farspan.Tokenizer) -> None:
        vars(self).update(vars(own))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._full, name)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._full(*args, **options)

    def convert_tokens_to_ids(self, token: Any) -> Any:
        convert = super().convert_tokens_to_ids
        return convert(token) if isinstance(token, str) else [convert(one) for one in token]

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        encode = self._full.encode if options else super().encode
        return encode(text, add_special_tokens=add_special_tokens, **options)

    def decode(
        self, token_ids: int | Iterable[int], skip_special_tokens: bool = False, **options: Any
    ) -> str:
        decode = self._full.decode if options else super().decode
        return str(decode(token_ids, skip_special_tokens=skip_special_tokens, **options))

    @functools.cached_property
    def _full(self) -> Any:
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if Path(self.name_or_path).is_dir():
            return AutoTokenizer.from_pretrained(self.name_or_path)
        return PreTrainedTokenizerFast(tokenizer_object=self.vocabulary.backend, **self.special_tokens_map)
