#pragma once

// All that the back end asks of cuBLASLt, on the thread's GPU. nvidia/gemm.cpp defines it, and the simulator
// does so for tests. A call that fails throws std::runtime_error.

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cuda/device/device.h"

namespace farspan::cuda::gemm {

constexpr int64_t kWorkspaceBytes = int64_t{4} << 20;

// sums [tokens, outputs] of float32 = x [tokens, depth] times the transpose of weights [outputs, depth], both
// float16. Each size is a multiple of 16, and each array lies at a multiple of 256 bytes.
struct Sizes {
  int64_t tokens = 0;
  int64_t outputs = 0;
  int64_t depth = 0;
  int64_t pitch = outputs;  // the row stride of `sums`; the other arrays are dense

  auto operator<=>(const Sizes&) const = default;  // NOLINT(modernize-use-nullptr): a false alarm
};

struct Arrays {
  const void* x = nullptr;
  const void* weights = nullptr;
  float* sums = nullptr;
  std::byte* workspace = nullptr;
};

using Algorithm = std::array<uint64_t, 8>;

// Lists cuBLASLt's algorithms, the fastest first by its heuristic. None uses split-K.
std::vector<Algorithm> algorithms_for(const Sizes& sizes);
bool can_run(const Algorithm& algorithm, const Sizes& sizes);
void multiply(const Algorithm& algorithm, const Sizes& sizes, const Arrays& arrays, Stream stream);

}  // namespace farspan::cuda::gemm
