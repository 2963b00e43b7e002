#include <array>
#include <bit>
#include <optional>

#include "core/error.h"
#include "models/deepseek_v4.h"

namespace farspan {
namespace {

using AttentionKind = DeepSeekV4Config::AttentionKind;

constexpr int64_t kMaxLayers = kMaxJsonItems;

int64_t read_ratio(const Json& value, int64_t fallback) {
  const int64_t ratio = value ? value.integer(1, Config::kMaxSize) : fallback;
  if (ratio > kMaxRatio || !std::has_single_bit(static_cast<uint64_t>(ratio))) {
    value.refuse_because(text("only powers of two up to {} are supported", kMaxRatio));
  }
  return ratio;
}

AttentionKind read_attention_kind(const Json& item, bool is_ratio) {
  if (!is_ratio) {
    return static_cast<AttentionKind>(choice_of(
        item, {"sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"}));
  }
  const double ratio = item.number();
  if (ratio != 0 && ratio != 4 && ratio != 128) {
    item.refuse_because("only 0, 4 or 128 is supported; for other ratios use layer_types and compress_rates");
  }
  return ratio == 0 ? AttentionKind::window : ratio == 4 ? AttentionKind::sparse : AttentionKind::heavy;
}

std::vector<DeepSeekV4Config::Layer> read_layer_kinds(const Config& config) {
  const int64_t layers = config["num_hidden_layers"].integer(1, kMaxLayers);
  const Json rates = config["compress_rates"];
  for (const std::string& kind : rates.keys()) {
    if (kind != "compressed_sparse_attention" && kind != "heavily_compressed_attention" && rates[kind])
      rates[kind].refuse_because(
          "only compressed_sparse_attention and heavily_compressed_attention have a rate");
  }
  const std::array<int64_t, 3> ratios{
      0, read_ratio(config.any_of({"compress_rate_csa", "compress_rates.compressed_sparse_attention"}), 4),
      read_ratio(config.any_of({"compress_rate_hca", "compress_rates.heavily_compressed_attention"}), 128)};
  const std::vector<Json> kinds = items_by_layer(config.any_of({"layer_types", "compress_ratios"}), layers);
  const Json routers = config.any_of({"mlp_layer_types", "num_hash_layers"});
  const std::vector<Json> mlps = routers.is_list() ? items_by_layer(routers, layers) : std::vector<Json>();
  const int64_t hash_layers = routers && mlps.empty() ? routers.integer(0, Config::kMaxSize) : 3;

  std::vector<DeepSeekV4Config::Layer> layer_kinds;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const AttentionKind by_default =
        layer > 1 && layer % 2 == 1 ? AttentionKind::sparse : AttentionKind::heavy;
    const AttentionKind attention =
        kinds.empty() ? by_default : read_attention_kind(kinds[layer], kinds[layer].is_number());
    const bool hashed = mlps.empty() ? layer < hash_layers : choice_of(mlps[layer], {"moe", "hash_moe"}) == 1;
    layer_kinds.push_back({attention, ratios[static_cast<size_t>(attention)],
                           hashed ? MlpKind::by_token : MlpKind::by_biased_score});
  }
  return layer_kinds;
}

// A config may give the RoPE width in several places, and they must agree.
int64_t read_rope_width(const Config& config, const Json& options, int64_t head_width) {
  const Json stated = config["qk_rope_head_dim"];
  int64_t width = config.size_or("qk_rope_head_dim", 0);
  std::optional<Json> source = stated ? std::optional(stated) : std::nullopt;
  for (const Json& fraction :
       {config["partial_rotary_factor"], options["partial_rotary_factor"],
        options["main"]["partial_rotary_factor"], options["compress"]["partial_rotary_factor"]}) {
    if (!fraction) continue;
    const auto channels =
        static_cast<int64_t>(static_cast<double>(head_width) * number_within(fraction, 0, 0, 1) + 1e-3);
    if (source && channels != width) {
      fraction.refuse_because(
          text("qk_rope_head_dim or another partial_rotary_factor gives RoPE {} channels, not {}", width,
               channels));
    }
    if (!source) source = fraction;
    width = channels;
  }
  if (!source) width = head_width / 8;
  if (width == 0 || width >= head_width || width % 2 != 0) {
    source.value_or(stated).refuse_because(
        text("RoPE must take an even number of a head's {} channels, and leave some", head_width));
  }
  return width;
}

// These have no effect outside the tables main and compress, so they may only repeat the settings that do.
void refuse_idle_rope_options(const Json& options, const DeepSeekV4Config& c) {
  const Json theta = options["rope_theta"];
  if (theta && theta.number() != c.window_rope.theta && theta.number() != c.compressed_rope.theta)
    theta.refuse_because("this model takes its two bases from rope_theta and compress_rope_theta");
  const Json factor = options["factor"];
  if (factor && options["compress"] && factor.number() != c.compressed_rope.factor)
    factor.refuse_because("scaling belongs in the table compress");
}

void read_rope(const Config& config, DeepSeekV4Config& c) {
  if (!config["rope_interleave"].boolean_or(true))
    config["rope_interleave"].refuse_because("this model's RoPE is interleaved");
  const Json options = RopeConfig::options_of(config);
  const Json window_theta =
      config.any_of({"rope_scaling.main.rope_theta", "rope_parameters.main.rope_theta", "rope_theta"});
  const Json compressed_theta = config.any_of(
      {"rope_scaling.compress.rope_theta", "rope_parameters.compress.rope_theta", "compress_rope_theta"});
  const bool nested = options["main"] && options["compress"];
  c.window_rope = RopeConfig::read(config, options["main"], window_theta, 1e4);
  c.compressed_rope =
      RopeConfig::read(config, nested ? options["compress"] : options, compressed_theta, 1.6e5);
  if (!nested && !options["attention_factor"]) c.compressed_rope.scale = c.compressed_rope.attn_factor;
  refuse_idle_rope_options(options, c);
  c.rope_width = read_rope_width(config, options, c.head_width);
}

void read_experts(const Config& config, DeepSeekV4Config& c) {
  c.read_deepseek_experts(config, 1.5);
  expect_setting(config["n_shared_experts"], 1);
  // Groups have no effect if all of them are kept.
  if (config["n_group"].dump() != config["topk_group"].dump()) expect_setting(config["n_group"], 1);
  if (!c.router.renormalize)
    config["norm_topk_prob"].refuse_because("this model always normalises its routing weights");
  const bool sigmoid =
      config["scoring_func"] && choice_of(config["scoring_func"], {"sqrtsoftplus", "sigmoid"}) == 1;
  c.router.affinity = sigmoid ? Affinity::sigmoid : Affinity::sqrt_softplus;
  // As in DeepSeek's code, zero stands for no limit.
  if (const float limit = number_within(config["swiglu_limit"], 10, 0, 1e30); limit > 0)
    c.expert.limit = c.shared_expert.limit = limit;
  c.shared_expert.biased = config["mlp_bias"].boolean_or(false);
}

}  // namespace

DeepSeekV4Config DeepSeekV4Config::read(const Config& config) {
  DeepSeekV4Config c;
  c.read_common(config);
  expect_setting(config["num_key_value_heads"], 1);
  if (config["attention_bias"].boolean_or(false))
    config["attention_bias"].refuse_because("biases in attention are not supported");
  c.layer_kinds = read_layer_kinds(config);
  c.query_rank = config.size("q_lora_rank");
  c.head_width = config.size("head_dim");
  read_rope(config, c);
  c.window = config.size("sliding_window");
  c.output_groups = config.size("o_groups");
  if (c.heads * c.head_width % c.output_groups != 0)
    config["o_groups"].refuse_as_not("a divisor of the width of all heads together");
  c.output_rank = config.size("o_lora_rank");
  c.indexer = IndexerShape::read(config, c.rope_width);
  c.streams = {.streams = config["hc_mult"] ? config["hc_mult"].integer(1, kMaxStreams) : 4,
               .rounds = config["hc_sinkhorn_iters"] ? config["hc_sinkhorn_iters"].integer(1, 10000) : 20,
               .eps = number_within(config["hc_eps"], 1e-6, 0, 1)};
  read_experts(config, c);
  return c;
}

AttentionCost DeepSeekV4Config::attention_cost(const Layer& layer) const {
  const int64_t queries = heads * head_width;
  const int64_t index_queries = indexer.heads * indexer.width;
  const int64_t between = output_groups * output_rank;
  const auto per_entry = static_cast<double>(2 * queries);
  AttentionCost cost{
      .weights = query_rank * (width + queries) + width * (head_width + between) + queries * output_rank,
      .products = per_entry * static_cast<double>(window),
      .values = (2 * streams.streams + 3) * width + 3 * queries + 2 * query_rank + 8 * head_width + between};
  if (layer.attention == AttentionKind::heavy) {
    cost.weights += 2 * width * head_width;
    cost.products_per_key = per_entry / static_cast<double>(layer.ratio);
  } else if (layer.attention == AttentionKind::sparse) {
    cost.weights += 4 * width * (head_width + indexer.width) + query_rank * index_queries;
    cost.products += per_entry * static_cast<double>(indexer.top_k);
    cost.products_per_key = static_cast<double>(index_queries) / static_cast<double>(layer.ratio);
    cost.values += index_queries + 2 * indexer.top_k;
  }
  return cost;
}

ModelSpec DeepSeekV4Config::spec() const {
  ModelSpec spec = common_spec(compressed_rope);
  for (const Layer& layer : layer_kinds) {
    std::vector<TapSpec> taps{
        {"q_normed", {Split::own_heads}}, {"q_roped", {Split::own_heads}}, {"window_entry"}};
    if (layer.attention != AttentionKind::window) taps.push_back({"compressed"});
    if (layer.attention == AttentionKind::sparse)
      taps.insert(taps.end(), {{"index_q"}, {"index_k"}, {"topk"}});
    add_layer(spec, layer.mlp, attention_cost(layer), taps);
  }
  return spec;
}

}  // namespace farspan
