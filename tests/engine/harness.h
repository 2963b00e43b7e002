#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "farspan/engine.h"
#include "support/refuses.h"
#include "support/tiny_checkpoint.h"

namespace farspan {

using Tokens = std::vector<Token>;

// These parameters ask for every token's log-probability, so that equal completions mean equal logits.
inline SamplingParams sampled(uint64_t seed, int64_t max_tokens) {
  return {.temperature = 0.8, .seed = seed, .max_tokens = max_tokens, .logprobs = kTinyVocabulary};
}

struct Job {
  Tokens prompt;
  SamplingParams params;
};

// Steps until the engine is idle.
inline std::map<RequestId, Completion> drain(Engine& engine, const Interrupt& interrupt = {}) {
  std::map<RequestId, Completion> completions;
  for (int steps = 0; !engine.idle(); ++steps) {
    if (steps == 100'000) throw std::logic_error("the engine hangs");
    for (const Update& update : engine.step(interrupt)) {
      Completion& completion = completions[update.request];
      if (update.token) completion.tokens.push_back(*update.token);
      if (!update.logprobs.empty()) completion.logprobs.push_back(update.logprobs);
      for (const Logprobs& row : update.prompt_logprobs) completion.prompt_logprobs.push_back(row);
      completion.cached_tokens = update.cached_tokens;
      completion.finish_reason = update.finish_reason;
    }
  }
  return completions;
}

inline std::vector<Completion> run_together(Engine& engine, const std::vector<Job>& jobs,
                                            const Interrupt& interrupt = {}) {
  for (const Job& job : jobs) engine.submit(job.prompt, job.params);
  std::vector<Completion> completions;
  for (auto& [id, completion] : drain(engine, interrupt)) completions.push_back(std::move(completion));
  if (completions.size() != jobs.size()) throw std::logic_error("a request was lost");
  return completions;
}

// Compares two completions in all but the count of cached tokens.
inline testing::AssertionResult same(const Completion& left, const Completion& right) {
  if (left.tokens.empty()) return testing::AssertionFailure() << "there are no tokens";
  if (left.tokens != right.tokens) return testing::AssertionFailure() << "the tokens differ";
  if (left.logprobs != right.logprobs) return testing::AssertionFailure() << "the logprobs differ";
  if (left.prompt_logprobs != right.prompt_logprobs) {
    return testing::AssertionFailure() << "the prompt's logprobs differ";
  }
  if (left.finish_reason != right.finish_reason) return testing::AssertionFailure() << "the ends differ";
  return testing::AssertionSuccess();
}

}  // namespace farspan
