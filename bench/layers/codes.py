"""Random matrices in DeepSeek's FP8 and FP4 formats, and their values."""

import math

import numpy as np
import torch

FP8_TILE = (128, 128)
FP4_TILE = (1, 32)
_E8M0_BIAS = 127
_FP8_SPREAD = 128  # the standard deviation of the codes, of which the largest is 448
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _scales(
    shape: torch.Size, tile: tuple[int, int], spread: float, random: np.random.Generator
) -> torch.Tensor:
    """Powers of two that bring codes of that spread near 1 / sqrt(inputs)."""
    tiles = [math.ceil(size / side) for size, side in zip(shape, tile, strict=True)]
    exponent = _E8M0_BIAS + round(-math.log2(spread * math.sqrt(shape[1])))
    exponents = random.integers(exponent - 1, exponent + 1, tiles, dtype=np.uint8)
    return torch.from_numpy(exponents).view(torch.float8_e8m0fnu)


def random_fp8(shape: torch.Size, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales. Drawing bytes, each for a quantile of the normal distribution, is quick."""
    quantiles = _FP8_SPREAD * torch.special.ndtri((torch.arange(256) + 0.5) / 256)
    by_byte = quantiles.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    codes = by_byte[random.integers(0, 256, shape, dtype=np.uint8)]
    return torch.from_numpy(codes).view(torch.float8_e4m3fn), _scales(shape, FP8_TILE, _FP8_SPREAD, random)


def random_fp4(shape: torch.Size, random: np.random.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """Pairs of codes, and scales."""
    pairs = random.integers(-128, 128, (shape[0], shape[1] // 2), dtype=np.int8)
    return torch.from_numpy(pairs), _scales(shape, FP4_TILE, float(_FP4_VALUES.std()), random)


def widened(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Dequantises a matrix. That is exact even in bfloat16, as the scales are powers of two."""
    every_byte = torch.arange(256, dtype=torch.uint8)
    if codes.dtype == torch.int8:
        tile, by_byte = FP4_TILE, _FP4_VALUES[torch.stack([every_byte % 16, every_byte // 16], 1).long()]
    else:
        tile, by_byte = FP8_TILE, every_byte.view(torch.float8_e4m3fn).float()
    rows = len(codes)
    values = torch.from_numpy(by_byte.numpy().take(codes.view(torch.uint8).numpy(), axis=0))
    by_row = scales.float().repeat_interleave(tile[0], 0)[:rows, :, None]
    return values.view(rows, -1, tile[1]).mul_(by_row).view(rows, -1).to(dtype)
