#pragma once

#include <cstdint>
#include <string>

#include "checkpoint/gguf/parts.h"

namespace farspan {

// A GGUF model's keys in the terms of config.json.
struct GgufSettings {
  // Refuses a key of the architecture that is on and that nothing here reads.
  static GgufSettings of(const GgufModel& model);

  std::string json;
  int64_t layers = 0;
  int64_t stored_layers = 0;  // those for multi-token prediction too
  // These are set for grouped-query attention, whose tensors may be fused or permuted by head.
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_width = 0;
};

}  // namespace farspan
