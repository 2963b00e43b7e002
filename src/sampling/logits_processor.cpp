#include "sampling/logits_processor.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/integers.h"

namespace farspan {
namespace {

constexpr int64_t kPiece = 2048;  // tokens, in whole words of a mask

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
  processed_.resize(logits.size());
  const auto for_each_piece = [&](const auto& body) {
    pool_->for_each(ceil_div(std::ssize(logits), kPiece), kPiece, [&](int64_t piece) {
      body(piece * kPiece, std::min(kPiece, std::ssize(logits) - piece * kPiece));
    });
  };
  for_each_piece(
      [&](int64_t first, int64_t count) { std::copy_n(&logits[first], count, &processed_[first]); });
  if (has_penalties(params)) apply_penalties(logits, params, history, processed_);
  for (const auto& [token, bias] : params.logit_bias) processed_[token] += static_cast<float>(bias);
  if (history.allowed.empty()) return processed_;
  for_each_piece([&](int64_t first, int64_t count) {
    apply_mask(history.allowed.subspan(first / 32, ceil_div(count, 32)),
               std::span(processed_).subspan(first, count));
  });
  return processed_;
}

}  // namespace farspan
