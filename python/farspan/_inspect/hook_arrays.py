"""The arrays that a hook is given, edits and returns."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farspan import _checks


class Positions(np.ndarray[Any, np.dtype[np.int32]]):
    """The position of each row. `requests` has the request of each; copies and slices lack it."""

    requests: NDArray[np.int64]


def for_the_engine(
    fn: Callable[[str, NDArray[Any], Positions], object],
) -> Callable[..., NDArray[Any] | None]:
    """Wraps a hook. The wrapper returns the patched value, or None if no bit of it has changed."""

    def call(
        name: str, value: NDArray[Any], at: NDArray[np.int32], requests: NDArray[np.int64]
    ) -> NDArray[Any] | None:
        # An edit through a view or through PyTorch leaves no sign but in the values, so the hook gets copies.
        array, positions = value.copy(), at.copy().view(Positions)
        positions.requests = requests.copy()
        returned = fn(name, array, positions)
        if not (np.array_equal(positions, at) and np.array_equal(positions.requests, requests)):
            raise ValueError(
                f"a hook of {name} changed positions, which the engine fixes for the whole step; edit a copy"
            )
        if returned is None:
            patch = array.reshape(value.shape)  # the hook may have set its shape
        else:
            patch = _checked_patch(name, returned, value.shape, value.dtype)
        return None if np.array_equal(patch.view(np.int32), value.view(np.int32)) else patch

    return call


def _checked_patch(name: str, patch: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    what = f"what a hook returns for {name}"
    if hasattr(patch, "detach"):  # PyTorch's, whose bfloat16 NumPy cannot take
        patch = (patch.float() if patch.is_floating_point() else patch).detach().cpu().numpy()
    if not isinstance(patch, np.ndarray):
        _checks.refuse(what, "an array or None", patch)
    if np.ma.is_masked(patch):
        _checks.refuse(what, "an array with no masked values, as `filled` gives", patch)
    if patch.shape != shape:
        _checks.refuse(what, f"of shape {shape}", patch.shape)
    if not np.can_cast(patch.dtype, dtype, "same_kind"):
        _checks.refuse(what, f"an array that converts to {dtype}", str(patch.dtype))
    if dtype.kind == "i":  # a value past 32 bits must not wrap into a valid one
        patch = patch.astype(np.float64).clip(-(2**31), 2**31 - 1)
    return np.ascontiguousarray(patch, dtype)
