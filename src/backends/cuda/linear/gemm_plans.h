#pragma once

#include <map>
#include <utility>

#include "backends/cuda/runtime/gemm.h"
#include "backends/cuda/runtime/queue.h"
#include "ops/device.h"

namespace farspan::cuda {

// cuBLASLt picks its algorithm by the number of tokens, and algorithms may add in different orders. So each
// shape of matrix has a baseline algorithm, and another is used only once it has given the same bits on a
// probe.
class GemmPlans {
 public:
  struct Plan {
    gemm::Algorithm algorithm{};
    int64_t tokens = 0;  // of each call; a batch is padded to a multiple
  };

  explicit GemmPlans(Device& device) : device_(device) {}

  // A new plan waits for the queue. `weights` must outlive this object.
  const Plan& plan_for(const gemm::Sizes& sizes, const void* weights, const Queue& queue);

 private:
  struct Baseline {
    gemm::Algorithm algorithm;
    const void* weights;
    Reservation sums;  // of one row of the probe
  };
  enum class Probe : uint8_t { record, compare };

  const Baseline& baseline_for(gemm::Sizes sizes, const void* weights, const Queue& queue);
  bool passes(const gemm::Algorithm& algorithm, const gemm::Sizes& sizes, const Baseline& baseline,
              Probe probe, const Queue& queue);

  Device& device_;
  std::map<gemm::Sizes, Baseline> baselines_;
  std::map<gemm::Sizes, Plan> plans_;
};

}  // namespace farspan::cuda
