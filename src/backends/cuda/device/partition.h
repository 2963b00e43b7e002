#pragma once

// How the kernels on rows spread their work over threads.

#include "backends/cuda/device/lanes.h"

namespace farspan::cuda {

// A thread for each unit of each row [T, H]. A block has a part of one long row, or several short rows, each
// at a multiple of a power of two of threads.
class Partition {
 public:
  static constexpr int kThreads = 128;

  struct Spot {
    int token;
    int head;
    int unit;
    bool inside;
  };

  Partition(int64_t tokens, int64_t heads, int64_t units);  // each at least 1
  Grid grid() const;

  FARSPAN_DEVICE Spot spot() const {
    const int row = block_index().x * (kThreads >> shift_) + (thread_index() >> shift_);
    const int unit = block_index().y * kThreads + (thread_index() & ((1 << shift_) - 1));
    return {row / heads_, row % heads_, unit, row < rows_ && unit < units_};
  }

 private:
  int rows_ = 0;
  int heads_ = 0;
  int units_ = 0;
  int shift_ = 0;  // log2 of a row's threads in a block
};

template <int N>
struct alignas(4 * N) Floats {
  float at[N];
};

// Calls use(i, load(i)) for i = first, first + kStep, ... below `end`, in order. A thread stalls at the first
// use of a load, and no load may pass a store, so kBatch loads are started at a time.
template <int kStep, int kBatch, class Load, class Use>
FARSPAN_DEVICE void in_batches(int first, int end, Load load, Use use) {
  FARSPAN_ROLLED
  for (; first < end; first += kStep * kBatch) {
    decltype(load(0)) loaded[kBatch] = {};
    FARSPAN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < end) loaded[i] = load(first + i * kStep);
    }
    FARSPAN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStep < end) use(first + i * kStep, loaded[i]);
    }
  }
}

}  // namespace farspan::cuda
