#pragma once

#include "backends/cuda/runtime/gpu.h"

namespace farspan::test {

// GPU 0, as the thread's own for as long as it lives: a test is then as if within Device::enter.
struct SelectedGpu {
  SelectedGpu() = default;
  SelectedGpu(const SelectedGpu&) = delete;
  SelectedGpu& operator=(const SelectedGpu&) = delete;
  ~SelectedGpu() { cuda::runtime::select(earlier); }

  const int earlier = cuda::runtime::select(0);
  cuda::Gpu gpu{0};
};

}  // namespace farspan::test
