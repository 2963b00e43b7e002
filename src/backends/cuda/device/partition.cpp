#include "backends/cuda/device/partition.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "core/integers.h"

namespace farspan::cuda {

Partition::Partition(int64_t tokens, int64_t heads, int64_t units) {
  require(tokens * heads <= 1 << 30, "CUDA takes at most 2^30 rows at once, got {} of {} heads", tokens,
          heads);
  require(units <= 1 << 22, "CUDA gives a row at most 2^22 threads, but this one needs {}", units);
  rows_ = static_cast<int>(tokens * heads);
  heads_ = static_cast<int>(heads);
  units_ = static_cast<int>(units);
  shift_ = std::countr_zero(std::bit_ceil<unsigned>(std::min(units_, kThreads)));
}

Grid Partition::grid() const {
  return {static_cast<int>(ceil_div(rows_, kThreads >> shift_)),
          static_cast<int>(ceil_div(units_, kThreads))};
}

}  // namespace farspan::cuda
