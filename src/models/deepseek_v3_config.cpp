#include "core/error.h"
#include "models/deepseek_v3.h"

namespace farspan {
namespace {

void read_router(const Config& config, DeepSeekV3Config& c) {
  c.read_deepseek_experts(config, 2.5);
  if (config["scoring_func"]) choice_of(config["scoring_func"], {"sigmoid"});
  c.router.affinity = Affinity::sigmoid;
  const int64_t groups = c.router.groups = config.size("n_group");
  if (c.experts % groups != 0 || (groups > 1 && c.experts / groups < 2)) {
    config["n_group"].refuse_as_not(
        text("a divisor of the {} experts that leaves two in each group", c.experts));
  }
  c.router.kept_groups = config["topk_group"].integer(1, groups);
  config["num_experts_per_tok"].integer(1, c.router.kept_groups * (c.experts / groups));
}

void read_mlp_kinds(const Config& config, DeepSeekV3Config& c) {
  const Json kinds = config.any_of({"mlp_layer_types", "first_k_dense_replace"});
  if (!kinds.is_list()) {
    c.dense_layers = (kinds ? kinds : config["first_k_dense_replace"]).integer(0, Config::kMaxSize);
    return;
  }
  for (const Json& type : items_by_layer(kinds, c.layers)) {
    c.mlp_kinds.push_back(choice_of(type, {"dense", "sparse"}) == 0 ? MlpKind::dense
                                                                    : MlpKind::by_biased_score);
  }
}

DeepSeekV3Config read_latent_model(const Config& config, std::string_view layer_type) {
  DeepSeekV3Config c;
  c.read_common(config);
  for (const Json& type : config["layer_types"].items()) {
    // transformers has had two names for V3.2's.
    if (type.string() != "deepseek_sparse_attention" || layer_type == "full_attention")
      choice_of(type, {layer_type});
  }
  if (config["mlp_bias"].boolean_or(false))
    config["mlp_bias"].refuse_because("biases in the MLPs are not supported");
  expect_setting(config["swiglu_limit"], 0);
  expect_setting(config["num_key_value_heads"], c.heads);

  c.rope = RopeConfig::read(config);
  if (config["use_sliding_window"].boolean_or(true) && hides_keys(config["sliding_window"], c.rope))
    config["sliding_window"].refuse_because("a sliding window is not supported");
  if (!config["rope_interleave"].boolean_or(true)) c.rotation = Rotation::half_split;
  c.query_rank = config.size_or("q_lora_rank", 0);
  c.latent_width = config.size("kv_lora_rank");
  c.nope_width = config.size("qk_nope_head_dim");
  c.rope_width = config.size("qk_rope_head_dim");
  if (c.rope_width % 2 != 0) config["qk_rope_head_dim"].refuse_as_not("even, for RoPE");
  c.value_width = config.size("v_head_dim");
  c.biased = config["attention_bias"].boolean_or(false);

  c.mlp = {.width = c.width, .inner = config.size("intermediate_size")};
  read_mlp_kinds(config, c);
  read_router(config, c);
  return c;
}

}  // namespace

DeepSeekV3Config DeepSeekV3Config::v3(const Config& config) {
  if (!config["index_topk"].is_off())
    config["index_topk"].refuse_because("model_type deepseek_v3 has no indexer; deepseek_v32 has");
  return read_latent_model(config, "full_attention");
}

DeepSeekV3Config DeepSeekV3Config::v32(const Config& config) {
  DeepSeekV3Config c = read_latent_model(config, "indexed_attention");
  c.query_rank = config.size("q_lora_rank");
  c.indexer = IndexerShape::read(config, c.rope_width);
  if (config["indexer_rope_interleave"].boolean_or(false)) {
    config["indexer_rope_interleave"].refuse_because("the indexer's RoPE is half-split");
  }
  return c;
}

MlpKind DeepSeekV3Config::mlp_kind(int64_t layer) const {
  if (!mlp_kinds.empty()) return mlp_kinds[layer];
  return layer < dense_layers ? MlpKind::dense : MlpKind::by_biased_score;
}

AttentionCost DeepSeekV3Config::attention_cost() const {
  const int64_t queries = heads * (nope_width + rope_width);
  const int64_t row = latent_width + rope_width;
  const auto per_key = static_cast<double>(heads * (row + latent_width));
  AttentionCost cost{
      .weights = (query_rank > 0 ? query_rank * (width + queries) : width * queries) + width * row +
                 heads * (latent_width * (nope_width + value_width) + value_width * width),
      .products_per_key = per_key,
      .values = 2 * (width + query_rank + row) + queries + heads * (row + 2 * latent_width + value_width)};
  if (indexer) {
    const int64_t index_queries = indexer->heads * indexer->width;
    cost.weights += query_rank * index_queries + width * (indexer->width + indexer->heads);
    cost.products = per_key * static_cast<double>(indexer->top_k);
    cost.products_per_key = static_cast<double>(index_queries);
    cost.values += index_queries + 2 * indexer->top_k;
  }
  return cost;
}

ModelSpec DeepSeekV3Config::spec() const {
  std::vector<TapSpec> taps{{"q_normed", {Split::own_heads}}, {"q_roped", {Split::own_heads}}, {"latent"}};
  if (indexer) taps.insert(taps.end(), {{"index_q"}, {"index_k"}, {"topk"}});
  ModelSpec spec = common_spec(rope);
  for (int64_t layer = 0; layer < layers; ++layer) add_layer(spec, mlp_kind(layer), attention_cost(), taps);
  return spec;
}

}  // namespace farspan
