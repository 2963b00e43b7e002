"""The arrays that a hook is given and returns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farspan import _checks
from farspan._hooks import Hook


class Positions(np.ndarray[Any, np.dtype[np.int32]]):
    """The position of each row. `requests` has the request of each; copies and slices lack it."""

    requests: NDArray[np.int64]


def for_the_engine(fn: Hook) -> Callable[..., NDArray[Any] | None]:
    def call(
        name: str, value: NDArray[Any], at: NDArray[np.int32], requests: NDArray[np.int64]
    ) -> NDArray[Any] | None:
        shape, dtype = value.shape, value.dtype
        positions = at.view(Positions)
        positions.requests = requests
        patch = fn(name, value, positions)
        return None if patch is None else _checked_patch(name, patch, shape, dtype)

    return call


def _checked_patch(name: str, patch: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    what = f"what a hook returns for {name}"
    if hasattr(patch, "detach"):  # PyTorch's, whose bfloat16 NumPy cannot take
        patch = (patch.float() if patch.is_floating_point() else patch).detach().cpu().numpy()
    if not isinstance(patch, np.ndarray):
        _checks.refuse(what, "an array or None", patch)
    if patch.shape != shape:
        _checks.refuse(what, f"of shape {shape}", patch.shape)
    if not np.can_cast(patch.dtype, dtype, "same_kind"):
        _checks.refuse(what, f"an array that converts to {dtype}", str(patch.dtype))
    if dtype.kind == "i":  # a value past 32 bits must not wrap into a valid one
        patch = patch.astype(np.float64).clip(-(2**31), 2**31 - 1)
    return np.ascontiguousarray(patch, dtype)
