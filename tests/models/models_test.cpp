// What a model makes of its config and weights. tests/python/models/test_oracle.py checks what it computes.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "backends/reference/reference_backend.h"
#include "core/error.h"
#include "models/qwen3.h"
#include "support/refuses.h"
#include "support/tiny_checkpoint.h"

namespace farspan {
namespace {

// `members` and `overrides` are JSON objects without their braces. Of two equal keys the last counts.
Config config_with(const std::string& members, const std::string& overrides = "") {
  return Config::parse(R"({"model_type": "qwen3", "num_hidden_layers": 2, "hidden_size": 64, "vocab_size": 99,
                           "num_attention_heads": 4, "intermediate_size": 96, "max_position_embeddings": 1000)" +
                           (members.empty() ? "" : "," + members) + "}",
                       "{" + overrides + "}");
}

RopeConfig rope_with(const std::string& members, const std::string& overrides = "") {
  return RopeConfig::read(config_with(members, overrides));
}

TEST(ModelOptions, ThatAreNotImplementedAreRefusedByName) {
  const std::string moe = R"("model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 8, )";
  const std::vector<std::pair<std::string, const char*>> cases{
      {R"("model_type": "mamba")", "\"mamba\", but that architecture is not supported; these are: llama"},
      {R"("model_type": null)", "model_type"},
      {R"("architectures": ["Qwen3ForSequenceClassification"])", "Qwen3ForSequenceClassification"},
      {R"("architectures": ["NovelForCausalLM"])", "NovelForCausalLM"},
      {R"("quantization_config": {"quant_method": "awq"})", "awq"},
      {R"("vision_config": {})", "vision_config"},
      {R"("is_causal": false)", "is_causal"},
      {R"("per_layer_config": {"1": {"head_dim": 8}})", "per_layer_config"},
      {R"("hidden_act": "gelu")", "gelu"},
      {R"("use_sliding_window": true)", "use_sliding_window"},
      {R"("model_type": "llama", "sliding_window": 16)", "sliding_window"},
      {R"("layer_types": ["full_attention", "linear_attention"])", "layer_types[1]"},
      {R"("attn_logit_softcapping": 50)", "attn_logit_softcapping"},
      {R"("dual_chunk_attention_config": {"chunk_size": 8})", "dual_chunk_attention_config"},
      {R"("rope_interleaved": true)", "rope_interleaved"},
      {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
      {R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"("rope_scaling": {"type": "dynamic", "factor": 2})", "dynamic"},
      {R"("rope_parameters": {"rope_type": "longrope"})", "longrope"},
      {R"("rope_scaling": {"rope_type": "default", "mrope_section": [2, 3]})", "mrope_section"},
      {moe + R"("shared_expert_intermediate_size": 8)", "shared_expert_intermediate_size"},
      {R"("rope_scaling": {"type": "yarn", "factor": 2, "dynamic": true})", "dynamic"},
      {R"("rope_scaling": {"type": "yarn", "factor": 2, "extrapolation_factor": 0})", "extrapolation_factor"},
      {R"("use_sliding_window": true, "sliding_window": 999, "max_window_layers": 1)", "use_sliding_window"},
      {R"("sliding_window": 16, "layer_types": ["sliding_attention"])", "layer_types[0]"},
      {moe + R"("use_sliding_window": true, "max_window_layers": 2)", "use_sliding_window"},
      {R"("model_type": "llama", "qkv_bias": true)", "qkv_bias"},
      {R"("rope_traditional": true)", "rope_traditional"},
      {R"("logit_scale": 0.5)", "logit_scale"},
      {R"("llama_4_scaling": {"beta": 0.1})", "llama_4_scaling"},
      {R"("transformers_weights": "tuned.safetensors")", "tuned.safetensors"},
      {R"("quantization_config": {"quant_method": "bitnet", "quantization_mode": "online"})", "online"},
      // These make no sense.
      {R"("rope_scaling": {"type": "yarn", "factor": 4, "attn_factor": 0.5, "attention_factor": 1})",
       "attn_factor"},
      {R"("rope_scaling": {"factor": 2})", "rope_type is missing"},
      {R"("rope_scaling": {"rope_type": "yarn"})", "rope_scaling.factor"},
      {R"("rope_scaling": {"rope_type": "linear", "factor": 0})", "rope_scaling.factor"},
      {R"("rope_scaling": {"type": "llama3", "factor": 8, "low_freq_factor": 4, "high_freq_factor": 4})",
       "high_freq_factor"},
      {R"("rope_scaling": "yarn")", "rope_scaling"},
      {R"("rope_theta": 1)", "rope_theta"},
      {R"("rms_norm_eps": -1)", "rms_norm_eps"},
      {R"("num_key_value_heads": 3)", "num_key_value_heads"},
      {R"("head_dim": 15)", "head_dim"},
      {moe + R"("num_experts_per_tok": 5)", "num_experts_per_tok"},
  };
  for (const auto& refused : cases) {
    const std::string& option = refused.first;
    EXPECT_TRUE(refuses([&] { check_supported(config_with(option)); }, {refused.second, "config.json"}));
    EXPECT_TRUE(refuses([&] { check_supported(config_with("", option)); }, {refused.second, "hf_overrides"}));
  }
}

TEST(ModelOptions, ThatAreOffAreAccepted) {
  EXPECT_NO_THROW(check_supported(config_with(
      R"("sliding_window": 4096, "use_sliding_window": false, "rope_scaling": null, "quantization_config": null,
         "partial_rotary_factor": 1.0, "architectures": ["Qwen3ForCausalLM"], "_name_or_path": "")")));
  EXPECT_NO_THROW(
      check_supported(config_with(R"("use_sliding_window": true)", R"("use_sliding_window": false)")));
}

TEST(ModelOptions, ThatHaveNoEffectAreAccepted) {
  for (const char* option : {
           R"("use_sliding_window": true, "sliding_window": null)",
           R"("use_sliding_window": true, "sliding_window": 1000)",
           R"("use_sliding_window": true, "sliding_window": 16, "max_window_layers": 2)",
           R"("use_sliding_window": true, "layer_types": ["full_attention", "full_attention"])",
           R"("sliding_window": 1000, "layer_types": ["full_attention", "sliding_attention"])",
           R"("model_type": "llama", "sliding_window": 1000, "bias": false)",
           R"("model_type": "llama", "sliding_window": -1, "architectures": ["LLaMAForCausalLM"])",
           R"("architectures": ["FSDPQwen3ForCausalLM"])",
           R"("attn_logit_softcapping": 0.0, "dual_chunk_attention_config": {}, "logit_scale": 1.0)",
           R"("quantization_config": {}, "attention_bias": 0)",
           R"("rope_scaling": {"factor": 1.0})",
           R"("rope_scaling": {"type": "yarn", "factor": 2, "extrapolation_factor": 1, "dynamic": false})",
           R"("rope_scaling": {"type": "default", "attn_factor": 2, "short_factor": [1, 2]})",
       }) {
    EXPECT_NO_THROW(check_supported(config_with(option))) << option;
  }
}

TEST(Rope, MultipliesYarnsScaleByAttnFactor) {
  const auto yarn = [](const std::string& options) {
    return rope_with(R"("rope_scaling": {"type": "yarn", "factor": 4, )" + options + "}");
  };
  EXPECT_FLOAT_EQ(yarn(R"("attn_factor": 0.8782488562869419)").scale, 1);
  EXPECT_FLOAT_EQ(yarn(R"("attn_factor": 0.5, "mscale": 2, "mscale_all_dim": 2)").scale, 0.5);
  EXPECT_FLOAT_EQ(yarn(R"("attn_factor": 0.878, "attention_factor": 1)").scale, 1);
}

TEST(Rope, HasTheSameFrequenciesInEverySpelling) {
  const std::string yarn = R"("factor": 4, "original_max_position_embeddings": 500)";
  const std::string old_yarn = R"("rope_scaling": {"type": "yarn", )" + yarn + "}";
  const std::string new_plain = R"("rope_parameters": {"rope_type": "default", "rope_theta": 1e6})";
  const std::string new_yarn = R"("rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, )" + yarn + "}";

  const std::vector<float> plain = rope_with(R"("rope_theta": 1000000)").frequencies(12);
  for (int pair = 0; pair < 6; ++pair) EXPECT_NEAR(plain[pair] * std::pow(10, pair), 1, 1e-6);
  EXPECT_EQ(rope_with(new_plain).frequencies(12), plain);
  EXPECT_EQ(rope_with(new_yarn, R"("rope_scaling": null)").frequencies(12), plain);
  EXPECT_EQ(rope_with(R"("rope_parameters": {"rope_theta": 5})", R"("rope_theta": 1e6)").frequencies(12),
            plain);

  const std::vector<float> scaled = rope_with(new_yarn).frequencies(12);
  EXPECT_EQ(scaled.front(), plain.front());
  EXPECT_EQ(scaled.back(), plain.back() / 4);
  EXPECT_EQ(rope_with(R"("rope_theta": 1e6, )" + old_yarn).frequencies(12), scaled);
  EXPECT_EQ(rope_with(new_plain, old_yarn).frequencies(12), scaled);
  EXPECT_EQ(rope_with(R"("rope_scaling": null)", new_yarn).frequencies(12), scaled);
  EXPECT_EQ(rope_with(R"("original_max_position_embeddings": 50)", new_yarn).frequencies(12), scaled);
}

TEST(Rope, SetsTheModelsLength) {
  const auto length = [](const std::string& options) {
    return rope_with(R"("rope_scaling": {)" + options + "}").max_positions;
  };
  EXPECT_EQ(length(""), 1000);
  EXPECT_EQ(length(R"("type": "linear", "factor": 2)"), 2000);
  EXPECT_EQ(length(R"("type": "yarn", "factor": 4)"), 4000);
  EXPECT_EQ(length(R"("type": "yarn", "factor": 4, "original_max_position_embeddings": 800)"), 3200);
  EXPECT_EQ(length(R"("type": "yarn", "factor": 1e18)"), std::numeric_limits<int32_t>::max());
  EXPECT_EQ(length(R"("type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4)"), 1000);
}

TEST(Loading, NamesTheTensorThatDisagreesWithTheConfig) {
  const TinyCheckpoint folder({.experts = 4});
  const Checkpoint checkpoint(folder.path());
  const auto backend = make_reference_backend();
  const auto load = [&](const char* overrides) {
    return load_model(Config::load(folder.path(), overrides), checkpoint, *backend);
  };
  EXPECT_EQ(load(R"({"head_dim": null})")->spec().tracks.at(1).key_width, 16);
  EXPECT_TRUE(refuses([&] { load(R"({"head_dim": 12})"); }, {"0.self_attn.q_proj", "[64, 48]", "[48, 48]"}));
  EXPECT_TRUE(refuses([&] { load(R"({"head_dim": null, "num_attention_heads": 6})"); }, {"head_dim"}));
  EXPECT_TRUE(refuses([&] { load(R"({"attention_bias": true})"); }, {"q_proj.bias is missing"}));
  EXPECT_TRUE(refuses([&] { load(R"({"mlp_only_layers": [1]})"); }, {"1.mlp.gate_proj.weight is missing"}));
  // A huge count must fail before anything of that size is made.
  EXPECT_TRUE(refuses([&] { load(R"({"num_hidden_layers": 16777216})"); }, {"model.layers.2.", "missing"}));
  EXPECT_TRUE(refuses([&] { load(R"({"num_experts": 16777216})"); }, {"mlp.gate.weight", "16777216"}));
  EXPECT_TRUE(refuses([&] { load(R"({"vocab_size": 16777216})"); }, {"embed_tokens", "16777216"}));
}

}  // namespace
}  // namespace farspan
