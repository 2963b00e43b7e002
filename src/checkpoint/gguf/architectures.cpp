#include "checkpoint/gguf/architectures.h"

#include <algorithm>
#include <array>

#include "core/error.h"
#include "core/text.h"

namespace farspan {
namespace {

constexpr auto kCommonKeys = std::to_array<GgufKeyRule>({
    {"context_length", "max_position_embeddings"},
    {"embedding_length", "hidden_size"},
    {"feed_forward_length", "intermediate_size"},
    {"attention.head_count", "num_attention_heads"},
    {"attention.layer_norm_rms_epsilon", "rms_norm_eps"},
    {"attention.causal", "is_causal"},
    {"attention.sliding_window", "sliding_window"},
    {"rope.freq_base", "rope_theta", "10000.0"},
    {"hidden_activation", "hidden_act"},
    {"vocab_size"},  // the embedding decides
    // Converters have written these for models that have no use for them.
    {"attention.layer_norm_epsilon"},
    {"rope.scaling.finetuned"},
    {"tensor_data_layout"},
    {"use_parallel_residual"},
});

constexpr auto kQwenExpertKeys = std::to_array<GgufKeyRule>({
    {"feed_forward_length", "intermediate_size", "1"},  // no layer is dense, so any width serves
    {"expert_count", "num_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_feed_forward_length", "shared_expert_intermediate_size"},
    {"norm_top_k_prob", "norm_topk_prob", "true"},  // only Ollama writes it
});

constexpr auto kHybridKeys = std::to_array<GgufKeyRule>({
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    // The tensors tell which layers have linear attention.
    {"attention.recurrent_layers"},
    {"full_attention_interval"},
});

// Ollama keeps a vision tower in the model's file, and the head for drafts in a form of its own. The sections
// of RoPE deal its pairs to the axes of an image.
constexpr auto kBesideText = std::to_array<std::string_view>(
    {"v.", "mm.", "mtp.", "vision", "image_token_id", "rope.dimension_sections", "rope.mrope_", "mrope_"});

constexpr auto kDeepSeekKeys = std::to_array<GgufKeyRule>({
    {"attention.q_lora_rank", "q_lora_rank", "null"},
    {"rope.dimension_count", "qk_rope_head_dim"},
    {"expert_count", "n_routed_experts"},
    {"expert_used_count", "num_experts_per_tok"},
    {"expert_feed_forward_length", "moe_intermediate_size"},
    {"expert_shared_count", "n_shared_experts"},
    {"expert_group_count", "n_group", "1"},
    {"expert_group_used_count", "topk_group", "1"},
    {"expert_weights_scale", "routed_scaling_factor", "1.0"},
    {"expert_weights_norm", "norm_topk_prob", "false"},
});

constexpr auto kLatentKeys = std::to_array<GgufKeyRule>({
    {"attention.kv_lora_rank", "kv_lora_rank"},
    {"leading_dense_block_count", "first_k_dense_replace", "0"},
    {"attention.head_count_kv"},  // 1 for the absorbed form, and else the number of heads
});

constexpr auto kIndexerKeys = std::to_array<GgufKeyRule>({
    {"attention.indexer.head_count", "index_n_heads"},
    {"attention.indexer.key_length", "index_head_dim"},
    {"attention.indexer.top_k", "index_topk"},
});

constexpr auto kV4Keys = std::to_array<GgufKeyRule>({
    {"attention.head_count_kv", "num_key_value_heads"},
    {"attention.key_length", "head_dim"},
    {"attention.output_group_count", "o_groups"},
    {"attention.output_lora_rank", "o_lora_rank"},
    {"attention.compress_rope_freq_base", "compress_rope_theta"},
    {"hyper_connection.count", "hc_mult"},
    {"hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"},
    {"hyper_connection.epsilon", "hc_eps"},
    {"hash_layer_count", "num_hash_layers", "0"},
    {"swiglu_clamp_exp", "swiglu_limit", "0"},
    {"embedding_length_out"},  // the width of all streams
});

using enum GgufRows;

constexpr auto kVocabulary = std::to_array<GgufTensorRule>({
    {"token_embd.weight", "model.embed_tokens.weight"},
    {"output_norm.weight", "model.norm.weight"},
    {"output.weight", "lm_head.weight"},
    {"rope_freqs.weight"},  // it goes into the config
});

constexpr auto kNorms = std::to_array<GgufTensorRule>({
    {"attn_norm.weight", "input_layernorm.weight"},
    {"ffn_norm.weight", "post_attention_layernorm.weight"},
});

constexpr auto kGroupedAttention = std::to_array<GgufTensorRule>({
    {"attn_q.weight", "self_attn.q_proj.weight"},
    {"attn_k.weight", "self_attn.k_proj.weight"},
    {"attn_v.weight", "self_attn.v_proj.weight"},
    {"attn_qkv.weight", "self_attn.q_proj.weight", queries},
    {"attn_qkv.weight", "self_attn.k_proj.weight", keys},
    {"attn_qkv.weight", "self_attn.v_proj.weight", values},
    {"attn_q.bias", "self_attn.q_proj.bias"},
    {"attn_k.bias", "self_attn.k_proj.bias"},
    {"attn_v.bias", "self_attn.v_proj.bias"},
    {"attn_qkv.bias", "self_attn.q_proj.bias", queries},
    {"attn_qkv.bias", "self_attn.k_proj.bias", keys},
    {"attn_qkv.bias", "self_attn.v_proj.bias", values},
    {"attn_output.weight", "self_attn.o_proj.weight"},
});

constexpr auto kOutputBias = std::to_array<GgufTensorRule>({{"attn_output.bias", "self_attn.o_proj.bias"}});

constexpr auto kHeadNorms = std::to_array<GgufTensorRule>({
    {"attn_q_norm.weight", "self_attn.q_norm.weight"},
    {"attn_k_norm.weight", "self_attn.k_norm.weight"},
});

constexpr auto kMlp = std::to_array<GgufTensorRule>({
    {"ffn_gate.weight", "mlp.gate_proj.weight"},
    {"ffn_up.weight", "mlp.up_proj.weight"},
    {"ffn_down.weight", "mlp.down_proj.weight"},
});

constexpr auto kMlpBiases = std::to_array<GgufTensorRule>({
    {"ffn_gate.bias", "mlp.gate_proj.bias"},
    {"ffn_up.bias", "mlp.up_proj.bias"},
    {"ffn_down.bias", "mlp.down_proj.bias"},
});

constexpr auto kExperts = std::to_array<GgufTensorRule>({
    {"ffn_gate_inp.weight", "mlp.gate.weight"},
    {"ffn_gate_exps.weight", "mlp.experts.*.gate_proj.weight"},
    {"ffn_up_exps.weight", "mlp.experts.*.up_proj.weight"},
    {"ffn_gate_up_exps.weight", "mlp.experts.*.gate_proj.weight", first_half},
    {"ffn_gate_up_exps.weight", "mlp.experts.*.up_proj.weight", second_half},
    {"ffn_down_exps.weight", "mlp.experts.*.down_proj.weight"},
});

constexpr auto kDeepSeekExperts = std::to_array<GgufTensorRule>({
    {"exp_probs_b.bias", "mlp.gate.e_score_correction_bias"},
    {"ffn_gate_shexp.weight", "mlp.shared_experts.gate_proj.weight"},
    {"ffn_up_shexp.weight", "mlp.shared_experts.up_proj.weight"},
    {"ffn_down_shexp.weight", "mlp.shared_experts.down_proj.weight"},
});

constexpr auto kHybridNorms = std::to_array<GgufTensorRule>({
    {"attn_norm.weight", "input_layernorm.weight"},
    {"post_attention_norm.weight", "post_attention_layernorm.weight"},
});

constexpr auto kGatedExpert = std::to_array<GgufTensorRule>({
    {"ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight"},
    {"ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"},
    {"ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"},
    {"ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"},
});

constexpr auto kDeltaNet = std::to_array<GgufTensorRule>({
    {"attn_qkv.weight", "linear_attn.in_proj_qkv.weight"},
    {"attn_gate.weight", "linear_attn.in_proj_z.weight"},
    {"attn_qkv_gate.weight", "linear_attn.in_proj_qkv.weight", convolved},
    {"attn_qkv_gate.weight", "linear_attn.in_proj_z.weight", gates},
    {"ssm_conv1d.weight", "linear_attn.conv1d.weight"},
    {"ssm_a", "linear_attn.A_log"},
    {"ssm_dt.bias", "linear_attn.dt_bias"},
    {"ssm_dt", "linear_attn.dt_bias"},  // as Ollama names it
    {"ssm_norm.weight", "linear_attn.norm.weight"},
    {"ssm_out.weight", "linear_attn.out_proj.weight"},
});

constexpr auto kDeltaNetGates = std::to_array<GgufTensorRule>({
    {"ssm_beta.weight", "linear_attn.in_proj_b.weight"},
    {"ssm_alpha.weight", "linear_attn.in_proj_a.weight"},
    {"ssm_beta_alpha.weight", "linear_attn.in_proj_b.weight", first_half},
    {"ssm_beta_alpha.weight", "linear_attn.in_proj_a.weight", second_half},
});

// These are grouped by key head, as in Qwen3-Next's safetensors. Only older files have ssm_in.
constexpr auto kGroupedDeltaNet = std::to_array<GgufTensorRule>({
    {"ssm_in.weight", "linear_attn.in_proj_qkvz.weight"},
    {"ssm_ba.weight", "linear_attn.in_proj_ba.weight"},
});

constexpr auto kQwenDraftTensors = std::to_array<GgufTensorRule>({
    {"nextn.eh_proj.weight", "fc.weight"},
    {"nextn.enorm.weight", "pre_fc_norm_embedding.weight"},
    {"nextn.hnorm.weight", "pre_fc_norm_hidden.weight"},
    {"nextn.shared_head_norm.weight", "norm.weight"},
});
constexpr GgufDraftHead kQwenDraftHead{kQwenDraftTensors, "mtp.", "mtp.layers.0."};

constexpr auto kDeepSeekDraftTensors = std::to_array<GgufTensorRule>({
    {"nextn.eh_proj.weight", "eh_proj.weight"},
    {"nextn.enorm.weight", "enorm.weight"},
    {"nextn.hnorm.weight", "hnorm.weight"},
    {"nextn.shared_head_norm.weight", "shared_head.norm.weight"},
});

// Older files have attn_kv_b, and newer ones its two halves.
constexpr auto kLatentAttention = std::to_array<GgufTensorRule>({
    {"attn_q.weight", "self_attn.q_proj.weight"},
    {"attn_q_a.weight", "self_attn.q_a_proj.weight"},
    {"attn_q_a_norm.weight", "self_attn.q_a_layernorm.weight"},
    {"attn_q_b.weight", "self_attn.q_b_proj.weight"},
    {"attn_kv_a_mqa.weight", "self_attn.kv_a_proj_with_mqa.weight"},
    {"attn_kv_a_norm.weight", "self_attn.kv_a_layernorm.weight"},
    {"attn_kv_b.weight", "self_attn.kv_b_proj.weight"},
    {"attn_k_b.weight", "self_attn.k_b_proj.weight"},
    {"attn_v_b.weight", "self_attn.v_b_proj.weight"},
    {"attn_output.weight", "self_attn.o_proj.weight"},
});

constexpr auto kIndexer = std::to_array<GgufTensorRule>({
    {"indexer.attn_q_b.weight", "self_attn.indexer.wq_b.weight"},
    {"indexer.attn_k.weight", "self_attn.indexer.wk.weight"},
    {"indexer.k_norm.weight", "self_attn.indexer.k_norm.weight"},
    {"indexer.k_norm.bias", "self_attn.indexer.k_norm.bias"},
    {"indexer.proj.weight", "self_attn.indexer.weights_proj.weight"},
});

constexpr auto kV4Head = std::to_array<GgufTensorRule>({
    {"output_hc_fn.weight", "model.hc_head.hc_fn"},
    {"output_hc_base.weight", "model.hc_head.hc_base"},
    {"output_hc_scale.weight", "model.hc_head.hc_scale"},
});

constexpr auto kV4Layer = std::to_array<GgufTensorRule>({
    {"hc_attn_fn.weight", "attn_hc.fn"},
    {"hc_attn_base.weight", "attn_hc.base"},
    {"hc_attn_scale.weight", "attn_hc.scale"},
    {"hc_ffn_fn.weight", "ffn_hc.fn"},
    {"hc_ffn_base.weight", "ffn_hc.base"},
    {"hc_ffn_scale.weight", "ffn_hc.scale"},
    {"attn_sinks.weight", "self_attn.sinks"},
    {"attn_q_a.weight", "self_attn.q_a_proj.weight"},
    {"attn_q_a_norm.weight", "self_attn.q_a_norm.weight"},
    {"attn_q_b.weight", "self_attn.q_b_proj.weight"},
    {"attn_kv.weight", "self_attn.kv_proj.weight"},
    {"attn_kv_a_norm.weight", "self_attn.kv_norm.weight"},
    {"attn_output_a.weight", "self_attn.o_a_proj.weight"},
    {"attn_output_b.weight", "self_attn.o_b_proj.weight"},
    {"attn_compressor_kv.weight", "self_attn.compressor.kv_proj.weight"},
    {"attn_compressor_gate.weight", "self_attn.compressor.gate_proj.weight"},
    {"attn_compressor_ape.weight", "self_attn.compressor.position_bias"},
    {"attn_compressor_norm.weight", "self_attn.compressor.kv_norm.weight"},
    {"indexer.attn_q_b.weight", "self_attn.compressor.indexer.q_b_proj.weight"},
    {"indexer.proj.weight", "self_attn.compressor.indexer.scorer.weights_proj.weight"},
    {"indexer_compressor_kv.weight", "self_attn.compressor.indexer.kv_proj.weight"},
    {"indexer_compressor_gate.weight", "self_attn.compressor.indexer.gate_proj.weight"},
    {"indexer_compressor_ape.weight", "self_attn.compressor.indexer.position_bias"},
    {"indexer_compressor_norm.weight", "self_attn.compressor.indexer.kv_norm.weight"},
    {"ffn_gate_tid2eid.weight", "mlp.gate.tid2eid"},
    {"exp_probs_b_vl.bias"},  // it routes the tokens of images
});

constexpr auto kLlamaEdits = std::to_array<GgufEdit>({
    {"self_attn.q_proj.", GgufOrder::rope_pairs},
    {"self_attn.k_proj.", GgufOrder::rope_pairs},
});

constexpr GgufEdit plus_one(std::string_view norm) {
  return {.name = norm, .values = GgufEdit::Values::plus_one};
}

constexpr auto kHybridEdits = std::to_array<GgufEdit>({
    plus_one("model.norm."),
    plus_one("input_layernorm."),
    plus_one("post_attention_layernorm."),
    plus_one("self_attn.q_norm."),
    plus_one("self_attn.k_norm."),
    plus_one("pre_fc_norm_"),  // these two are the draft head's
    plus_one("norm."),
    {"linear_attn.in_proj_qkv.", GgufOrder::tiled_channels},
    {"linear_attn.in_proj_z.", GgufOrder::tiled_channels},
    {"linear_attn.in_proj_b.", GgufOrder::tiled_heads},
    {"linear_attn.in_proj_a.", GgufOrder::tiled_heads},
    {"linear_attn.dt_bias", GgufOrder::tiled_heads},
    {.name = "linear_attn.A_log", .rows = GgufOrder::tiled_heads, .values = GgufEdit::Values::negated_exp},
    {.name = "linear_attn.conv1d.",
     .rows = GgufOrder::tiled_channels,
     .squeezed = GgufEdit::Squeezed::second},
    {.name = "linear_attn.out_proj.", .columns = GgufOrder::tiled_channels},
    {.name = "mlp.shared_expert_gate.", .squeezed = GgufEdit::Squeezed::first},
});

const std::vector<GgufArchitecture>& architectures() {
  using enum GgufAttention;
  // clang-format off
  static const std::vector<GgufArchitecture> all{
      {"llama", "llama", grouped, {kCommonKeys}, {kVocabulary},
       {kNorms, kGroupedAttention, kOutputBias, kMlp, kMlpBiases}, kLlamaEdits},
      {"qwen2", "qwen2", grouped, {kCommonKeys}, {kVocabulary},
       {kNorms, kGroupedAttention, kMlp}},
      {"qwen3", "qwen3", grouped, {kCommonKeys}, {kVocabulary},
       {kNorms, kGroupedAttention, kOutputBias, kHeadNorms, kMlp}},
      {"qwen3moe", "qwen3_moe", grouped, {kCommonKeys, kQwenExpertKeys}, {kVocabulary},
       {kNorms, kGroupedAttention, kOutputBias, kHeadNorms, kExperts}},
      {"qwen35", "qwen3_5_text", hybrid, {kCommonKeys, kHybridKeys}, {kVocabulary},
       {kHybridNorms, kGroupedAttention, kHeadNorms, kMlp},
       kHybridEdits, kQwenDraftHead, {kDeltaNet, kDeltaNetGates}, kBesideText},
      {"qwen35moe", "qwen3_5_moe_text", hybrid, {kCommonKeys, kHybridKeys, kQwenExpertKeys}, {kVocabulary},
       {kHybridNorms, kGroupedAttention, kHeadNorms, kExperts, kGatedExpert},
       kHybridEdits, kQwenDraftHead, {kDeltaNet, kDeltaNetGates}, kBesideText},
      {"qwen3next", "qwen3_next", hybrid, {kCommonKeys, kHybridKeys, kQwenExpertKeys}, {kVocabulary},
       {kHybridNorms, kGroupedAttention, kHeadNorms, kExperts, kGatedExpert},
       kHybridEdits, kQwenDraftHead, {kDeltaNet, kGroupedDeltaNet}, kBesideText},
      {"deepseek2", "deepseek_v3", latent, {kCommonKeys, kDeepSeekKeys, kLatentKeys}, {kVocabulary},
       {kNorms, kLatentAttention, kMlp, kExperts, kDeepSeekExperts}, {}, {kDeepSeekDraftTensors}},
      {"deepseek32", "deepseek_v32", latent, {kCommonKeys, kDeepSeekKeys, kLatentKeys, kIndexerKeys}, {kVocabulary},
       {kNorms, kLatentAttention, kIndexer, kMlp, kExperts, kDeepSeekExperts}, {}, {kDeepSeekDraftTensors}},
      {"deepseek4", "deepseek_v4", compressed, {kCommonKeys, kDeepSeekKeys, kIndexerKeys, kV4Keys},
       {kVocabulary, kV4Head}, {kNorms, kV4Layer, kExperts, kDeepSeekExperts}},
  };
  // clang-format on
  return all;
}

}  // namespace

bool GgufArchitecture::passes_over(std::string_view key_or_tensor) const {
  return std::ranges::any_of(passed_over,
                             [&](std::string_view start) { return key_or_tensor.starts_with(start); });
}

const GgufArchitecture& architecture_of(const GgufModel& model) {
  const std::optional<std::string_view> name = model.first().string("general.architecture");
  require(name.has_value(), "{}: key general.architecture is missing", model.name());
  require(name != "llama" || model.first().integer("llama.expert_count").value_or(0) == 0,
          "{}: llama.expert_count is set, as in Mixtral, but Llama with experts is not supported",
          model.name());
  std::vector<std::string_view> known;
  for (const GgufArchitecture& architecture : architectures()) {
    if (architecture.name == name) return architecture;
    known.push_back(architecture.name);
  }
  refuse("{}: general.architecture is \"{}\", but that architecture is not supported; these are: {}",
         model.name(), printable(*name), joined(known));
}

}  // namespace farspan
