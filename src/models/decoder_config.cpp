#include "models/decoder_config.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace farspan {

GroupedAttentionShape GroupedAttentionShape::read(const Config& config, int64_t heads) {
  GroupedAttentionShape shape{.kv_heads = config.size_or("num_key_value_heads", heads)};
  if (heads % shape.kv_heads != 0)
    config["num_key_value_heads"].refuse_as_not(text("a divisor of num_attention_heads, {}", heads));
  shape.head_width = config.size_or("head_dim", 0);
  if (shape.head_width % 2 != 0) config["head_dim"].refuse_as_not("even, for RoPE");
  shape.qkv_biased = shape.output_biased = config["attention_bias"].boolean_or(false);
  return shape;
}

AttentionCost GroupedAttentionShape::cost(int64_t width, int64_t heads) const {
  const int64_t queries = heads * head_width;
  const int64_t keys = kv_heads * head_width;
  const int64_t gates = gated ? queries : 0;
  // The scratch holds x, its norm, q, k and v, the first two again as normed, and the attended values.
  return {.weights = width * (2 * (queries + keys) + gates),
          .products_per_key = 2 * static_cast<double>(queries),
          .values = 2 * width + 3 * queries + 3 * keys + gates};
}

std::vector<TapSpec> GroupedAttentionShape::taps_of() const {
  using enum Split;
  std::vector<TapSpec> taps{
      {"q_normed", {own_heads}},
      {"k_normed", {own_kv_heads}},
      {"q_roped", {own_heads}},
      {"k_roped", {own_kv_heads}},
      {"v", {own_kv_heads}},
      {.name = "qkv", .parts = {own_heads, own_kv_heads, own_kv_heads}, .by_name_only = true}};
  if (gated) taps.push_back({"gate", {own_heads}});
  return taps;
}

AttentionCost DeltaNetShape::cost(int64_t width) const {
  // The scratch holds x, its norm, the convolution's input and output, z, and the result twice.
  return {.weights = width * (channels() + 2 * values() + 2 * value_heads),
          .products = 4 * static_cast<double>(values() * key_width),
          .values = 2 * width + 2 * channels() + 3 * values() + 4 * value_heads};
}

std::vector<TapSpec> DeltaNetShape::taps_of() {
  using enum Split;
  return {{"conv_in", {own_heads, own_heads, own_heads}},
          {"conv_out", {own_heads, own_heads, own_heads}},
          {"beta", {own_heads}},
          {"log_decay", {own_heads}},
          {"state", {own_heads}},
          {"delta_out", {own_heads}},
          {"gate", {own_heads}}};
}

void DecoderConfig::read_common(const Config& config) {
  if (config["hidden_act"]) choice_of(config["hidden_act"], {"silu", "swish"});
  model_type = config["model_type"].string();
  layers = config.size("num_hidden_layers");
  width = config.size("hidden_size");
  eps = number_within(config["rms_norm_eps"], 1e-6, 0, 1);
  vocab_size = config.size("vocab_size");
  tied = config["tie_word_embeddings"].boolean_or(false);
  heads = config.size("num_attention_heads");
}

void DecoderConfig::read_deepseek_experts(const Config& config, double default_scale) {
  if (config["topk_method"]) choice_of(config["topk_method"], {"noaux_tc"});
  expect_setting(config["moe_layer_freq"], 1);
  experts =
      config.any_of({"n_routed_experts", "num_local_experts", "num_experts"}).integer(1, Config::kMaxSize);
  expert = shared_expert = {.width = width, .inner = config.size("moe_intermediate_size")};
  if (const Json shared = config["n_shared_experts"]) shared_expert.inner *= shared.integer(0, 1024);
  router = {.top_k = config["num_experts_per_tok"].integer(1, experts),
            .renormalize = config["norm_topk_prob"].boolean_or(true),
            .scale = number_within(config["routed_scaling_factor"], default_scale, 0, 1e6)};
}

void DecoderConfig::read_dense_layers(const Config& config) {
  expert_layer_interval = config.size_or("decoder_sparse_step", 1);
  for (const Json& layer : config["mlp_only_layers"].items())
    dense_layers.push_back(layer.integer(0, Config::kMaxSize));
}

MlpKind DecoderConfig::scored_mlp_kind(int64_t layer) const {
  const bool routed =
      experts > 0 && (layer + 1) % expert_layer_interval == 0 && std::ranges::count(dense_layers, layer) == 0;
  return routed ? MlpKind::by_score : MlpKind::dense;
}

ModelSpec DecoderConfig::common_spec(const RopeConfig& rope) const {
  ModelSpec spec;
  spec.model_type = model_type;
  spec.layers = layers;
  spec.width = width;
  spec.heads = heads;
  spec.has_experts = experts > 0;
  spec.vocab_size = vocab_size;
  spec.max_positions = rope.max_positions;
  spec.overrides_for = [rope](int64_t length) { return rope.overrides_for(length); };
  return spec;
}

void DecoderConfig::add_layer(ModelSpec& spec, MlpKind kind, const AttentionCost& attention,
                              std::vector<TapSpec> taps) const {
  taps.insert(taps.begin(), {{"x_input"}, {"x_normed"}});
  taps.insert(taps.end(), {{"attn_out", {Split::own_heads}}, {"final_out"}});
  if (kind != MlpKind::dense) taps.push_back({"experts"});
  taps.push_back({"out"});
  spec.taps.push_back(std::move(taps));

  int64_t weights = mlp.weights();
  int64_t values = 3 * mlp.inner + width;
  if (kind != MlpKind::dense) {
    weights = width * experts + router.top_k * expert.weights() + shared_expert.weights();
    values = experts + router.top_k * (3 * expert.inner + 2 * width);
    spec.tokens_per_expert_use = experts / router.top_k;
  }
  spec.flops_per_token += 2 * (static_cast<double>(attention.weights + weights) + attention.products);
  spec.flops_per_key += 2 * attention.products_per_key;
  // The back end keeps what an MLP needs apart from the rest.
  spec.scratch_bytes_per_token =
      std::max(spec.scratch_bytes_per_token, size_of(DType::f32) * (attention.values + values));
  spec.activation_bytes_per_token =
      std::max(spec.activation_bytes_per_token, size_of(DType::f32) * attention.values);
}

void DecoderConfig::add_draft_head(ModelSpec& spec, MlpKind kind, const AttentionCost& attention) const {
  ModelSpec layer;
  add_layer(layer, kind, attention, {});
  spec.first_draft_track = spec.tracks.size();
  spec.draft_flops = layer.flops_per_token + 4 * static_cast<double>(width * width);
  // The head runs beside the model's final state, and joins two more of that width.
  spec.scratch_bytes_per_token = std::max(spec.scratch_bytes_per_token,
                                          layer.activation_bytes_per_token + 8 * width * size_of(DType::f32));
}

size_t choice_of(const Json& value, std::initializer_list<std::string_view> supported) {
  const auto* found = std::ranges::find(supported, value.string());
  if (found != supported.end()) return found - supported.begin();
  std::string names;
  for (const std::string_view name : supported) names += text("{}{}", names.empty() ? "" : " or ", name);
  value.refuse_because(text("only {} is supported", names));
}

void expect_setting(const Json& value, int64_t supported) {
  if (value && value.number() != static_cast<double>(supported))
    value.refuse_because(text("only {} is supported", supported));
}

bool hides_keys(const Json& window, const RopeConfig& rope) {
  return !window.is_off() && window.number() > 0 && window.number() < static_cast<double>(rope.max_positions);
}

float number_within(const Json& value, double fallback, double min, double max) {
  if (value && (value.number() < min || value.number() > max))
    value.refuse_as_not(text("from {} to {}", min, max));
  return static_cast<float>(value ? value.number() : fallback);
}

std::vector<Json> items_by_layer(const Json& list, int64_t layers) {
  std::vector<Json> items = list.items();
  if (list && std::ssize(items) < layers)
    list.refuse_as_not(text("a list with an item for each of the {} layers", layers));
  if (list) items.erase(items.begin() + layers, items.end());
  return items;
}

}  // namespace farspan
