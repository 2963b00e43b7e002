#pragma once

#include <cstdint>
#include <span>

#include "farspan/sampling.h"
#include "sampling/logits_processor.h"
#include "sampling/score_row.h"

namespace farspan {

// Returns a number in [0, 1). The random stream has no state, so that nothing can shift it.
double random_fraction(uint64_t seed, uint64_t index);

// Turns rows of logits into tokens. It keeps buffers between calls, and nothing else.
class Sampler {
 public:
  // The passes over a row share the pool's threads, unless they are within one of its tasks.
  explicit Sampler(ThreadPool& pool = ThreadPool::alone()) : processor_(pool), row_(pool) {}

  // Applies the logits processor, temperature, top-k, top-p and min-p, in that order, and draws.
  Token sample(std::span<const float> logits, const SamplingParams& params, const History& history);
  // Returns the log-probability of `token`, then those of the others among the best `count`.
  Logprobs logprobs(std::span<const float> logits, Token token, int64_t count);
  // Returns the log-probability of `token`, then those of the other listed ones.
  Logprobs logprobs_of(std::span<const float> logits, Token token, std::span<const Token> listed);

 private:
  double log_total(std::span<const float> logits);

  LogitsProcessor processor_;
  ScoreRow row_;
};

}  // namespace farspan
