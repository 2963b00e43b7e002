#pragma once

// From tensors and pages to what a kernel takes. Nothing here reads the memory that they point to. Each
// refuses what no kernel can read.

#include "backends/cuda/kernels.h"
#include "ops/attention.h"

namespace farspan::cuda {

// `x` is absent, [T, H] or [T, H, D].
template <class T>
Rows<T> rows_of(const Tensor& x) {
  return x ? Rows<T>{x.at<T>(), x.strides[0], x.strides[1]} : Rows<T>{};
}

PartialView view_of(const Partial& partial);
SequencesView view_of(const Sequences& sequences);
PackedView view_of(const PackedPages& pages);
RowPagesView view_of(const RowPages& pages);

int64_t packed_page_bytes(const TrackSpec& spec, int64_t page_rows);

}  // namespace farspan::cuda
