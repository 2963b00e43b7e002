#include <array>
#include <string_view>
#include <utility>

#include "models/deepseek_v4.h"

namespace farspan {
namespace {

// From a module's path to the published name, in this order.
constexpr auto kRenamings = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"model.", ""},
    {"embed_tokens", "embed"},
    {"lm_head", "head"},
    {"hc_head.hc_", "hc_head_"},
    {"attn_hc.", "hc_attn_"},
    {"ffn_hc.", "hc_ffn_"},
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"compressor.indexer.q_b_proj", "indexer.wq_b"},
    {"compressor.indexer.scorer.", "indexer."},
    {"compressor.indexer.", "indexer.compressor."},
    {"compressor.kv_norm", "compressor.norm"},
    {"compressor.gate_proj", "compressor.wgate"},
    {"position_bias", "ape"},
    {"kv_proj", "wkv"},
    {"q_a_proj", "wq_a"},
    {"q_b_proj", "wq_b"},
    {"o_a_proj", "wo_a"},
    {"o_b_proj", "wo_b"},
    {"q_a_norm", "q_norm"},
    {"sinks", "attn_sink"},
    {"self_attn", "attn"},
    {".mlp.", ".ffn."},
    {"e_score_correction_bias", "bias"},
    {".gate_proj.", ".w1."},
    {".down_proj.", ".w2."},
    {".up_proj.", ".w3."},
});

std::string renamed(std::string name, std::string_view from, std::string_view to) {
  const size_t at = name.find(from);
  return at == std::string::npos ? name : name.replace(at, from.size(), to);
}

}  // namespace

Weights::Spellings deepseek_v4_spellings(const Weights& weights) {
  // A missing tensor is reported in the spelling of its neighbours. Two tensors are probed, since one may be
  // the missing one.
  const auto has_either = [&](const std::string& one, const std::string& other) {
    return weights.contains("model.layers.0." + one) || weights.contains("model.layers.0." + other);
  };
  const bool as_modules = has_either("attn_hc.fn", "ffn_hc.fn");
  const bool as_saved = has_either("hc_attn_fn", "hc_ffn_fn");
  return [=](const std::string& module) {
    std::string published = module;
    for (const auto& [from, to] : kRenamings) published = renamed(std::move(published), from, to);
    const std::string prefixed = "model." + published;
    const std::string saved = module.starts_with("model.layers.")
                                  ? renamed(prefixed, "attn.kv_norm", "attn.norm")
                              : module.starts_with("model.") ? module
                                                             : published;
    std::vector<std::string> names{published, saved, module, prefixed};
    std::swap(names[0], names[as_modules ? 2 : as_saved ? 1 : 0]);
    return names;
  };
}

}  // namespace farspan
