#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace farspan {

using Token = int32_t;

// Natural-log probabilities from the raw logits: the chosen token first, then the best others in order.
using Logprobs = std::vector<std::pair<Token, float>>;

// Names and meanings follow vLLM.
struct SamplingParams {
  double temperature = 1.0;  // 0 is greedy
  double top_p = 1.0;
  int64_t top_k = 0;  // 0 or -1: no limit
  double min_p = 0.0;
  std::optional<uint64_t> seed{};
  std::optional<int64_t> max_tokens = 64;  // unset: until the context or the KV cache is full
  std::vector<Token> stop_token_ids{};
  bool ignore_eos = false;
  std::optional<int64_t> logprobs{};  // report the chosen token and this many best
  std::optional<int64_t> prompt_logprobs{};
  double presence_penalty = 0.0;    // on generated tokens
  double frequency_penalty = 0.0;   // on generated tokens
  double repetition_penalty = 1.0;  // on prompt and generated tokens

  // Throws std::invalid_argument naming the field that is out of range.
  void validate() const;
};

}  // namespace farspan
