// What the DeepSeek models make of their configs. tests/python/models/test_deepseek.py checks what they
// compute.

#include <gtest/gtest.h>

#include "models/deepseek_v3.h"
#include "models/deepseek_v4.h"
#include "support/refuses.h"

namespace farspan {
namespace {

// The members of JSON objects. Of two equal keys the last counts.
constexpr const char* kDeepSeekCommon =
    R"("num_hidden_layers": 3, "hidden_size": 64, "vocab_size": 99, "num_attention_heads": 4, "q_lora_rank": 32,
       "max_position_embeddings": 1000, "n_routed_experts": 8, "num_experts_per_tok": 2,
       "moe_intermediate_size": 32, "index_n_heads": 2, "index_head_dim": 16, "index_topk": 4)";
constexpr const char* kDeepSeekV32 =
    R"("model_type": "deepseek_v32", "intermediate_size": 96, "kv_lora_rank": 32, "qk_nope_head_dim": 16,
       "qk_rope_head_dim": 8, "v_head_dim": 16, "first_k_dense_replace": 1, "n_group": 4, "topk_group": 2)";
constexpr const char* kDeepSeekV4 =
    R"("model_type": "deepseek_v4", "head_dim": 64, "sliding_window": 8, "o_groups": 2, "o_lora_rank": 16)";

Config deepseek_with(const char* model, const std::string& members, const std::string& overrides = "") {
  return Config::parse(
      std::string("{") + kDeepSeekCommon + "," + model + (members.empty() ? "" : "," + members) + "}",
      "{" + overrides + "}");
}

// Each case is some members, and what the refusal must say.
void expect_refusals(const char* model, const std::vector<std::pair<std::string, const char*>>& cases) {
  EXPECT_NO_THROW(check_supported(deepseek_with(model, "")));
  for (const auto& refused : cases) {
    const std::string& option = refused.first;
    EXPECT_TRUE(
        refuses([&] { check_supported(deepseek_with(model, option)); }, {refused.second, "config.json"}));
    EXPECT_TRUE(refuses([&] { check_supported(deepseek_with(model, "", option)); }, {refused.second}));
  }
}

std::string fp8_with(const std::string& members) {
  return R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128], )" + members +
         "}";
}

TEST(DeepSeekOptions, OfV32ThatAreNotImplementedAreRefusedByName) {
  expect_refusals(kDeepSeekV32,
                  {
                      {R"("model_type": "deepseek_v2")", "deepseek_v2"},
                      {R"("model_type": "deepseek_v3")", "index_topk"},
                      {R"("scoring_func": "softmax")", "softmax"},
                      {R"("topk_method": "group_limited_greedy")", "group_limited_greedy"},
                      {R"("moe_layer_freq": 2)", "moe_layer_freq"},
                      {R"("num_key_value_heads": 2)", "num_key_value_heads"},
                      {R"("mlp_bias": true)", "mlp_bias"},
                      {R"("sliding_window": 16)", "sliding_window"},
                      {R"("layer_types": ["indexed_attention", "linear_attention"])", "layer_types[1]"},
                      {R"("mlp_layer_types": ["dense", "sparse", "hash_moe"])", "mlp_layer_types[2]"},
                      {R"("indexer_rope_interleave": true)", "indexer_rope_interleave"},
                      {R"("index_topk_freq": 2)", "index_topk_freq"},
                      {R"("indexer_types": ["full", "shared"])", "indexer_types[1]"},
                      {R"("index_topk_pattern": "FSF")", "index_topk_pattern"},
                      {R"("swiglu_limit": 10)", "swiglu_limit"},
                      // These make no sense.
                      {R"("mlp_layer_types": ["dense"])", "mlp_layer_types"},
                      {R"("q_lora_rank": null)", "q_lora_rank"},
                      {R"("qk_rope_head_dim": 7)", "qk_rope_head_dim"},
                      {R"("index_head_dim": 4)", "index_head_dim"},
                      {R"("index_topk": 0)", "index_topk"},
                      {R"("n_group": 3)", "n_group"},
                      {R"("n_group": 8)", "n_group"},
                      {R"("topk_group": 5)", "topk_group"},
                      {R"("num_experts_per_tok": 5)", "num_experts_per_tok"},
                  });
}

TEST(DeepSeekOptions, OfV4ThatAreNotImplementedAreRefusedByName) {
  expect_refusals(
      kDeepSeekV4,
      {
          {R"("compress_ratios": [0, 4, 64])", "compress_ratios[2]"},
          {R"("compress_rates": {"compressed_sparse_attention": 3})", "compressed_sparse_attention"},
          {R"("compress_rates": {"heavily_compressed_attention": 256})", "heavily_compressed_attention"},
          {R"("layer_types": ["full_attention", "full_attention", "full_attention"])", "layer_types[0]"},
          {R"("mlp_layer_types": ["moe", "dense", "moe"])", "mlp_layer_types[1]"},
          {R"("scoring_func": "softmax")", "softmax"},
          {R"("norm_topk_prob": false)", "norm_topk_prob"},
          {R"("n_group": 2)", "n_group"},
          {R"("n_shared_experts": 2)", "n_shared_experts"},
          {R"("num_key_value_heads": 4)", "num_key_value_heads"},
          {R"("attention_bias": true)", "attention_bias"},
          {R"("rope_interleave": false)", "rope_interleave"},
          {R"("rope_parameters": {"main": {}, "compress": {"rope_type": "dynamic"}})", "dynamic"},
          {R"("hc_mult": 1000)", "hc_mult"},
          {R"("compress_rates": {"csa": 8})", "compress_rates.csa"},
          {R"("rope_scaling": {"type": "yarn", "factor": 4, "rope_theta": 77})", "rope_scaling.rope_theta"},
          {R"("rope_parameters": {"main": {}, "compress": {}, "type": "yarn", "factor": 4})",
           "rope_parameters.factor"},
          // These make no sense.
          {R"("compress_ratios": [0, 4])", "compress_ratios"},
          {R"("qk_rope_head_dim": 64)", "qk_rope_head_dim"},
          {R"("partial_rotary_factor": 0)", "partial_rotary_factor"},
          {R"("qk_rope_head_dim": 8, "partial_rotary_factor": 0.25)", "partial_rotary_factor"},
          {R"("rope_parameters": {"main": {"partial_rotary_factor": 0.125},
                              "compress": {"partial_rotary_factor": 0.25}})",
           "compress.partial_rotary_factor"},
          {R"("o_groups": 3)", "o_groups"},
          {R"("sliding_window": 0)", "sliding_window"},
          {R"("swiglu_limit": -1)", "swiglu_limit"},
          {R"("hc_sinkhorn_iters": 0)", "hc_sinkhorn_iters"},
      });
}

TEST(DeepSeekOptions, OfOtherQuantisationsAreRefusedByName) {
  EXPECT_NO_THROW(check_supported(deepseek_with(kDeepSeekV4, fp8_with(R"("scale_fmt": "ue8m0")"))));
  expect_refusals(kDeepSeekV4,
                  {
                      {fp8_with(R"("moe_quant_algo": "MXFP8", "group_size": 16)"), "MXFP8"},
                      {fp8_with(R"("fmt": "e5m2")"), "e5m2"},
                      {fp8_with(R"("activation_scheme": "static")"), "static"},
                      {fp8_with(R"("scale_fmt": "e4m3")"), "scale_fmt"},
                      {fp8_with(R"("weight_block_size": [1, 32])"), "weight_block_size"},
                      {fp8_with(R"("weight_block_size": null)"), "weight_block_size"},
                      {fp8_with(R"("kv_cache_scheme": {"num_bits": 8})"), "kv_cache_scheme"},
                      {fp8_with(R"("quant_method": "compressed-tensors")"), "compressed-tensors"},
                      {R"("expert_dtype": "int4")", "int4"},
                      {R"("quantization": {"bits": 4})", "quantization"},
                  });
}

TEST(DeepSeekOptions, ThatHaveNoEffectAreAccepted) {
  for (const std::string& option :
       {std::string(R"("sliding_window": 1000)"), fp8_with(R"("use_mxfp8": false, "ignore": ["lm_head"])")}) {
    EXPECT_NO_THROW(check_supported(deepseek_with(kDeepSeekV32, option))) << option;
  }
  EXPECT_NO_THROW(check_supported(deepseek_with(kDeepSeekV4, R"("n_group": 2, "topk_group": 2)")));
}

TEST(DeepSeekOptions, OfV4sYarnScaleByAttnFactorAlone) {
  const std::string yarn = R"("rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.5})";
  EXPECT_EQ(DeepSeekV4Config::read(deepseek_with(kDeepSeekV4, yarn)).compressed_rope.scale, 0.5);
}

TEST(DeepSeekOptions, OfV32sDenseLayersAreOverriddenInEitherSpelling) {
  const std::string listed = R"("mlp_layer_types": ["dense", "dense", "sparse"])";
  const auto second_layer = [](const std::string& members, const std::string& overrides) {
    return DeepSeekV3Config::v32(deepseek_with(kDeepSeekV32, members, overrides)).mlp_kind(1);
  };
  EXPECT_EQ(second_layer(listed, ""), MlpKind::dense);
  EXPECT_EQ(second_layer("", listed), MlpKind::dense);
  EXPECT_EQ(second_layer(listed, R"("first_k_dense_replace": 1)"), MlpKind::by_biased_score);
}

TEST(DeepSeekOptions, OutsideV4sRopeTablesMayRepeatThoseWithin) {
  const std::string tables = R"("rope_parameters": {"rope_theta": 10000, "type": "yarn", "factor": 4,
      "main": {}, "compress": {"type": "yarn", "factor": 4}})";
  EXPECT_EQ(DeepSeekV4Config::read(deepseek_with(kDeepSeekV4, tables)).compressed_rope.factor, 4);
}

TEST(DeepSeekOptions, WithinV4sRopeTablesCountForMoreThanThoseOutside) {
  const std::string tables = R"("rope_theta": 10, "compress_rope_theta": 20, "rope_parameters": {
      "main": {"rope_theta": 30, "partial_rotary_factor": 0.25},
      "compress": {"rope_theta": 40, "partial_rotary_factor": 0.25}})";
  const auto config = DeepSeekV4Config::read(deepseek_with(kDeepSeekV4, tables));
  EXPECT_EQ(config.window_rope.theta, 30);
  EXPECT_EQ(config.compressed_rope.theta, 40);
  EXPECT_EQ(config.rope_width, 16);
  const auto overridden = deepseek_with(kDeepSeekV4, tables, R"("compress_rope_theta": 50)");
  EXPECT_EQ(DeepSeekV4Config::read(overridden).compressed_rope.theta, 50);
}

}  // namespace
}  // namespace farspan
