"""One argument of a good call is spoiled at a time, and the error names it."""

import math

import numpy as np
import pytest
import torch
from paging import BF16, F16
from torch._subclasses import FakeTensorMode

from farspan import ops


def zeros(*shape, dtype=BF16):
    return torch.zeros(shape, dtype=dtype)


def fp8_arrays():
    return {
        "codes": zeros(4, 8, 448, dtype=torch.uint8),
        "rope": zeros(4, 8, 64),
        "scales": zeros(4, 8, dtype=torch.float32),
    }


TABLE = [[0, 1], [2, 3]]
BATCH = {"block_table": TABLE, "seq_lens": [12, 16], "query_lens": [2, 1]}
FP8 = ops.Fp8Pages(**fp8_arrays())
GOOD = {
    ops.paged_attention: {
        "q": zeros(3, 4, 32),
        "k_cache": zeros(4, 8, 2, 32),
        "v_cache": zeros(4, 8, 2, 32),
        **BATCH,
    },
    ops.mla_attention: {
        "q_nope": zeros(3, 4, 512),
        "q_rope": zeros(3, 4, 64),
        "latent_cache": zeros(4, 8, 1, 512),
        "rope_cache": zeros(4, 8, 1, 64),
        "scale": 0.1,
        **BATCH,
    },
    ops.compressed_attention: {
        "q": zeros(3, 4, 512),
        "entries": FP8,
        "window": zeros(4, 8, 512),
        "window_table": TABLE,
        "ratio": 1,
        **BATCH,
    },
    ops.index_topk: {
        "q": zeros(3, 4, 32),
        "weights": zeros(3, 4),
        "key_cache": zeros(4, 8, 32),
        "k": 2,
        **BATCH,
    },
    ops.merge: {"outs": [zeros(3, 4, 32)] * 2, "lses": [zeros(3, 4, dtype=torch.float32)] * 2},
    ops.write_rows: {"pages": zeros(4, 8, 32), "rows": zeros(3, 32), **BATCH},
    ops.gather: {"pages": FP8, "block_table": [0, 1], "indices": [15, -1]},
    ops.Fp8Pages: fp8_arrays(),
    ops.Fp8Pages.from_bytes: {"buffer": zeros(4, 8, 656, dtype=torch.uint8), "layout": 656, "page_size": 8},
    ops.set_num_threads: {"threads": ops.get_num_threads()},
}

BAD_BATCH = {
    "block_table": [
        [[0, 4], [2, 3]],
        [[0, 1], [2, -1]],
        [[0, 1], [2, 2**32 + 3]],
        [[0], [2]],
        [[0, 1]],
        [0, 1],
        [[0.0, 1.0], [2.0, 3.0]],
        torch.tensor(TABLE, dtype=torch.uint8),
        None,
    ],
    "seq_lens": [[12, -1], [12, 2**32 + 16], [12, 2**70], [[12, 16]], [12], [1, 16], "12", 12, None],
    "query_lens": [[2, 2], [4, -1], [3], [True, True], [2, 2**32 + 1], torch.tensor([2.0, 1.0])],
}
BAD_INDICES = [
    [[0], [0], [16]],
    [[12], [0], [0]],
    [[0], [-2], [0]],
    [[0], [0], [2**32]],
    [[0], [0]],
    [0, 0, 0],
]
BAD = {
    ops.paged_attention: {
        "q": [zeros(3, 3, 32), zeros(3, 0, 32), zeros(3, 4, 0), zeros(3, 4, 1025), zeros(4, 4, 32)],
        "k_cache": [zeros(4, 8, 2, 64), zeros(4, 8, 2, 32, dtype=F16)],
        "v_cache": [
            zeros(3, 8, 2, 32),
            zeros(4, 8, 1, 32),
            zeros(4, 8, 2, 1025),
            zeros(4, 8, 2, 32, dtype=F16),
            zeros(4, 8, 32, 2).transpose(2, 3),
        ],
        "scale": [math.nan, math.inf, "1", 10**400],
        "window": [0, -1, 1.5],
        "sink": [zeros(3), zeros(4, 1), [0.0] * 4],
        "return_lse": ["yes"],
    },
    ops.mla_attention: {
        "q_rope": [zeros(3, 2, 64), zeros(3, 4, 64, dtype=F16)],
        "latent_cache": [zeros(4, 8, 2, 512), zeros(4, 8, 1, 576), zeros(4, 0, 1, 512)],
        "rope_cache": [zeros(3, 8, 1, 64), zeros(4, 8, 1, 32), FP8],
        "scale": [None, math.nan],
        "indices": [*BAD_INDICES, zeros(3, 2, 1, dtype=torch.int32), zeros(3, 1)],
    },
    ops.compressed_attention: {
        "entries": [zeros(4, 8, 576), zeros(4, 8, 512, dtype=F16)],
        "window": [zeros(4, 8, 448)],
        "window_table": BAD_BATCH["block_table"],
        "ratio": [0, -4, None],
        "indices": BAD_INDICES,
        "window_size": [-1, None],
        "window_lens": [[13, 0], [0, -1], [1]],
        "sink": [zeros(5)],
    },
    ops.index_topk: {
        "weights": [zeros(3, 5)],
        "key_cache": [zeros(4, 8, 64), zeros(4, 8, 2, 32), zeros(4, 8, 32, dtype=F16)],
        "k": [0, -1, 2**24 + 1, 2.0],
        "ratio": [0],
    },
    ops.merge: {
        "outs": [[], [zeros(3, 4, 32)], [zeros(3, 4, 32), zeros(3, 4, 16)], [zeros(3, 4)] * 2, [1, 2], None],
        "lses": [[zeros(3, 4), zeros(4, 3)], None],
        "sink": [zeros(3)],
    },
    ops.write_rows: {
        "pages": [np.frombuffer(bytes(4096), np.float32).reshape(4, 8, 32), zeros(1, 8, 32).expand(4, 8, 32)],
        "rows": [zeros(3, 16), zeros(2, 32)],
    },
    ops.gather: {
        "pages": [zeros(4, 8), None],
        "block_table": [[0, 4], [0, -1], TABLE, None],
        "indices": [[16], [-2], [2**32], [0.5], None, zeros(2)],
    },
    ops.Fp8Pages: {
        "codes": [zeros(4, 8, 448)],
        "rope": [zeros(4, 7, 64)],
        "scales": [
            zeros(4, 8),
            *(zeros(*shape, dtype=torch.float32) for shape in [(4, 7), (4, 8, 5), (4, 8, 0)]),
        ],
    },
    ops.Fp8Pages.from_bytes: {
        "buffer": [bytes(8 * 656 + 1), zeros(4, 9, 656, dtype=torch.uint8), zeros(4, 8, 328)],
        "layout": [576, "v5", None],
        "page_size": [0, 2**31, 8.0],
    },
    ops.set_num_threads: {"threads": [0, 1025, None]},
}


def with_storage_of(size, tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(size)
    return tensor


def spoiled_arrays(good):
    """What no argument that is an array accepts."""
    yield None
    yield good.tolist()
    yield good.double()
    yield good.int()
    yield good.to("meta")
    yield FakeTensorMode().from_tensor(good)
    yield with_storage_of(0, good)
    yield with_storage_of(good.nbytes - 1, good)
    yield good.flatten()[0]
    yield good.flatten()[:7]
    yield good[None, None]
    yield good.float().numpy().astype(">f4")
    if good is not GOOD[ops.Fp8Pages]["scales"]:
        yield good.repeat_interleave(2, -1)[..., ::2]


def bad_values(function, name):
    yield from BAD[function].get(name, [])
    if "seq_lens" in GOOD[function]:
        yield from BAD_BATCH.get(name, [])
    if torch.is_tensor(good := GOOD[function].get(name)) and name != "buffer":
        yield from spoiled_arrays(good)


@pytest.mark.parametrize(
    ("function", "name"),
    [(function, name) for function in GOOD for name in GOOD[function] | BAD[function]],
    ids=lambda value: getattr(value, "__name__", value),
)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_the_error_names_the_argument(function, name):
    function(**GOOD[function])
    values = list(bad_values(function, name))
    assert values
    for value in values:
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            function(**GOOD[function] | {name: value})


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (
            ops.paged_attention,
            {"block_table": [[0, 1], [2, 2**32 + 3]]},
            "block_table[1, 1]: expected one of the 4 pages of k_cache, got 4294967299",
        ),
        (
            ops.compressed_attention,
            {"ratio": 4, "indices": [[0], [3], [0]]},
            "indices[1, 0]: expected -1 or one of the 3 rows of sequence 0, got 3",
        ),
        (
            ops.mla_attention,
            {"indices": [[0], [0], [9]], "block_table": [[0, 1], [2, 7]]},
            "block_table[1, 1]: expected one of the 4 pages of latent_cache, got 7",
        ),
        (
            ops.mla_attention,
            {"indices": [[0], [0], [9]], "block_table": [[0], [2]]},
            "block_table: sequence 1 needs 2 pages of 8 rows, but the table has 1 columns",
        ),
        (
            ops.mla_attention,
            {"latent_cache": FP8},
            "rope_cache: expected none, since Fp8Pages hold the RoPE channels",
        ),
        (
            ops.mla_attention,
            {"latent_cache": FP8, "rope_cache": None},
            "q_nope and q_rope: expected 512 channels in all, as latent_cache has, got 576",
        ),
    ],
)
def test_messages(function, changes, message):
    with pytest.raises(ValueError) as error:
        function(**GOOD[function] | changes)
    assert str(error.value) == message


@pytest.mark.parametrize(
    ("shape", "layout", "page_size"),
    [
        ((4, 32, 1, 656), 656, 64),
        ((2340, 32, 1, 584), 584, 64),
        ((82, 64, 1, 584), 656, 64),
        ((4, 1, 1, 656), 584, 1),
        ((2376, 1, 584), 584, 32),
    ],
    ids=str,
)
def test_a_buffer_shaped_for_other_pages_is_refused_though_its_bytes_would_fit(shape, layout, page_size):
    buffer = zeros(*shape, dtype=torch.uint8)
    with pytest.raises(ValueError, match=f"buffer: expected pages of {page_size} rows of {layout} bytes"):
        ops.Fp8Pages.from_bytes(buffer, layout, page_size)


def test_a_list_of_656_byte_rows_is_cut_into_pages():
    assert ops.Fp8Pages.from_bytes(zeros(128, 1, 656, dtype=torch.uint8), 656, 64).shape == (2, 64, 576)


def test_a_refused_write_writes_nothing():
    pages = zeros(4, 8, 32)
    with pytest.raises(ValueError, match="block_table"):
        ops.write_rows(pages, [[0, 1], [2, 4]], torch.ones(3, 32), [12, 16], [2, 1])
    assert not pages.any()
