#include "inspect/data_flow.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include "core/text.h"
#include "engine/hooks/tap_names.h"

namespace farspan {
namespace {

struct Stage {
  std::string_view name;
  std::string_view inputs;  // the names of the stages that it reads, separated by commas
};

// The stages of all models and of raw folders, in forward order.
constexpr auto kStages = std::to_array<Stage>({
    {"x_input", ""},
    {"x_normed", "x_input, w_input_norm"},
    {"q_normed", "x_normed, w_q_proj, b_q_proj, w_q_norm"},
    {"k_normed", "x_normed, w_k_proj, b_k_proj, w_k_norm"},
    {"cos", ""},
    {"sin", ""},
    {"q_roped", "q_normed, cos, sin"},
    {"k_roped", "k_normed, cos, sin"},
    {"v", "x_normed, w_v_proj, b_v_proj"},
    {"qkv", "q_roped, k_roped, v"},
    {"latent", "x_normed"},
    {"window_entry", "x_normed"},
    {"compressed", "x_normed"},
    {"index_q", "x_normed"},
    {"index_k", "x_normed"},
    {"topk", "index_q, index_k"},
    {"conv_in", "x_normed"},
    {"conv_out", "conv_in"},
    {"beta", "x_normed"},
    {"log_decay", "x_normed"},
    {kStateStage, "conv_out, beta, log_decay"},
    {"delta_out", kStateStage},
    {"gate", "x_normed"},
    {"attn_out", "qkv, latent, window_entry, compressed, topk, delta_out, gate"},
    {"final_out", "attn_out, w_o_proj, b_o_proj"},
    {"experts", "final_out"},
    {"out", "experts"},
});

const Stage* find_stage(std::string_view name) { return std::ranges::find(kStages, name, &Stage::name); }

bool reads(std::string_view stage, std::string_view source) {
  const Stage* found = find_stage(stage);
  return found != kStages.end() && !found->inputs.empty() &&
         std::ranges::any_of(split_trimmed(found->inputs, ","),
                             [&](std::string_view input) { return input == source || reads(input, source); });
}

}  // namespace

bool is_of_linear_attention(std::string_view stage) {
  return find_stage("conv_in") <= find_stage(stage) && find_stage(stage) <= find_stage("delta_out");
}

std::tuple<int64_t, int64_t, std::string_view> order_in_pass(std::string_view name) {
  if (const std::optional<LayerTap> tap = LayerTap::parse(name))
    return {tap->layer, find_stage(tap->stage) - kStages.begin(), name};
  return {name == kLogitsTap ? std::numeric_limits<int64_t>::max() : -1, 0, name};
}

bool follows_from(std::string_view name, std::string_view earlier) {
  const std::optional<LayerTap> tap = LayerTap::parse(name);
  const std::optional<LayerTap> source = LayerTap::parse(earlier);
  if (!tap) return name == kLogitsTap && source.has_value();
  if (!source) return find_stage(earlier) == kStages.end() && reads(tap->stage, earlier);
  return source->layer < tap->layer || find_stage(tap->stage) == kStages.end() ||
         reads(tap->stage, source->stage);
}

}  // namespace farspan
