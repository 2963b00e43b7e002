#include "core/error.h"
#include "models/qwen3.h"

namespace farspan {
namespace {

// Qwen3's configs add room for an answer to the length that it was trained at, where its YaRN starts.
constexpr int64_t kQwen3Positions = 40960;
constexpr int64_t kQwen3TrainedPositions = 32768;

// Qwen's configs give a size even where the window is off, and its dense models say which layers have one.
void refuse_sliding_window(const Config& config, const Qwen3Config& c) {
  const Json window = config["sliding_window"];
  const Json is_used = config["use_sliding_window"];
  const bool can_hide = !window.is_written() || hides_keys(window, c.rope);  // Qwen has a default size.
  const std::vector<Json> types = config["layer_types"].items();
  for (const Json& type : types) {
    if (type.string() != "full_attention" && (type.string() != "sliding_attention" || can_hide))
      type.refuse_because("only full_attention is supported");
  }
  if (!can_hide || !is_used.boolean_or(c.model_type == "llama" && window)) return;
  if (c.model_type == "qwen2" || c.model_type == "qwen3") {
    const Json full_layers = config["max_window_layers"];
    if (!types.empty() || (full_layers && full_layers.number() >= static_cast<double>(c.layers))) return;
  }
  (is_used ? is_used : window)
      .refuse_because(
          text("a sliding window is not supported; for full attention, set it to {} with hf_overrides",
               is_used ? "false" : "null"));
}

void refuse_other_variants(const Config& config) {
  for (const char* key : {"rope_interleaved", "rope_traditional"}) {
    if (config[key].boolean_or(false)) config[key].refuse_because("only half-split RoPE is supported");
  }
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping", "clip_qkv"}) {
    if (!config[key].is_off()) config[key].refuse_because("capped values are not supported");
  }
  if (!config["dual_chunk_attention_config"].is_off()) {
    config["dual_chunk_attention_config"].refuse_because(
        "dual chunk attention is not supported; for full attention, set it to null with hf_overrides");
  }
}

Qwen3Config read_shared(const Config& config) {
  refuse_other_variants(config);
  Qwen3Config c;
  c.read_common(config);
  c.rope = RopeConfig::read(config);
  refuse_sliding_window(config, c);
  c.attention = GroupedAttentionShape::read(config, c.heads);
  c.mlp = {.width = c.width, .inner = config.size("intermediate_size")};
  return c;
}

}  // namespace

Qwen3Config Qwen3Config::qwen3(const Config& config) {
  Qwen3Config c = read_shared(config);
  c.attention.qk_norms = true;
  if (c.rope.type == RopeConfig::Type::plain && c.rope.max_positions == kQwen3Positions)
    c.rope.native_positions = kQwen3TrainedPositions;
  return c;
}

Qwen3Config Qwen3Config::qwen3_moe(const Config& config) {
  Qwen3Config c = qwen3(config);
  c.experts = config.any_of({"num_experts", "num_local_experts"}).integer(0, Config::kMaxSize);
  if (c.experts == 0) return c;
  if (const Json shared = config["shared_expert_intermediate_size"]; shared && shared.number() != 0) {
    shared.refuse_because("a shared expert is not supported");
  }
  c.expert = {.width = c.width, .inner = config.size("moe_intermediate_size")};
  c.router = {.top_k = config["num_experts_per_tok"].integer(1, c.experts),
              .renormalize = config["norm_topk_prob"].boolean_or(false)};
  c.read_dense_layers(config);
  return c;
}

Qwen3Config Qwen3Config::qwen2(const Config& config) {
  Qwen3Config c = read_shared(config);
  c.attention.qkv_biased = true;
  c.attention.output_biased = false;
  return c;
}

Qwen3Config Qwen3Config::llama(const Config& config) {
  Qwen3Config c = read_shared(config);
  // Models that were converted to Llama's layout ask for biases under these names, which vLLM reads.
  for (const char* key : {"bias", "qkv_bias"}) {
    if (!c.attention.qkv_biased && !config[key].is_off())
      config[key].refuse_because("only attention_bias, for all four projections, is supported");
  }
  c.mlp.biased = config["mlp_bias"].boolean_or(false);
  return c;
}

ModelSpec Qwen3Config::spec() const {
  ModelSpec spec = common_spec(rope);
  spec.kv_heads = attention.kv_heads;
  for (int64_t layer = 0; layer < layers; ++layer)
    add_layer(spec, scored_mlp_kind(layer), attention.cost(width, heads), attention.taps_of());
  return spec;
}

}  // namespace farspan
