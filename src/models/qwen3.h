#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "models/decoder_config.h"
#include "models/model.h"
#include "models/rope.h"

namespace farspan {

// Qwen3, dense or with experts. Llama and Qwen2 are the same without its q and k norms.
struct Qwen3Config : DecoderConfig {
  static Qwen3Config qwen3(const Config& config);
  static Qwen3Config qwen3_moe(const Config& config);
  static Qwen3Config qwen2(const Config& config);
  static Qwen3Config llama(const Config& config);

  MlpKind mlp_kind(int64_t layer) const;
  // The spec lacks the tracks and the size of the weights.
  ModelSpec spec() const;

  RopeConfig rope;

  int64_t kv_heads = 0;
  int64_t head_width = 0;  // 0 if the config leaves it to the tensors
  bool qk_norms = false;
  bool qkv_biased = false;
  bool output_biased = false;

  int64_t expert_layer_interval = 1;
  std::vector<int64_t> dense_layers;
};

std::unique_ptr<Model> load_qwen3(Qwen3Config config, Weights& weights);

}  // namespace farspan
