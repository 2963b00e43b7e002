#pragma once

// Backend's ops on a TopK, with tensors in device memory. Each only queues work on the stream.

#include "backends/cuda/runtime/queue.h"
#include "ops/attention.h"

namespace farspan::cuda {

constexpr int64_t kTopKScratchBytes = int64_t{256} << 20;

void clear(const TopK& topk, Stream stream);
// Takes ranges of RowPages, and neither index lists nor TopK::errors. The result does not depend on
// `scratch_bytes`, which bounds what it takes from the queue.
void select_top_k(const Tensor& queries, const Tensor& weights, const Source& source, const TopK& topk,
                  const Queue& queue, int64_t scratch_bytes = kTopKScratchBytes);

}  // namespace farspan::cuda
