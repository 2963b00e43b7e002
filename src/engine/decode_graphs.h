#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "core/batch.h"
#include "core/function_ref.h"
#include "ops/device.h"

namespace farspan {

// Replays the forward pass of decoding steps, whose ops are too short to be launched one by one. A step's
// integers are sent anew, and land where they did before because the batch has the same shape.
class DecodeGraphs {
 public:
  explicit DecodeGraphs(Device& device) : device_(device) {}

  static bool decodes(const Batch& batch) { return batch.tokens.size() + 1 == batch.query_starts.size(); }
  // Widens the block tables to a power of two, so that many steps have one shape.
  static Batch padded(Batch batch);

  // Returns what `forward` gives for a padded batch. It lasts until the next call. `before_replay` may throw.
  Tensor run(const Batch& batch, FunctionRef<Tensor()> forward, FunctionRef<void()> before_replay);

 private:
  struct Graph {
    Shape shape;  // the result's
    int64_t last_used = 0;
    std::optional<Reservation> result{};
    std::unique_ptr<Recording> recording{};
  };

  Device& device_;
  std::map<std::vector<int64_t>, Graph> graphs_;
  int64_t steps_ = 0;
};

}  // namespace farspan
