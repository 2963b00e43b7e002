#pragma once

#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "models/decoder_config.h"
#include "models/model.h"
#include "models/rope.h"

namespace farspan {

// Qwen3.5 and its successors, dense or with experts, and Qwen3-Next. Most layers have linear attention.
struct Qwen35Config : DecoderConfig {
  static Qwen35Config dense(const Config& config);
  static Qwen35Config moe(const Config& config);
  static Qwen35Config next(const Config& config);

  // The spec lacks the tracks and the size of the weights.
  ModelSpec spec() const;

  RopeConfig rope;
  GroupedAttentionShape attention;
  DeltaNetShape delta_net;
  std::vector<bool> is_linear;  // whether each layer has linear attention
};

std::unique_ptr<Model> load_qwen3_5(Qwen35Config config, Weights& weights);

}  // namespace farspan
