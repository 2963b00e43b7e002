#include "inspect/rounding.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "engine/tap_names.h"

namespace farspan {
namespace {

// Of sound implementations in bfloat16, on trained and on random weights, with a margin.
constexpr double kOwnUnits = 3;
constexpr double kAttentionUnits = 8;
constexpr double kWorstOverTypical = 4;
constexpr double kGain = 3;
constexpr double kUnseenLayerUnits = 2;  // that a layer which was not compared may have added
constexpr double kTiesPerError = 4;
// Unrelated values are 1.4 apart, and a value and zeros 1.
constexpr Allowance kMost{0.5, 0.9};
// A token that went to other experts or keys may differ by any finite amount, and so may those that attend to
// it.
constexpr Allowance kMostAfterTies{0.9, 2};

bool is_before_attention(std::string_view stage) {
  return stage != "attn_out" && stage != "final_out" && stage != "experts" && stage != "out";
}

}  // namespace

Precision Precision::named(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisions, name, &Precision::name);
  require(found != kPrecisions.end(), "precision must be float32, 16-bit, float16, bfloat16 or fp8, got '{}'",
          name);
  return *found;
}

Allowance ErrorGrowth::allowance_for(std::string_view tap) {
  const std::optional<LayerTap> in_layer = LayerTap::parse(tap);
  if (!in_layer && tap != kLogitsTap) {  // a weight or a kernel's output, which follows from no other stage
    given_ = {};
    return {kOwnUnits * unit_, kWorstOverTypical * kOwnUnits * unit_};
  }
  const int64_t layer = in_layer ? in_layer->layer : layer_;
  const std::string_view stage = in_layer ? in_layer->stage : "out";
  const double unseen = kUnseenLayerUnits * unit_ * std::sqrt(static_cast<double>(layer - layer_));
  given_ = {std::max(given_.typical, unseen), std::max(given_.worst, kWorstOverTypical * unseen)};
  layer_ = layer;

  double own = (is_before_attention(stage) ? kOwnUnits : kAttentionUnits) * unit_;
  if (layer > 0 || !(stage.starts_with("x_") || stage.ends_with("_normed")))
    own += angle_rounding(last_position_);
  const Allowance& most = any_tie_ ? kMostAfterTies : kMost;
  return {std::min(own + kGain * given_.typical + std::sqrt(2 * rerouted_), most.typical),
          rerouted_ > 0 ? most.worst : std::min(kWorstOverTypical * own + kGain * given_.worst, most.worst)};
}

void ErrorGrowth::record(const Difference& difference) {
  if (difference.choices > 0) {
    const auto rows = std::ranges::count_if(difference.errors, [](float error) { return error > 0; });
    rerouted_ = static_cast<double>(rows) / static_cast<double>(difference.errors.size());
    any_tie_ |= rows > 0;
    return;
  }
  rerouted_ = 0;
  given_ = {std::max(given_.typical, difference.typical), std::max(given_.worst, difference.worst)};
}

bool ErrorGrowth::explains_choices(const Difference& difference, const Allowance& allowance) const {
  const double expected = std::min(kTiesPerError * allowance.typical, any_tie_ ? 0.7 : 0.25) *
                          static_cast<double>(difference.choices);
  return static_cast<double>(difference.changed_choices) <= expected + 2 * std::sqrt(expected);
}

}  // namespace farspan
