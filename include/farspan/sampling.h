#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace farspan {

using Token = int32_t;

// Natural-log probabilities from the raw logits: the chosen token first, then the best others in order.
using Logprobs = std::vector<std::pair<Token, float>>;

// Limits the tokens of one request, as a grammar does. Its methods run on any of the engine's threads, one
// call at a time, and throwing abandons the step. `generated` mostly grows from call to call, but it goes
// back after a wrong draft or an abandoned step, and its end may be a draft that was not allowed.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // Clears bit t % 32 of `allowed[t / 32]` for each token t that may not follow. If none is left, the request
  // fails.
  virtual void restrict(std::span<const Token> generated, std::span<uint32_t> allowed) = 0;
  // Returns tokens that are sure or likely to follow. They are verified as drafts, so they change no output.
  virtual std::vector<Token> predict(std::span<const Token> /*generated*/) { return {}; }
};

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

  int64_t min_tokens = 0;  // No stop token is drawn before so many others, unless nothing else is allowed.
  std::vector<std::pair<Token, double>> logit_bias{};  // Each bias is from -100 to 100.
  std::vector<Token> allowed_token_ids{};              // If there are any, no other token is drawn.
  std::vector<std::vector<Token>> bad_word_ids{};      // None of these sequences is generated.
  std::vector<Token> logprob_token_ids{};  // If there are any, they are reported in place of the best.
  std::string cache_salt{};  // Only requests with the same salt share prefixes, in memory and on disk.
  std::shared_ptr<TokenConstraint> constraint{};

  // These ask for Update::attention. A span reaches from one of the starts, which rise from 0, to the next.
  std::vector<int32_t> attention_starts{};
  std::vector<std::pair<int32_t, int32_t>> attention_heads{};  // Each is a layer and one of its query heads.
  int64_t attention_prompt_tokens = 0;  // So many more tokens of the prompt, before its last, are reported.

  bool skip_writing_prefix_cache = false;  // No later request reuses what this one computes.

  // Throws std::invalid_argument naming the field that is out of range.
  void validate() const;
};

}  // namespace farspan
