#pragma once

#include <memory>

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

  // The spec lacks the tracks and the size of the weights.
  ModelSpec spec() const;

  RopeConfig rope;
  GroupedAttentionShape attention;
};

std::unique_ptr<Model> load_qwen3(Qwen3Config config, Weights& weights);

}  // namespace farspan
