"""The extension module, built from python/bindings. include/farspan describes the fields."""

import enum
import os
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

version: str

class RanksGone(RuntimeError): ...

def cuda_obstacle() -> str: ...
def system_info() -> dict[str, Any]: ...
def footprint(folder: os.PathLike[str], context: int | None, options: EngineOptions) -> dict[str, Any]: ...
def token_times(folder: os.PathLike[str], options: EngineOptions) -> dict[str, float] | None: ...
def gguf_metadata(path: os.PathLike[str], prefix: str = "") -> dict[str, Any]:
    """The keys under `prefix` of the model that a file is part of. Bytes that are not UTF-8 become U+FFFD."""

def model_config(path: os.PathLike[str], overrides: str = "") -> str:
    """The config.json of a folder or a GGUF file, under the overrides. eos_token_id is the whole list."""

def list_cache(kv_dir: os.PathLike[str]) -> list[dict[str, Any]]: ...
def list_documents(kv_dir: os.PathLike[str]) -> list[dict[str, Any]]: ...
def clear_cache(kv_dir: os.PathLike[str], documents_too: bool = False) -> dict[str, int]: ...
def remove_document(kv_dir: os.PathLike[str], id: str, texts: Sequence[Sequence[int]]) -> dict[str, int]: ...
def keep_document(engine: Engine, id: str, prefix: Sequence[int], cache_salt: str, sync: bool) -> bool:
    """Keeps the prefix's whole pages from eviction, and returns whether the disk has them all."""

def refresh_cache(
    folder: os.PathLike[str], options: EngineOptions, progress: Callable[[int, int], None]
) -> dict[str, Any]: ...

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
    min_tokens: int
    logit_bias: list[tuple[int, float]]
    allowed_token_ids: list[int]
    bad_word_ids: list[list[int]]
    logprob_token_ids: list[int]
    cache_salt: str
    attention_starts: list[int]
    attention_heads: list[tuple[int, int]]
    attention_prompt_tokens: int
    skip_writing_prefix_cache: bool
    def validate(self) -> None: ...
    def constrain(self, engine: Engine, key: int, /) -> None:
        """Has the request ask `engine.constraints[key]` for as long as that is there."""

@final
class Option:
    """A row of the table in src/plan/options.h."""

    @property
    def name(self) -> str: ...
    @property
    def kind(self) -> str: ...
    @property
    def default(self) -> object: ...
    @property
    def choices(self) -> list[str]: ...
    @property
    def for_gpu(self) -> bool: ...
    @property
    def in_disk_key(self) -> bool: ...
    @property
    def metavar(self) -> str: ...
    @property
    def help(self) -> str: ...

def options() -> list[Option]: ...

@final
class EngineOptions:
    """It has an attribute for each of `options()`."""

    def __getattr__(self, name: str) -> Any: ...
    def __setattr__(self, name: str, value: object) -> None: ...
    def validate(self) -> None: ...

class Failure(enum.Enum):
    none = 0
    cache = 1
    non_finite = 2
    no_token = 3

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
    def finish_reason(self) -> Literal["stop", "length", "error"] | None: ...
    @property
    def error(self) -> str: ...
    @property
    def failure(self) -> Failure: ...
    @property
    def attention(self) -> bytes:
        """float32 [rows, heads, spans]"""

@final
class Engine:
    hooks: dict[int, Callable[[str, NDArray[Any], NDArray[np.int32], NDArray[np.int64]], NDArray[Any] | None]]
    constraints: MutableMapping[int, Any]
    def __init__(self, folder: os.PathLike[str], options: EngineOptions, overrun_tokens: int) -> None: ...
    def close(self) -> None: ...
    def info(self) -> dict[str, Any]: ...
    def stats(self) -> dict[str, Any]: ...
    def take_warnings(self) -> list[str]: ...
    def logits(self, tokens: Sequence[int], last: int | None) -> NDArray[np.float32]: ...
    def attention_mass(
        self, tokens: Sequence[int], starts: Sequence[int], last: int, /
    ) -> NDArray[np.float32]: ...
    def taps(self, pattern: str, /) -> list[str]: ...
    def add_hook(self, pattern: str, key: int, /) -> int: ...
    def remove_hook(self, hook: int, /) -> None: ...

@final
class Trace:
    def __init__(self, engine: Engine, path: os.PathLike[str], pattern: str, /) -> None: ...
    def close(self) -> None: ...

@final
class ReplayOptions:
    taps: str
    layers: list[int]
    raw: bool
    decode: int
    start_position: int
    round: str

def replay_scope(
    folder: os.PathLike[str], engine: EngineOptions, options: ReplayOptions, /
) -> dict[str, Any]: ...
def check_replay_output(output: os.PathLike[str], options: ReplayOptions, /) -> None: ...
def replay(
    folder: os.PathLike[str],
    engine: EngineOptions,
    options: ReplayOptions,
    tokens: Sequence[int],
    output: os.PathLike[str],
    on_progress: Callable[[int], object],
    /,
) -> None: ...
def diff(
    a: os.PathLike[str], b: os.PathLike[str], layer: int | None, precision: str, partial: bool
) -> dict[str, Any]: ...
def check_raw(folder: os.PathLike[str], start_position: int | None, partial: bool) -> dict[str, Any]: ...
def check_tensors_output(path: os.PathLike[str], format: str, /) -> None: ...
def save_tensors(
    path: os.PathLike[str], tensors: Mapping[str, Tensor], metadata: Mapping[str, str], /
) -> None: ...

@final
class Inbox:
    def __init__(self, engine: Engine) -> None: ...
    def submit(self, prompt: Sequence[int], params: SamplingParams) -> int: ...
    def cancel(self, request: int) -> None: ...
    def cancel_all(self) -> None: ...
    def collect(self) -> list[Update]: ...

class DType(enum.Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    int32 = ...
    int64 = ...
    uint8 = ...
    float8_e4m3fn = ...
    float8_e8m0fnu = ...

class Tensor:
    def __init__(
        self, address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], /
    ) -> None: ...

ABSENT: Tensor

class Fp8Pages:
    def __init__(self, codes: Tensor, rope: Tensor, scales: Tensor, /) -> None: ...
    @staticmethod
    def from_bytes(buffer: Tensor, layout: int, page_size: int, /) -> Fp8Pages: ...
    @property
    def shape(self) -> tuple[int, int, int]: ...
    @property
    def latent_width(self) -> int: ...

class PagedBatch:
    def __init__(self, block_table: Tensor, seq_lens: Tensor, query_lens: Tensor, /) -> None: ...

class AttentionResult:
    def __init__(self, out: Tensor, lse: Tensor, /) -> None: ...

class CudaStream:
    def __init__(self, gpu: int, handle: int, /) -> None: ...

class Kernels:
    def __init__(self, threads: int | None) -> None: ...
    @property
    def threads(self) -> int: ...
    def paged_attention(
        self,
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        batch: PagedBatch,
        scale: float | None,
        window: int | None,
        sink: Tensor,
        result: AttentionResult,
        stream: CudaStream | None,
        /,
    ) -> None: ...
    def mla_attention(
        self,
        q_nope: Tensor,
        q_rope: Tensor,
        latent_cache: Tensor | Fp8Pages,
        rope_cache: Tensor,
        batch: PagedBatch,
        scale: float,
        indices: Tensor,
        result: AttentionResult,
        stream: CudaStream | None,
        /,
    ) -> None: ...
    def compressed_attention(
        self,
        q: Tensor,
        entries: Tensor | Fp8Pages,
        window: Tensor | Fp8Pages,
        window_table: Tensor,
        batch: PagedBatch,
        ratio: int,
        scale: float | None,
        indices: Tensor,
        window_size: int,
        window_lens: Tensor,
        sink: Tensor,
        result: AttentionResult,
        stream: CudaStream | None,
        /,
    ) -> None: ...
    def merge(
        self,
        parts: Sequence[AttentionResult],
        sink: Tensor,
        result: AttentionResult,
        stream: CudaStream | None,
        /,
    ) -> None: ...
    def index_topk(
        self,
        q: Tensor,
        weights: Tensor,
        key_cache: Tensor,
        batch: PagedBatch,
        ratio: int,
        out: Tensor,
        stream: CudaStream | None,
        /,
    ) -> None: ...
    def write_rows(
        self, pages: Tensor | Fp8Pages, batch: PagedBatch, rows: Tensor, stream: CudaStream | None, /
    ) -> None: ...
    def gather(
        self,
        pages: Tensor | Fp8Pages,
        block_table: Tensor,
        indices: Tensor,
        out: Tensor,
        stream: CudaStream | None,
        /,
    ) -> None: ...
