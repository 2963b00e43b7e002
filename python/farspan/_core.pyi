"""The extension module, built from python/bindings. include/farspan describes the fields."""

import os
from collections.abc import Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

version: str

def system_info() -> dict[str, Any]: ...

@final
class SamplingParams:
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    max_tokens: int | None
    stop_token_ids: list[int]
    ignore_eos: bool
    logprobs: int | None
    prompt_logprobs: int | None
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    def validate(self) -> None: ...

@final
class EngineOptions:
    dtype: str
    device: str
    threads: int | None
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    kvcache_block_size: int
    enable_prefix_caching: bool
    kv_cache_dtype: str
    kv_memory: int | None
    hf_overrides: str
    def validate(self) -> None: ...

@final
class Update:
    @property
    def request(self) -> int: ...
    @property
    def prompt_tokens_done(self) -> int: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def token(self) -> int | None: ...
    @property
    def logprobs(self) -> list[tuple[int, float]]: ...
    @property
    def prompt_logprobs(self) -> list[list[tuple[int, float]]]: ...
    @property
    def finish_reason(self) -> Literal["stop", "length"] | None: ...

@final
class Engine:
    def __init__(self, folder: os.PathLike[str], options: EngineOptions) -> None: ...
    def close(self) -> None: ...
    def info(self) -> dict[str, Any]: ...
    def stats(self) -> dict[str, Any]: ...
    def logits(self, tokens: Sequence[int], last: int | None) -> NDArray[np.float32]: ...

@final
class Inbox:
    def __init__(self, engine: Engine) -> None: ...
    def submit(self, prompt: Sequence[int], params: SamplingParams) -> int: ...
    def cancel(self, request: int) -> None: ...
    def cancel_all(self) -> None: ...
    def collect(self) -> list[Update]: ...
