#include "sampling/logits_processor.h"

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

}  // namespace

std::span<const float> LogitsProcessor::apply(std::span<const float> logits, const SamplingParams& params,
                                              const History& history) {
  if (!has_penalties(params)) return logits;
  processed_.assign(logits.begin(), logits.end());
  apply_penalties(logits, params, history, processed_);
  return processed_;
}

}  // namespace farspan
