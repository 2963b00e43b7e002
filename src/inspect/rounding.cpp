#include "inspect/rounding.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "core/error.h"
#include "engine/hooks/tap_names.h"
#include "inspect/data_flow.h"

namespace farspan {
namespace {

// These figures come from correct implementations in bfloat16, on trained and on random weights, with a
// margin.
constexpr double kOwnUnits = 3;
constexpr double kAttentionUnits = 8;
constexpr double kWorstOverTypical = 4;
constexpr double kGain = 3;
constexpr double kOutlierGain = 16;
constexpr double kUnseenLayerUnits = 2;  // what an uncompared layer may have added
constexpr double kTiesPerError = 4;
// Unrelated values are 1.4 apart, and a value and zeros 1.
constexpr Allowance kMax{0.5, 0.9};
// A token that went to other experts or keys may differ by any finite amount, and so may those that attend to
// it.
constexpr Allowance kMaxAfterTies{0.9, 2};

bool is_among(std::string_view stage, std::initializer_list<std::string_view> stages) {
  return std::ranges::count(stages, stage) > 0;
}

bool is_before_attention(std::string_view stage) {
  return !is_among(stage, {"attn_out", "final_out", "experts", "out"});
}

// A decay is the exponential of a rounded number, and the state sums the errors of many tokens.
double own_units(std::string_view stage) {
  const bool is_recurrent = is_among(stage, {"log_decay", kStateStage, "delta_out"});
  return is_before_attention(stage) && !is_recurrent ? kOwnUnits : kAttentionUnits;
}

bool is_before_rope(std::string_view stage) {
  return stage.starts_with("x_") || stage.ends_with("_normed") || is_among(stage, {"v", "gate"});
}

Allowance larger(const Allowance& a, const Allowance& b) {
  return {std::max(a.typical, b.typical), std::max(a.worst, b.worst)};
}

Allowance allowing(double own, const Allowance& given, const Allowance& max) {
  return {std::min(own + kGain * given.typical, max.typical),
          std::min(kWorstOverTypical * own + kGain * given.worst, max.worst)};
}

}  // namespace

Precision Precision::named(std::string_view name) {
  const auto* found = std::ranges::find(kPrecisions, name, &Precision::name);
  require(found != kPrecisions.end(),
          "precision must be float32, 16-bit, float16, 12-bit, bfloat16, int8 or fp8, got '{}'", name);
  return *found;
}

ErrorGrowth::ErrorGrowth(const Precision& precision, int64_t last_position, std::set<int64_t> linear_layers)
    : unit_(precision.unit), last_position_(last_position), linear_layers_(std::move(linear_layers)) {
  while (linear_layers_.contains(first_with_rope_)) ++first_with_rope_;
}

void ErrorGrowth::Errors::include(const Errors& other) {
  all = larger(all, other.all);
  untied = larger(untied, other.untied);
}

ErrorGrowth::Judgement ErrorGrowth::judge(std::string_view tap, const Difference& difference,
                                          std::span<const int64_t> tokens) {
  if (!is_tap(tap)) {  // a weight or a kernel's output, which follows from no other stage
    const Allowance allowance = difference.choices > 0 ? Allowance{} : allowing(kOwnUnits * unit_, {}, kMax);
    return {allowance, difference.first_beyond(allowance)};
  }
  const double own = enter(tap);
  const Allowance& max = any_tie() ? kMaxAfterTies : kMax;
  const Errors given = given_to(tap);
  const auto allowed_after = [&](const Allowance& errors) {
    Allowance allowed = allowing(own, errors, max);
    if (has_outliers(tap)) allowed.worst = std::min(kOutlierGain * allowed.worst, kMaxAfterTies.worst);
    return allowed;
  };
  Allowance allowance = allowed_after(given.all);
  if (difference.choices > 0) return judge_choices(allowance, difference, tokens);
  // A changed choice may well have had more than an equal part of the weight.
  if (const double changed = std::exchange(changed_, 0); changed > 0)
    allowance = {std::min(allowance.typical + 2 * std::sqrt(2 * changed), max.typical), max.worst};

  const Difference untied = difference.of_rows([&](int64_t row) { return !tied_.contains(tokens[row]); });
  std::optional<Coord> first = untied.first_beyond(allowed_after(given.untied));
  if (!first) first = difference.first_beyond(allowance);
  if (!first)
    recent_[std::string(tap)] = {{difference.typical, difference.worst}, {untied.typical, untied.worst}};
  return {allowance, first};
}

// Returns the stage's own rounding.
double ErrorGrowth::enter(std::string_view tap) {
  const std::optional<LayerTap> in_layer = LayerTap::parse(tap);
  const int64_t layer = in_layer ? in_layer->layer : layer_;
  const std::string_view stage = in_layer ? in_layer->stage : "out";
  const int64_t attentions = layer + (is_before_attention(stage) ? 0 : 1);
  const bool passed_attention = std::exchange(attentions_, attentions) < attentions || !in_layer;
  if (passed_attention || layer > layer_) {
    for (const auto& [name, errors] : std::exchange(recent_, {})) settled_.include(errors);
  }
  const double unseen = kUnseenLayerUnits * unit_ * std::sqrt(static_cast<double>(layer - layer_));
  settled_.all = larger(settled_.all, {unseen, kWorstOverTypical * unseen});
  layer_ = layer;
  // Attention carries one token's error to others.
  if (passed_attention) settled_.untied = settled_.all;

  const bool follows_rope = layer > first_with_rope_ || (layer == first_with_rope_ && !is_before_rope(stage));
  return own_units(stage) * unit_ + (follows_rope ? angle_rounding(last_position_) : 0);
}

// Where a query is nearly orthogonal to the keys that a head remembers, the head reads little but rounding,
// and its norm makes that as large as any other head. A single decay can likewise dwarf the others of its
// row.
bool ErrorGrowth::has_outliers(std::string_view tap) const {
  return linear_layers_.contains(layer_) && (tap.ends_with(".attn_out") || tap.ends_with(".log_decay"));
}

ErrorGrowth::Errors ErrorGrowth::given_to(std::string_view tap) const {
  Errors given = settled_;
  for (const auto& [name, errors] : recent_) {
    if (follows_from(tap, name)) given.include(errors);
  }
  // A compressor, a convolution and a state carry one token's error to others.
  if (is_among(tap.substr(tap.rfind('.') + 1),
               {"compressed", "index_k", "conv_out", kStateStage, "delta_out"}))
    given.untied = given.all;
  return given;
}

ErrorGrowth::Judgement ErrorGrowth::judge_choices(const Allowance& allowance, const Difference& difference,
                                                  std::span<const int64_t> tokens) {
  const auto choices = static_cast<double>(difference.choices);
  const double expected = std::min(kTiesPerError * allowance.typical, any_tie() ? 0.7 : 0.25) * choices;
  const auto changed = static_cast<double>(difference.changed_choices);
  changed_ = changed / choices;
  for (int64_t i = 0; i < std::ssize(difference.errors); ++i) {
    if (difference.errors[i] > 0) tied_.insert(tokens[i / difference.heads]);
  }
  return {allowance,
          changed <= expected + 2 * std::sqrt(expected) ? std::nullopt : difference.first_beyond({})};
}

}  // namespace farspan
