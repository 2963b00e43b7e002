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

// See grouped_attention.h.
struct GroupedAttentionShape {
  // Reads the heads and the biases.
  static GroupedAttentionShape read(const Config& config, int64_t heads);

  int64_t rotated_width() const { return rope_width > 0 ? rope_width : head_width; }
  AttentionCost cost(int64_t width, int64_t heads) const;
  std::vector<TapSpec> taps_of() const;

  int64_t kv_heads = 0;
  int64_t head_width = 0;  // 0 if the config leaves it to the tensors
  int64_t rope_width = 0;  // how many leading channels of a head RoPE rotates; 0 means all
  bool qk_norms = false;
  bool gated = false;  // The output is multiplied by a sigmoid, whose rows follow each head's query.
  bool qkv_biased = false;
  bool output_biased = false;
};

// See gated_delta_net.h.
struct DeltaNetShape {
  int64_t group() const { return value_heads / key_heads; }
  int64_t keys() const { return key_heads * key_width; }
  int64_t values() const { return value_heads * value_width; }
  int64_t channels() const { return 2 * keys() + values(); }  // of the convolution
  AttentionCost cost(int64_t width) const;
  static std::vector<TapSpec> taps_of();

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t kernel_size = 0;      // The convolution reads so many tokens.
  bool grouped_inputs = false;  // The projections are fused, with their rows by key head.
};

// What the configs of all models have in common.
struct DecoderConfig {
  // Reads the fields down to `heads`.
  void read_common(const Config& config);
  // Reads the experts and their router as DeepSeek spells them, except for the affinity and the groups.
  void read_deepseek_experts(const Config& config, double default_scale);
  // Reads which layers have no experts, as Qwen spells that.
  void read_dense_layers(const Config& config);
  MlpKind scored_mlp_kind(int64_t layer) const;

  // Returns a spec with no layer in it yet.
  ModelSpec common_spec(const RopeConfig& rope) const;
  // `taps` are those between x_normed and attn_out.
  void add_layer(ModelSpec& spec, MlpKind kind, const AttentionCost& attention,
                 std::vector<TapSpec> taps) const;
  // Call this before the head adds its tracks.
  void add_draft_head(ModelSpec& spec, MlpKind kind, const AttentionCost& attention) const;

  std::string model_type;
  int64_t layers = 0;
  int64_t width = 0;
  float eps = 0;
  float norm_offset = 0;  // It is added to the stored weights of the norms.
  int64_t vocab_size = 0;
  bool tied = false;
  int64_t heads = 0;

  MlpShape mlp;
  MlpShape expert;
  MlpShape shared_expert;            // there is none if its inner width is 0
  bool gates_shared_expert = false;  // whether a sigmoid gate scales the shared expert's output
  int64_t experts = 0;
  RouterOptions router;
  int64_t expert_layer_interval = 1;
  std::vector<int64_t> dense_layers;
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
