#include "sampling/logits_processor.h"

#include <algorithm>
#include <bit>
#include <limits>

namespace farspan {
namespace {

bool has_penalties(const SamplingParams& params) {
  return params.repetition_penalty != 1 || params.presence_penalty != 0 || params.frequency_penalty != 0;
}

// `logits` starts as a copy of `raw`.
void apply_penalties(std::span<const float> raw, const SamplingParams& params, const History& history,
                     std::span<float> logits) {
  const double repetition = params.repetition_penalty;
  // Starting from the raw logit makes a token count once, however often it stands in the history.
  const auto repeated = [&](Token token) {
    return raw[token] > 0 ? raw[token] / repetition : raw[token] * repetition;
  };
  if (repetition != 1) {
    for (const Token token : history.prompt) logits[token] = static_cast<float>(repeated(token));
  }
  for (const Token token : history.generated)
    logits[token] = static_cast<float>(repeated(token) - params.presence_penalty);
  for (const Token token : history.generated) logits[token] -= static_cast<float>(params.frequency_penalty);
}

// A grammar's mask mostly allows all of a word's tokens, or none.
void apply_mask(std::span<const uint32_t> allowed, std::span<float> logits) {
  constexpr float kBanned = -std::numeric_limits<float>::infinity();
  for (size_t word = 0; word < allowed.size(); ++word) {
    const std::span<float> own = logits.subspan(32 * word, std::min<size_t>(32, logits.size() - 32 * word));
    if (allowed[word] == 0) {
      std::ranges::fill(own, kBanned);
      continue;
    }
    for (uint32_t banned = ~allowed[word]; banned != 0; banned &= banned - 1) {
      if (const size_t bit = std::countr_zero(banned); bit < own.size()) own[bit] = kBanned;
    }
  }
}

}  // namespace

std::span<const float> LogitsProcessor::apply(std::span<const float> logits, const SamplingParams& params,
                                              const History& history) {
  if (!has_penalties(params) && params.logit_bias.empty() && history.allowed.empty()) return logits;
  processed_.assign(logits.begin(), logits.end());
  if (has_penalties(params)) apply_penalties(logits, params, history, processed_);
  for (const auto& [token, bias] : params.logit_bias) processed_[token] += static_cast<float>(bias);
  apply_mask(history.allowed, processed_);
  return processed_;
}

}  // namespace farspan
