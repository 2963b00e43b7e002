#pragma once

// What a test may ask of the simulator, which defines backends/cuda/device.h on the host. A launch returns
// when the kernel has ended.

#include <cstdint>
#include <stdexcept>

namespace farspan::cuda::simulator {

// Thrown by a launch whose kernel does what a GPU leaves undefined.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Decides the order of blocks, warps and lanes from now on.
void seed(uint32_t value);

// Since the process began.
struct Counts {
  int64_t launches = 0;
  int64_t products = 0;        // a warp's mma
  int64_t bank_conflicts = 0;  // rows of a loaded matrix that share banks with an earlier one
};
Counts& counts();

}  // namespace farspan::cuda::simulator
