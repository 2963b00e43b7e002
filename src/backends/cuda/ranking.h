#pragma once

// Backend's ops on a Ranking, with tensors in device memory. Each only queues work on the stream.

#include "backends/cuda/queue.h"
#include "ops/attention.h"

namespace farspan::cuda {

constexpr int64_t kRankScratchBytes = int64_t{256} << 20;

void clear(const Ranking& ranking, Stream stream);
// Takes ranges of RowPages, and neither index lists nor Ranking::errors. The result does not depend on
// `scratch_bytes`, which bounds what it takes from the queue.
void rank(const Tensor& queries, const Tensor& weights, const Source& source, const Ranking& ranking,
          const Queue& queue, int64_t scratch_bytes = kRankScratchBytes);

}  // namespace farspan::cuda
