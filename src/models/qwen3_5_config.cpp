#include "core/error.h"
#include "models/qwen3_5.h"

namespace farspan {
namespace {

constexpr int64_t kMaxStateHeads = 4096;
constexpr int64_t kMaxStateWidth = 4096;

DeltaNetShape read_delta_net(const Config& config) {
  if (config["output_gate_type"]) choice_of(config["output_gate_type"], {"silu", "swish"});
  const DeltaNetShape shape{.key_heads = config["linear_num_key_heads"].integer(1, kMaxStateHeads),
                            .value_heads = config["linear_num_value_heads"].integer(1, kMaxStateHeads),
                            .key_width = config["linear_key_head_dim"].integer(2, kMaxStateWidth),
                            .value_width = config["linear_value_head_dim"].integer(1, kMaxStateWidth),
                            .kernel_size = config["linear_conv_kernel_dim"].integer(2, kMaxTaps)};
  if (shape.value_heads % shape.key_heads != 0)
    config["linear_num_value_heads"].refuse_as_not(
        text("a multiple of linear_num_key_heads, {}", shape.key_heads));
  if (shape.key_width % 2 != 0) config["linear_key_head_dim"].refuse_as_not("even");
  if (shape.value_width % kStateColumns != 0)
    config["linear_value_head_dim"].refuse_as_not(text("a multiple of {}", kStateColumns));
  if (shape.channels() > Config::kMaxSize)
    config["linear_num_value_heads"].refuse_because(
        text("the heads have over {} channels", Config::kMaxSize));
  return shape;
}

Qwen35Config read_hybrid(const Config& config) {
  Qwen35Config c;
  c.read_common(config);
  c.norm_offset = 1;
  c.rope = RopeConfig::read_multimodal(config);
  c.attention = GroupedAttentionShape::read(config, c.heads);
  c.attention.head_width = config.size("head_dim");
  c.attention.qk_norms = c.attention.gated = true;
  if (!config["attn_output_gate"].boolean_or(true))
    config["attn_output_gate"].refuse_because("only gated attention is supported");
  const Json fraction = RopeConfig::fraction_of(config);
  c.attention.rope_width =
      static_cast<int64_t>(number_within(fraction, 0.25, 0, 1) * static_cast<float>(c.attention.head_width));
  if (c.attention.rope_width == 0 || c.attention.rope_width % 2 != 0)
    fraction.refuse_as_not("a share of head_dim that is a whole number of pairs");
  c.delta_net = read_delta_net(config);

  const std::vector<Json> types = items_by_layer(config["layer_types"], c.layers);
  const int64_t interval = config.size_or("full_attention_interval", 4);
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    c.is_linear.push_back(types.empty()
                              ? (layer + 1) % interval != 0
                              : choice_of(types[layer], {"linear_attention", "full_attention"}) == 0);
  }
  return c;
}

void read_experts(Qwen35Config& c, const Config& config, bool renormalize) {
  c.experts = config.any_of({"num_experts", "num_local_experts"}).integer(1, Config::kMaxSize);
  c.expert = {.width = c.width, .inner = config.size("moe_intermediate_size")};
  c.shared_expert = {.width = c.width, .inner = config.size("shared_expert_intermediate_size")};
  c.gates_shared_expert = true;
  c.router = {.top_k = config["num_experts_per_tok"].integer(1, c.experts), .renormalize = renormalize};
}

}  // namespace

Qwen35Config Qwen35Config::dense(const Config& config) {
  Qwen35Config c = read_hybrid(config);
  c.mlp = {.width = c.width, .inner = config.size("intermediate_size")};
  return c;
}

Qwen35Config Qwen35Config::moe(const Config& config) {
  Qwen35Config c = read_hybrid(config);
  read_experts(c, config, /*renormalize=*/true);
  return c;
}

Qwen35Config Qwen35Config::next(const Config& config) {
  Qwen35Config c = read_hybrid(config);
  read_experts(c, config, config["norm_topk_prob"].boolean_or(true));
  c.read_dense_layers(config);
  c.mlp = {.width = c.width, .inner = config.size_or("intermediate_size", c.expert.inner)};
  c.delta_net.grouped_inputs = true;
  return c;
}

ModelSpec Qwen35Config::spec() const {
  ModelSpec spec = common_spec(rope);
  spec.kv_heads = attention.kv_heads;
  for (int64_t layer = 0; layer < layers; ++layer) {
    is_linear[layer]
        ? add_layer(spec, scored_mlp_kind(layer), delta_net.cost(width), DeltaNetShape::taps_of())
        : add_layer(spec, scored_mlp_kind(layer), attention.cost(width, heads), attention.taps_of());
  }
  return spec;
}

}  // namespace farspan
