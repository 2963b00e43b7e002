#pragma once

// What the ops on rows ask of a tensor on the host.

#include "backends/cuda/device/tensor_views.h"

namespace farspan::cuda {

inline int extent_of(const Tensor& x, int axis) { return static_cast<int>(x.shape[axis]); }

// Whether its rows are contiguous vectors of four values, each at a multiple of its size.
inline bool is_vectorizable(const Tensor& x) {
  int64_t all = x.shape[-1];
  for (int axis = 0; axis + 1 < x.rank(); ++axis) all |= x.shape[axis] > 1 ? x.strides[axis] : 0;
  return x.strides[-1] == 1 && all % 4 == 0 &&
         reinterpret_cast<uintptr_t>(x.data) % (4 * size_of(x.dtype)) == 0;
}

}  // namespace farspan::cuda
