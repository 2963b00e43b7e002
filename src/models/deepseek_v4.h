#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "checkpoint/config.h"
#include "models/decoder_config.h"
#include "models/indexer.h"
#include "models/model.h"
#include "models/rope.h"

namespace farspan {

// DeepSeek-V4, Flash and Pro.
struct DeepSeekV4Config : DecoderConfig {
  // Beside its window, a layer attends to the best of the compressed entries (CSA), or to all of them (HCA).
  enum class AttentionKind : uint8_t { window, sparse, heavy };
  struct Layer {
    AttentionKind attention = AttentionKind::window;
    int64_t ratio = 0;  // tokens for each compressed entry
    MlpKind mlp = MlpKind::by_biased_score;
  };

  static DeepSeekV4Config read(const Config& config);

  AttentionCost attention_cost(const Layer& layer) const;
  // The spec lacks the tracks and the size of the weights.
  ModelSpec spec() const;

  std::vector<Layer> layer_kinds;
  RopeConfig window_rope;      // the RoPE of the layers that have only a window
  RopeConfig compressed_rope;  // the RoPE of the layers with a compressor, for their windows too
  int64_t query_rank = 0;
  int64_t head_width = 0;
  int64_t rope_width = 0;
  int64_t window = 0;
  int64_t output_groups = 0;
  int64_t output_rank = 0;
  IndexerShape indexer;
  StreamOptions streams;
};

// The model asks for transformers' module names. These are also those that DeepSeek publishes, and the
// mixture of the two that transformers saves.
Weights::Spellings deepseek_v4_spellings(const Weights& weights);

std::unique_ptr<Model> load_deepseek_v4(DeepSeekV4Config config, Weights& weights);

}  // namespace farspan
