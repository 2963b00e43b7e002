#include <algorithm>

#include "core/error.h"
#include "models/qwen3.h"

namespace farspan {
namespace {

void refuse_other_variants(const Config& config) {
  if (config["use_sliding_window"].boolean_or(false)) {
    config["use_sliding_window"].refuse_because(
        "a sliding window is not supported; for full attention, set it to false with hf_overrides");
  }
  for (const Json& type : config["layer_types"].items()) {
    if (type.string() != "full_attention") type.refuse_because("only full_attention is supported");
  }
  if (config["rope_interleaved"].boolean_or(false)) {
    config["rope_interleaved"].refuse_because("only half-split RoPE is supported");
  }
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"}) {
    if (config[key]) config[key].refuse_because("capped values are not supported");
  }
  if (config["dual_chunk_attention_config"]) {
    config["dual_chunk_attention_config"].refuse_because(
        "dual chunk attention is not supported; for full attention, set it to null with hf_overrides");
  }
}

Qwen3Config read_shared(const Config& config) {
  refuse_other_variants(config);
  Qwen3Config c;
  c.read_common(config);
  c.rope = RopeConfig::read(config);
  c.kv_heads = config.size_or("num_key_value_heads", c.heads);
  if (c.heads % c.kv_heads != 0) {
    config["num_key_value_heads"].refuse_as_not(text("a divisor of num_attention_heads, {}", c.heads));
  }
  c.head_width = config.size_or("head_dim", 0);
  if (c.head_width % 2 != 0) config["head_dim"].refuse_as_not("even, for RoPE");
  c.qkv_biased = c.output_biased = config["attention_bias"].boolean_or(false);
  c.mlp = {.width = c.width, .inner = config.size("intermediate_size")};
  return c;
}

}  // namespace

Qwen3Config Qwen3Config::qwen3(const Config& config) {
  Qwen3Config c = read_shared(config);
  c.qk_norms = true;
  return c;
}

Qwen3Config Qwen3Config::qwen3_moe(const Config& config) {
  Qwen3Config c = qwen3(config);
  c.experts = config.any_of({"num_experts", "num_local_experts"}).integer(0, Config::kLargestSize);
  if (c.experts == 0) return c;
  if (const Json shared = config["shared_expert_intermediate_size"]; shared && shared.number() != 0) {
    shared.refuse_because("a shared expert is not supported");
  }
  c.expert = {.width = c.width, .inner = config.size("moe_intermediate_size")};
  c.router = {.top_k = config["num_experts_per_tok"].integer(1, c.experts),
              .renormalize = config["norm_topk_prob"].boolean_or(false)};
  c.expert_layer_step = config.size_or("decoder_sparse_step", 1);
  for (const Json& layer : config["mlp_only_layers"].items()) {
    c.dense_layers.push_back(layer.integer(0, Config::kLargestSize));
  }
  return c;
}

Qwen3Config Qwen3Config::qwen2(const Config& config) {
  Qwen3Config c = read_shared(config);
  c.qkv_biased = true;
  c.output_biased = false;
  return c;
}

Qwen3Config Qwen3Config::llama(const Config& config) {
  // Qwen's configs give a size even where the window is off. Llama's have no such switch.
  if (config["sliding_window"] && !config["use_sliding_window"]) {
    config["sliding_window"].refuse_because(
        "a sliding window is not supported; for full attention, set it to null with hf_overrides");
  }
  Qwen3Config c = read_shared(config);
  c.mlp.biased = config["mlp_bias"].boolean_or(false);
  return c;
}

MlpKind Qwen3Config::mlp_kind(int64_t layer) const {
  const bool routed =
      experts > 0 && (layer + 1) % expert_layer_step == 0 && std::ranges::count(dense_layers, layer) == 0;
  return routed ? MlpKind::by_score : MlpKind::dense;
}

ModelSpec Qwen3Config::spec() const {
  const int64_t queries = heads * head_width;
  const int64_t keys = kv_heads * head_width;
  using enum Split;
  const std::vector<TapSpec> taps{
      {"q_normed", {own_heads}},
      {"k_normed", {own_kv_heads}},
      {"q_roped", {own_heads}},
      {"k_roped", {own_kv_heads}},
      {"v", {own_kv_heads}},
      {.name = "qkv", .parts = {own_heads, own_kv_heads, own_kv_heads}, .by_name_only = true}};
  ModelSpec spec = common_spec(rope);
  spec.kv_heads = kv_heads;
  for (int64_t layer = 0; layer < layers; ++layer) {
    // The state and its norm; q, k and v, the first two again as normed, and the attended values.
    add_layer(spec, mlp_kind(layer),
              {.weights = 2 * width * (queries + keys),
               .products_per_key = 2 * static_cast<double>(queries),
               .values = 2 * width + 3 * queries + 3 * keys},
              taps);
  }
  return spec;
}

}  // namespace farspan
