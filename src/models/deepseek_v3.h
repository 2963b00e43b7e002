#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "checkpoint/config.h"
#include "models/decoder_config.h"
#include "models/indexer.h"
#include "models/model.h"
#include "models/rope.h"

namespace farspan {

// DeepSeek-V3.2. V3 is the same without the indexer.
struct DeepSeekV3Config : DecoderConfig {
  static DeepSeekV3Config v3(const Config& config);
  static DeepSeekV3Config v32(const Config& config);

  MlpKind mlp_kind(int64_t layer) const;
  AttentionCost attention_cost() const;
  // The spec lacks the tracks and the size of the weights.
  ModelSpec spec() const;

  RopeConfig rope;
  Rotation rotation = Rotation::interleaved;
  int64_t query_rank = 0;  // q_lora_rank; 0 if one projection makes the queries
  int64_t latent_width = 0;
  int64_t nope_width = 0;
  int64_t rope_width = 0;
  int64_t value_width = 0;
  bool biased = false;
  std::optional<IndexerShape> indexer;

  int64_t dense_layers = 0;        // leading dense layers, if mlp_kinds is empty
  std::vector<MlpKind> mlp_kinds;  // one for each layer, or empty
};

std::unique_ptr<Model> load_deepseek_v3(DeepSeekV3Config config, Weights& weights);

}  // namespace farspan
