#pragma once

#include <cstdint>
#include <string>
#include <vector>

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

  // This is set for a model with linear attention.
  struct Linear {
    int64_t values() const { return value_heads * value_width; }
    int64_t channels() const { return 2 * key_heads * key_width + values(); }

    std::vector<bool> in_layer{};
    int64_t key_heads = 0;
    int64_t value_heads = 0;
    int64_t key_width = 0;
    int64_t value_width = 0;
    bool is_tiled = false;  // the value heads are not in transformers' order
  } linear;
};

}  // namespace farspan
