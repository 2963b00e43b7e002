#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"
#include "sampling/score_row.h"

namespace farspan {

// All that a draw depends on, besides the logits and the parameters.
struct History {
  std::span<const Token> prompt{};
  std::span<const Token> generated{};
  uint64_t seed = 0;
};

// Turns rows of logits into tokens. It keeps buffers between calls, and nothing else.
class Sampler {
 public:
  // Applies the penalties, temperature, top-k, top-p and min-p, in that order, and draws.
  Token sample(std::span<const float> logits, const SamplingParams& params, const History& history);
  // Of `token`, then of the others among the best `count`.
  Logprobs logprobs(std::span<const float> logits, Token token, int64_t count);

 private:
  std::span<const float> penalize(std::span<const float> logits, const SamplingParams& params,
                                  const History& history);

  std::vector<float> penalized_;
  ScoreRow row_;
};

}  // namespace farspan
