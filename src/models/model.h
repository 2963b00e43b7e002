#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cache/track_handle.h"
#include "core/track.h"
#include "ops/ops.h"

namespace farspan {

class Checkpoint;
class Config;

// What the engine needs to know of a model, as data.
struct ModelSpec {
  std::string model_type;
  int64_t vocab_size = 0;
  int64_t max_positions = 0;     // RoPE scaling included
  int64_t native_positions = 0;  // what a YaRN option would give as original_max_position_embeddings
  std::vector<TrackSpec> tracks;
  int64_t weight_bytes = 0;  // as the back end holds them

  // For sizing a chunk; all layers together, without the output head.
  double flops_per_token = 0;
  double flops_per_key = 0;  // for each key that a token sees
  int64_t scratch_bytes_per_token = 0;
};

// One step's forward pass over T packed tokens.
struct Pass {
  Ops& ops;
  Tensor tokens;                        // i32 [T], within the vocabulary
  Tensor positions;                     // i32 [T]
  std::span<const TrackHandle> tracks;  // in the order of ModelSpec::tracks
  std::function<void()> before_layer;   // may throw, to abandon the pass
};

class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelSpec& spec() const = 0;
  // The state [T, width] after the last layer.
  virtual Tensor forward(const Pass& pass) const = 0;
  // Any rows of that state -> f32 [rows, vocab_size]
  virtual Tensor logits(Ops& ops, const Tensor& state) const = 0;
};

// Refuses a model type or an option that is not implemented, and a mistyped override. Needs no weights.
void check_supported(const Config& config);

// Picks the architecture by the config's model_type. The checkpoint and the back end outlive the model.
std::unique_ptr<Model> load_model(const Config& config, const Checkpoint& checkpoint, Backend& backend);

}  // namespace farspan
