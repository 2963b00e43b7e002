#pragma once

// How the kernels on rows spread their work over threads.

#include "backends/cuda/device/warp_utils.h"

namespace farspan::cuda {

// Gives a thread to each unit of each row [T, H]. A unit is the few channels that one thread handles. A block
// has a part of one long row, or several short rows, each padded to a power of two of threads.
class Partition {
 public:
  static constexpr int kThreads = 128;

  struct Coord {
    int token;
    int head;
    int unit;
    bool inside;
  };

  Partition(int64_t tokens, int64_t heads, int64_t units);  // each at least 1
  Grid grid() const;

  FARSPAN_DEVICE Coord coord() const {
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

// Calls use(i, load(i)) for i = first, first + kStride, ... below `end`, in order. A thread stalls at the
// first use of a load, and no load may pass a store, so kBatch loads are started at a time.
template <int kStride, int kBatch, class Load, class Use>
FARSPAN_DEVICE void batched_loads(int first, int end, Load load, Use use) {
  FARSPAN_ROLLED
  for (; first < end; first += kStride * kBatch) {
    decltype(load(0)) loaded[kBatch] = {};
    FARSPAN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStride < end) loaded[i] = load(first + i * kStride);
    }
    FARSPAN_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kStride < end) use(first + i * kStride, loaded[i]);
    }
  }
}

}  // namespace farspan::cuda
