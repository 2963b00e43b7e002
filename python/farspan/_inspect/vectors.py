"""The kernels' test matrix, as files for a port to run. docs/kernels.md describes the ops' arguments."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farspan import _core, ops
from farspan.ops._arrays import View

Array = NDArray[Any]
Arguments = dict[str, Any]  # arrays and numbers. FP8 pages are NAME.codes, NAME.rope and NAME.scales


class Batch(NamedTuple):
    seq_lens: list[int]
    query_lens: list[int]

    def arguments(self) -> Arguments:
        return {name: np.array(lens, np.int32) for name, lens in self._asdict().items()}

    def positions(self) -> Array:
        """The position of each new token, [T]."""
        return np.concatenate([np.arange(n - new, n) for n, new in zip(*self, strict=True)])


MLA_BATCHES = {
    "decode1": Batch([1024], [1]),
    "decode4": Batch([64, 128, 256, 512], [1] * 4),
    "decode16": Batch([2048] * 16, [1] * 16),
    "prefill1": Batch([256], [256]),
    "prefill3": Batch([128, 256, 384], [128, 256, 384]),
    "context2": Batch([512, 1024], [128, 256]),
    "mixed4": Batch([64, 128, 256, 512], [1, 1, 64, 128]),
    "mixed5": Batch([1024, 1536, 2048, 256, 512], [1, 1, 1, 64, 128]),
    "mtp2": Batch([256, 512, 1024], [2] * 3),
    "mtp4": Batch([256, 512, 1024, 1536], [4] * 4),
    "mtp8": Batch([512, 1024, 2048], [8] * 3),
}
MLA_HEADS = (8, 4, 2)

_FORMAT = "farspan-vectors"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}
_E4M3_NAN = 0x7F
_WEIGHT_DRAWS = 256


class _Data:
    """Normal random values, and shuffled pages with NaN in every unused slot."""

    def __init__(self, seed: str, dtype: str) -> None:
        self.random = np.random.default_rng(list(seed.encode()))
        self.dtype = dtype

    def floats(self, *shape: int) -> Array:
        return self.random.standard_normal(shape, np.float32)

    def normal(self, *shape: int) -> Array:
        return self.floats(*shape).astype(self.dtype)

    def table(self, lengths: Sequence[int], page_size: int) -> Array:
        """Page 0 belongs to no sequence, and pads the short rows."""
        counts = -(-np.array(lengths) // page_size)
        table = np.zeros((len(lengths), counts.max()), np.int32)
        table[np.arange(counts.max()) < counts[:, None]] = 1 + self.random.permutation(counts.sum())
        return table

    def cache(self, table: Array, lengths: Sequence[int], page_size: int, *row: int) -> Array:
        cache = np.full((table.max() + 1, page_size, *row), math.nan, self.dtype)
        ops.write_rows(cache, table, self.floats(sum(lengths), *row), lengths, lengths)
        return cache

    def fp8_cache(
        self, name: str, table: Array, lengths: Sequence[int], page_size: int, *scales: int
    ) -> Arguments:
        shape = table.max() + 1, page_size
        parts = {
            f"{name}.codes": np.full((*shape, 448), _E4M3_NAN, np.uint8),
            f"{name}.rope": np.full((*shape, 64), math.nan, "bfloat16"),
            f"{name}.scales": np.full((*shape, *scales), math.nan, np.float32),
        }
        # The groups differ in magnitude, so that using a neighbour's scale gives a wrong result.
        sizes = self.random.uniform(0.25, 2, (sum(lengths), 8)).astype(np.float32).repeat(64, 1)
        ops.write_rows(
            ops.Fp8Pages(*parts.values()), table, sizes * self.floats(*sizes.shape), lengths, lengths
        )
        return parts

    def selection(self, visible: Array, k: int) -> Array:
        """[T, k]: up to k of the rows that each query may see, in no order, then -1."""
        indices = np.full((len(visible), k), -1, np.int32)
        for row, count in zip(indices, visible, strict=True):
            row[:count] = self.random.permutation(count)[:k]
        return indices


def _mla(batch: Batch, heads: int, data: _Data, *, chosen: int | None = None) -> Arguments:
    """The case's indices name every key up to the query, unless only some are `chosen`."""
    table, visible = data.table(batch.seq_lens, 128), batch.positions() + 1
    keys = np.arange(2048, dtype=np.int32)
    indices = data.selection(visible, chosen) if chosen else np.where(keys < visible[:, None], keys, -1)
    return {
        "q_nope": data.normal(len(visible), heads, 512),
        "q_rope": data.normal(len(visible), heads, 64),
        "latent_cache": data.cache(table, batch.seq_lens, 128, 1, 512),
        "rope_cache": data.cache(table, batch.seq_lens, 128, 1, 64),
        "block_table": table,
        **batch.arguments(),
        "scale": 576**-0.5,
        "indices": indices[:, None],
    }


def _paged(
    data: _Data, *, kv_heads: int, width: int, window: int | None = None, sink: bool = False
) -> Arguments:
    batch, heads, page_size = Batch([1100, 1, 33, 130], [1, 1, 33, 20]), 8, 16
    table = data.table(batch.seq_lens, page_size)
    return {
        "q": data.normal(sum(batch.query_lens), heads, width),
        "k_cache": data.cache(table, batch.seq_lens, page_size, kv_heads, width),
        "v_cache": data.cache(table, batch.seq_lens, page_size, kv_heads, width),
        "block_table": table,
        **batch.arguments(),
        "scale": width**-0.5,
        **({"window": window} if window else {}),
        **({"sink": 3 + 2 * data.floats(heads)} if sink else {}),
    }


def _merge(data: _Data, *, sink: bool = False) -> Arguments:
    parts, tokens, heads = 3, 16, 8
    outs, lses = data.normal(parts, tokens, heads, 128), 2 * data.floats(parts, tokens, heads)
    for part in range(parts):  # each is empty for one token
        outs[part, part], lses[part, part] = math.nan, -math.inf
    return {"outs": outs, "lses": lses, **({"sink": 2 * data.floats(heads)} if sink else {})}


def _index_topk(batch: Batch, data: _Data, *, k: int, ratio: int) -> Arguments:
    heads, width, page_size = 64, 128, 64
    lengths = [n // ratio for n in batch.seq_lens]
    table = data.table(lengths, page_size)
    q, cache = data.normal(sum(batch.query_lens), heads, width), data.cache(table, lengths, page_size, width)
    weights = []
    for query, pages, position in zip(q, table.repeat(batch.query_lens, 0), batch.positions(), strict=True):
        keys = cache[pages].reshape(-1, width)[: (position + 1) // ratio]
        weights.append(_weights_with_a_clear_cut(query, keys, k, data.floats(_WEIGHT_DRAWS, heads)))
    return {
        "q": q,
        "weights": np.stack(weights),
        "key_cache": cache,
        "block_table": table,
        **batch.arguments(),
        "k": k,
        "ratio": ratio,
    }


def _weights_with_a_clear_cut(query: Array, keys: Array, k: int, draws: Array) -> Array:
    """The draw that sets the best k furthest from the others, so that a port's rounding changes no choice."""
    best = 0
    if len(keys) > k:
        scores = np.sort(draws @ np.maximum(query.astype(np.float64) @ keys.astype(np.float64).T, 0))
        best = int(np.argmax((scores[:, -k] - scores[:, -k - 1]) / np.abs(scores).max(1)))
    weights: Array = draws[best]
    return weights


def _compressed(
    batch: Batch, data: _Data, *, ratio: int, heads: int, scales: Sequence[int], k: int | None = None
) -> Arguments:
    """A page of entries spans 128 tokens. `scales` is the shape of a row's scales."""
    lengths, page_size = [n // ratio for n in batch.seq_lens], 128 // ratio
    table, window_table = data.table(lengths, page_size), data.table(batch.seq_lens, 64)
    return {
        "q": data.normal(sum(batch.query_lens), heads, 512),
        **data.fp8_cache("entries", table, lengths, page_size, *scales),
        "block_table": table,
        **data.fp8_cache("window", window_table, batch.seq_lens, 64, *scales),
        "window_table": window_table,
        **batch.arguments(),
        "ratio": ratio,
        "scale": 512**-0.5,
        **({"indices": data.selection((batch.positions() + 1) // ratio, k)} if k else {}),
        "window_size": 128,
        "sink": 3 + 2 * data.floats(heads),
    }


def _recipes() -> Iterator[tuple[str, str, Callable[[_Data], Arguments]]]:
    for label, batch in MLA_BATCHES.items():
        for heads in MLA_HEADS:
            yield "mla_attention", f"{label}-h{heads}", partial(_mla, batch, heads)
    yield "mla_attention", "sparse-h8", partial(_mla, Batch([1500, 260], [2, 8]), 8, chosen=256)

    yield "paged_attention", "gqa", partial(_paged, kv_heads=2, width=128)
    yield "paged_attention", "mqa", partial(_paged, kv_heads=1, width=128)
    yield "paged_attention", "mha", partial(_paged, kv_heads=8, width=32)
    yield "paged_attention", "window", partial(_paged, kv_heads=2, width=64, window=24)
    yield "paged_attention", "sink", partial(_paged, kv_heads=2, width=64, sink=True)
    yield "merge", "plain", _merge
    yield "merge", "sink", partial(_merge, sink=True)
    yield "index_topk", "ratio1", partial(_index_topk, Batch([600, 134, 5], [2, 12, 5]), k=128, ratio=1)
    yield "index_topk", "ratio4", partial(_index_topk, Batch([2500, 2058, 9], [2, 12, 9]), k=512, ratio=4)

    csa = partial(_compressed, Batch([2300, 131, 5], [1, 5, 5]), ratio=4, heads=64, k=512)
    hca = partial(_compressed, Batch([1500, 130, 256], [1, 4, 1]), ratio=128, heads=128)
    for label, recipe in ("csa", csa), ("hca", hca):
        yield "compressed_attention", f"{label}-scales1", partial(recipe, scales=[])
        yield "compressed_attention", f"{label}-scales7", partial(recipe, scales=[7])


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    dtype: str
    recipe: Callable[[_Data], Arguments]

    def paths(self, folder: Path) -> list[Path]:
        """The file of inputs and that of expected results."""
        return [folder / f"{self.name}.{part}.safetensors" for part in ("inputs", "expected")]

    def check_paths(self, folder: Path) -> None:
        """Raises OSError if `write` may not write there."""
        for path in self.paths(folder):
            _core.check_tensors_output(path, _FORMAT)

    def write(self, folder: Path) -> list[Path]:
        arguments = self.recipe(_Data(self.name, self.dtype))
        tensors = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        numbers = {name: repr(value) for name, value in arguments.items() if name not in tensors}
        metadata = {"format": _FORMAT, "version": "1", "op": self.op, "precision": self.dtype}
        inputs, expected = self.paths(folder)
        _save(inputs, tensors, metadata | numbers)
        _save(expected, _results_in_float32(self.op, arguments), metadata)
        return [inputs, expected]


CASES = [
    Case(f"{op}-{label}-{short}", op, dtype, recipe)
    for op, label, recipe in _recipes()
    for short, dtype in _DTYPES.items()
]


def _results_in_float32(op: str, arguments: Arguments) -> dict[str, Array]:
    wide: Arguments = {
        name: value.astype(np.float32) if isinstance(value, np.ndarray) and value.itemsize == 2 else value
        for name, value in arguments.items()
    }
    for pages in [name.removesuffix(".codes") for name in wide if name.endswith(".codes")]:
        wide[pages] = ops.Fp8Pages(*(wide.pop(f"{pages}.{part}") for part in ("codes", "rope", "scales")))
    if op == "index_topk":
        return {"indices": ops.index_topk(**wide)}
    out, lse = ops.merge(**wide) if op == "merge" else getattr(ops, op)(**wide, return_lse=True)
    return {"out": out, "lse": lse}


def _save(path: Path, arrays: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    _core.save_tensors(path, {name: View(name, array) for name, array in arrays.items()}, metadata)
