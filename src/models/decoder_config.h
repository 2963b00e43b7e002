#pragma once

#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "models/model.h"
#include "models/rope.h"

namespace farspan {

struct MlpShape {
  int64_t width = 0;
  int64_t inner = 0;
  bool biased = false;
  float limit = std::numeric_limits<float>::infinity();  // see GatedMlp

  int64_t weights() const { return 3 * width * inner; }
};

// A dense MLP, or a mixture of experts that are routed by score, by score plus a bias, or by token id.
enum class MlpKind : uint8_t { dense, by_score, by_biased_score, by_token };

// What one token costs in one layer's attention.
struct AttentionCost {
  int64_t weights = 0;
  double products = 0;          // multiply-adds with a bounded set of keys: a window or a top-k
  double products_per_key = 0;  // multiply-adds for each earlier token
  int64_t values = 0;           // floats of scratch memory that it holds at once
};

// What the configs of all models have in common.
struct DecoderConfig {
  // Reads the fields down to `heads`.
  void read_common(const Config& config);
  // Reads the experts and their router as DeepSeek spells them, except for the affinity and the groups.
  void read_deepseek_experts(const Config& config, double default_scale);

  // Returns a spec with no layer in it yet.
  ModelSpec common_spec(const RopeConfig& rope) const;
  // `taps` are those between x_normed and attn_out.
  void add_layer(ModelSpec& spec, MlpKind kind, const AttentionCost& attention,
                 std::vector<TapSpec> taps) const;

  std::string model_type;
  int64_t layers = 0;
  int64_t width = 0;
  float eps = 0;
  int64_t vocab_size = 0;
  bool tied = false;
  int64_t heads = 0;

  MlpShape mlp;
  MlpShape expert;
  MlpShape shared_expert;  // if it has an inner width
  int64_t experts = 0;
  RouterOptions router;
};

// Returns the index of a string among those that are supported. Refuses any other.
size_t choice_of(const Json& value, std::initializer_list<std::string_view> supported);
// Refuses a value that is there and is not `supported`.
void expect_setting(const Json& value, int64_t supported);
// Whether a `sliding_window` hides any key within the model's length.
bool hides_keys(const Json& window, const RopeConfig& rope);
float number_within(const Json& value, double fallback, double min, double max);
// A list with an item for each layer, or an empty one. Items past the last layer are left out.
std::vector<Json> items_by_layer(const Json& list, int64_t layers);

}  // namespace farspan
