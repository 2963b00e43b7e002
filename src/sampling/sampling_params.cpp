#include "farspan/sampling.h"

#include <cmath>

#include "core/error.h"

namespace farspan {

// Each test is written so that NaN fails it.
void SamplingParams::validate() const {
  require(std::isfinite(temperature) && temperature >= 0, "temperature must be finite and at least 0, got {}",
          temperature);
  require(top_p > 0 && top_p <= 1, "top_p must be above 0 and at most 1, got {}", top_p);
  require(top_k >= -1, "top_k must be at least 1, or 0 or -1 for no limit, got {}", top_k);
  require(min_p >= 0 && min_p <= 1, "min_p must be from 0 to 1, got {}", min_p);
  if (max_tokens) require(*max_tokens >= 1, "max_tokens must be at least 1, got {}", *max_tokens);
  if (logprobs) require(*logprobs >= 0, "logprobs must be at least 0, got {}", *logprobs);
  if (prompt_logprobs) {
    require(*prompt_logprobs >= 0, "prompt_logprobs must be at least 0, got {}", *prompt_logprobs);
  }
  require(std::fabs(presence_penalty) <= 2, "presence_penalty must be from -2 to 2, got {}",
          presence_penalty);
  require(std::fabs(frequency_penalty) <= 2, "frequency_penalty must be from -2 to 2, got {}",
          frequency_penalty);
  require(std::isfinite(repetition_penalty) && repetition_penalty > 0,
          "repetition_penalty must be finite and above 0, got {}", repetition_penalty);
  require(min_tokens >= 0, "min_tokens must be at least 0, got {}", min_tokens);
  require(min_tokens <= max_tokens.value_or(min_tokens), "min_tokens must be at most max_tokens, {}, got {}",
          max_tokens.value_or(0), min_tokens);
  for (const auto& [token, bias] : logit_bias)
    require(std::fabs(bias) <= 100, "logit_bias must be from -100 to 100, got {} for token {}", bias, token);
  for (const std::vector<Token>& word : bad_word_ids)
    require(!word.empty(), "bad_word_ids must hold no empty sequence");
}

}  // namespace farspan
