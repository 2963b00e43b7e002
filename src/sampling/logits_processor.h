#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"
#include "platform/thread_pool.h"

namespace farspan {

// All that a draw depends on, besides the logits and the parameters.
struct History {
  std::span<const Token> prompt{};
  std::span<const Token> generated{};
  uint64_t seed = 0;
  std::span<const uint32_t> allowed{};  // a TokenMask
};

// The stage of sampling that changes the logits of single tokens, before temperature and truncation. A logit
// of minus infinity bans its token. Reported log-probabilities come from the raw logits and do not see this
// stage.
class LogitsProcessor {
 public:
  explicit LogitsProcessor(ThreadPool& pool = ThreadPool::alone()) : pool_(&pool) {}

  // Returns `logits` itself if nothing applies, and otherwise a buffer that lasts until the next call.
  std::span<const float> apply(std::span<const float> logits, const SamplingParams& params,
                               const History& history);

 private:
  ThreadPool* pool_;
  std::vector<float> processed_;
};

}  // namespace farspan
