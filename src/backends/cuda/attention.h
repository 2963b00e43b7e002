#pragma once

#include <cstddef>
#include <span>

#include "backends/cuda/device.h"
#include "ops/attention.h"

namespace farspan::cuda {

struct AttentionOptions {
  Stream stream = nullptr;
  // Device memory at a multiple of 16 bytes, for index lists and split-K. Its size changes no result.
  std::span<std::byte> workspace{};
  // Keys are split among blocks where fewer query rows than this would leave the GPU idle.
  int64_t split_below_rows = 1 << 14;
};

// The attention ops of Backend, with its contracts, on tensors in device memory. Each only queues work on the
// stream. None allocates or reads device memory on the host, so a CUDA graph can hold them.
class Attention {
 public:
  explicit Attention(const AttentionOptions& options);

  int64_t page_bytes(const TrackSpec& spec, int64_t page_rows) const;
  void write_rows(const PackedPages& pages, const Sequences& sequences, const Tensor& rows,
                  const Tensor& keys, const Tensor& values) const;

  void clear(const Partial& partial) const;
  void attend(const Tensor& queries, const Source& source, float scale, const Partial& partial) const;
  void merge(const Tensor& values, const Tensor& lse, const Partial& partial) const;
  void finish(const Partial& partial, const Tensor& sink, const Tensor& lse) const;

 private:
  AttentionOptions options_;
};

}  // namespace farspan::cuda
