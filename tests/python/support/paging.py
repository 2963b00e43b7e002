"""Random rows, and caches that hold them in shuffled pages with poison everywhere else."""

import math

import ml_dtypes
import torch

from farspan import ops

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
DTYPES = [F32, F16, BF16]
NO_PAGE = 2**31 - 1


def normal(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def awkward(rows, kind):
    return {
        "large": rows * 8192,
        "constant": torch.full_like(rows, -3),
        "one-sided": rows.abs() + 2,
        "close": rows[:1] + rows / 64,
    }[kind]


def to_numpy(tensor):
    if tensor.dtype == BF16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(
        a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8)
    )


class Paging:
    """Pages for sequences of these lengths. The first and the last page belong to none."""

    def __init__(self, lengths, page_size):
        self.page_size = page_size
        counts = [-(-length // page_size) for length in lengths]
        self.pages = sum(counts) + 2
        self.table = torch.full((len(lengths), max(counts) + 1), NO_PAGE, dtype=torch.int32)
        for row, pages in zip(self.table, (1 + torch.randperm(sum(counts))).split(counts), strict=True):
            row[: len(pages)] = pages

    def cache(self, sequences, poison=math.nan):
        """Rows [n, ...] for each sequence -> [P, B, ...]"""
        cache = sequences[0].new_full((self.pages, self.page_size, *sequences[0].shape[1:]), poison)
        for pages, rows in zip(self.table, sequences, strict=True):
            places = torch.arange(len(rows))
            cache[pages[places // self.page_size], places % self.page_size] = rows
        return cache

    def fp8_cache(self, sequences, layout, poison=math.nan):
        """The pages, and the values that their rows stand for."""
        parts = [quantise(rows, layout) for rows in sequences]
        codes, rope, scales = zip(*parts, strict=True)
        arrays = (
            self.cache(codes, 0x7F if poison else 0),
            self.cache(rope, poison),
            self.cache(scales, poison),
        )
        return fp8_pages(*arrays, layout), [dequantise(*part) for part in parts]


# Channels in FP8, and scales for them.
LAYOUTS = {"one scale": (448, 1), "seven scales": (448, 7), 584: (448, 7), 656: (512, 4)}


def quantise(rows, layout):
    """-> codes, RoPE channels and scales [n, groups]"""
    width, groups = LAYOUTS[layout]
    grouped = rows[:, :width].float().unflatten(1, (groups, -1))
    peaks = grouped.abs().amax(2)
    if layout == "one scale":
        scales = (peaks / 448).clamp(min=1e-12)
    else:
        scales = (peaks.clamp(min=1e-4).double() / 448).log2().ceil().exp2().float()
    codes = (grouped / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).flatten(1)
    return codes, rows[:, width:].to(BF16), scales


def dequantise(codes, rope, scales):
    grouped = codes.view(torch.float8_e4m3fn).float().unflatten(1, (scales.shape[1], -1))
    return torch.cat([(grouped * scales[..., None]).flatten(1), rope.float()], 1)


def flash_mla_bytes(codes, rope, scales, layout):
    """Arrays [P, B, ...] -> uint8 [P, B * layout]"""
    if layout == 656:
        return torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], 2).flatten(1)
    exponents = (scales.log2() + 127).nan_to_num(255, 255, 0).to(torch.uint8)
    rows = torch.cat([codes, rope.view(torch.uint8)], 2)
    return torch.cat([rows.flatten(1), torch.nn.functional.pad(exponents, (0, 1)).flatten(1)], 1)


def fp8_pages(codes, rope, scales, layout):
    if isinstance(layout, int):
        return ops.Fp8Pages.from_bytes(flash_mla_bytes(codes, rope, scales, layout), layout, codes.shape[1])
    return ops.Fp8Pages(codes, rope, scales.squeeze(2))
