#pragma once

#include <span>
#include <vector>

#include "core/function_ref.h"
#include "ops/backend.h"
#include "platform/memory.h"

namespace farspan {

// Runs routed experts on the CPU for a model whose other ops are on a device. The device's kernels write each
// token's input and choices to pinned memory, and read one sum back from there. So a layer costs one wait.
class HostExperts {
 public:
  explicit HostExperts(Backend& of_device) : backend_(of_device) {}

  // As Backend::experts, with tensors of the device. The ops that `meanwhile` queues run beside the CPU, and
  // come before the addition to `sum`. A recording can hold this only after a call with as many tokens.
  void add(const Tensor& sum, const Tensor& x, std::span<const GatedMlp> experts, const Routing& routing,
           FunctionRef<void()> meanwhile);

 private:
  std::byte* pinned(int64_t bytes);

  Backend& backend_;
  std::vector<Reservation> buffers_;  // the largest last; recorded graphs still use the outgrown ones
};

}  // namespace farspan
