"""One call of a kernel, on the CPU or on the GPU that holds its first array."""

import sys
from collections.abc import Callable, Sequence

import numpy as np

from farspan import _checks, _core
from farspan.ops._arrays import Array, Integers, View, as_array, gpu_of, is_torch, require_place
from farspan.ops._pages import Fp8Pages, Pages, arrays_of, view_of


class Call:
    def __init__(self, first: Pages) -> None:
        self._like = arrays_of(first)[0]
        self._gpu = gpu_of(self._like)
        self._views: list[View] = []  # they keep alive the arrays that were made from lists

    def floats(self, name: str, array: Array) -> View:
        return View(name, array, self._gpu)

    def optional(self, name: str, array: Array | None) -> _core.Tensor:
        return _core.ABSENT if array is None else self.floats(name, array)

    def pages(self, name: str, pages: Pages) -> _core.Tensor | _core.Fp8Pages:
        if not isinstance(pages, Fp8Pages):
            return self.floats(name, pages)
        require_place(name, arrays_of(pages)[0], self._gpu)
        return view_of(pages)

    def integers(self, name: str, values: Integers | None) -> _core.Tensor:
        """A call on a GPU also accepts integers that lie on the CPU."""
        if values is None:
            return _core.ABSENT
        array = as_array(name, values)
        self._views.append(View(name, array, None if gpu_of(array) is None else self._gpu))
        return self._views[-1]

    def integer_rows(self, name: str, values: Integers | None) -> _core.Tensor:
        """Like `integers`, for an array with two axes. An empty list is one with no rows."""
        is_empty_list = isinstance(values, list | tuple) and not values
        return self.integers(name, np.empty((0, 0), np.int32) if is_empty_list else values)

    def batch(self, block_table: Integers, seq_lens: Integers, query_lens: Integers) -> _core.PagedBatch:
        return _core.PagedBatch(
            self.integer_rows("block_table", block_table),
            self.integers("seq_lens", seq_lens),
            self.integers("query_lens", query_lens),
        )

    def empty(self, shape: Sequence[int], dtype: str | None = None) -> Array:
        """A new array with the first array's library and device, and its dtype unless one is named."""
        if not is_torch(self._like):
            return np.empty(shape, dtype or self._like.dtype)
        torch = sys.modules["torch"]
        try:
            return self._like.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError(str(error)) from error

    def run(self, kernel: Callable[..., None], *arguments: object) -> None:
        """PyTorch reuses a freed tensor only on the stream it was made on, so temporaries may die at once."""
        if self._gpu is None:
            return kernel(*arguments, None)
        cuda = sys.modules["torch"].cuda
        stream = _core.CudaStream(self._gpu, cuda.current_stream(self._gpu).cuda_stream)
        try:
            kernel(*arguments, stream)
        except MemoryError:
            # What is missing may lie idle in PyTorch's cache. A kernel may run twice, to the same effect.
            cuda.empty_cache()
            kernel(*arguments, stream)


class Result(_core.AttentionResult):
    def __init__(self, call: Call, q: Array, width: int, with_lse: bool) -> None:
        rows = [*q.shape, 1][:2]  # a query of another rank is refused by the kernel
        out = call.empty([*rows, width])
        lse = call.empty(rows, "float32") if _checks.boolean("return_lse", with_lse) else None
        super().__init__(call.floats("out", out), call.optional("lse", lse))
        self.value = (out, lse) if with_lse else out
