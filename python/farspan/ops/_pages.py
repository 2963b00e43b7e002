"""The pages of a KV cache, as a plain array or in FP8."""

from typing import TypeAlias

import numpy as np

from farspan import _checks, _core
from farspan.ops._arrays import Array, View, gpu_of

_LAYOUTS = {"656": 656, "v32": 656, "v3.2": 656, "584": 584, "v4": 584, "model1": 584}


class Fp8Pages:
    """A view of paged rows whose first channels are FP8: each is worth E4M3(code) times its scale.

    `codes` is uint8 [P, B, 448], `rope` [P, B, 64], and `scales` float32 [P, B] or [P, B, 7].
    """

    def __init__(self, codes: Array, rope: Array, scales: Array) -> None:
        gpu = gpu_of(codes)
        self._view = _core.Fp8Pages(
            View("codes", codes, gpu), View("rope", rope, gpu), View("scales", scales, gpu)
        )
        self._arrays: tuple[Array, ...] = (codes, rope, scales)

    @classmethod
    def from_bytes(cls, buffer: Array, layout: int | str, page_size: int) -> "Fp8Pages":
        """A FlashMLA cache: `layout` is 656 (or "v3.2") or 584 (or "v4")."""
        if str(layout).lower() not in _LAYOUTS:
            _checks.refuse("layout", '656 (or "v3.2") or 584 (or "v4")', layout)
        if isinstance(buffer, bytes | bytearray | memoryview):
            buffer = np.frombuffer(buffer, np.uint8)
        pages = cls.__new__(cls)
        pages._view = _core.Fp8Pages.from_bytes(
            View("buffer", buffer, gpu_of(buffer)),
            _LAYOUTS[str(layout).lower()],
            _checks.integer("page_size", page_size),
        )
        pages._arrays = (buffer,)
        return pages

    @property
    def shape(self) -> tuple[int, int, int]:
        """Pages, rows in a page, and channels in a row."""
        return self._view.shape

    def __repr__(self) -> str:
        return f"Fp8Pages(shape={self.shape})"


Pages: TypeAlias = Array | Fp8Pages


def view_of(pages: Fp8Pages) -> _core.Fp8Pages:
    return pages._view


def arrays_of(pages: Pages) -> tuple[Array, ...]:
    return pages._arrays if isinstance(pages, Fp8Pages) else (pages,)
