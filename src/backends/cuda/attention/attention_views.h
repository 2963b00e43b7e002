#pragma once

// These turn partial results and pages into the attention kernels' views, and say which kernel suits them.

#include "backends/cuda/attention/attention_args.h"
#include "backends/cuda/device/tensor_views.h"

namespace farspan::cuda {

PartialView view_of(const Partial& partial);

// Packed pages are float16 for the tensor cores, or else float32 [heads, rows, key and value].
bool suits_tensor_cores(const TrackSpec& packed);
int64_t float16_row_bytes(const TrackSpec& spec);
int64_t float32_row_bytes(const TrackSpec& spec);
PackedView float16_view_of(const PackedPages& pages);
RowPages float32_rows_of(const PackedPages& pages);

RowPagesView view_of(const RowPages& pages);
bool suits_tensor_cores(const RowPages& pages);

}  // namespace farspan::cuda
