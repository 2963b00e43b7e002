#pragma once

// These turn tensors into kernels' views. Nothing here reads the memory that they point to.

#include "backends/cuda/device/kernel_views.h"
#include "ops/attention.h"

namespace farspan::cuda {

// `x` is absent, [T, H] or [T, H, D].
template <class T>
Rows<T> rows_of(const Tensor& x) {
  return x ? Rows<T>{x.at<T>(), x.strides[0], x.strides[1]} : Rows<T>{};
}

inline SequencesView view_of(const Sequences& sequences) {
  return {sequences.query_starts.at<int32_t>(), static_cast<int>(sequences.query_starts.shape[0] - 1),
          rows_of<const int32_t>(sequences.block_table)};
}

}  // namespace farspan::cuda
