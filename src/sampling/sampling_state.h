#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "core/draw.h"
#include "farspan/sampling.h"
#include "sampling/head_drafts.h"
#include "sampling/sampler.h"
#include "sampling/token_mask.h"

namespace farspan {

// All that sampling knows of one request: its parameters, its seed and its tokens so far. The engine samples,
// stops and drafts only through this class.
class SamplingState {
 public:
  // `max_tokens` replaces that of `params`.
  SamplingState(std::span<const Token> prompt, SamplingParams params, int64_t max_tokens,
                std::span<const Token> eos_tokens, int64_t vocab_size);

  const SamplingParams& params() const { return params_; }
  std::span<const Token> prompt() const { return std::span(tokens_).first(prompt_length_); }

  // Draws the token that follows `position`. Returns nothing if no token is allowed there.
  std::optional<Token> sample(int64_t position, std::span<const float> logits, Sampler& sampler) const;
  // Describes that draw for a device, unless the host must make it. The tokens up to `position` end with
  // `drafts`, which it has yet to take. The result lasts until the token that follows `position` is taken.
  std::optional<Draw> draw_after(int64_t position, std::span<const Token> drafts);
  // Takes the token that follows `position`. Any tokens after that position, which an abandoned step drew,
  // are forgotten first.
  void take(int64_t position, Token token);
  bool ends_with_stop_token() const;
  // Returns how many more tokens may be drawn.
  int64_t tokens_left() const { return prompt_length_ + max_tokens_ - std::ssize(tokens_); }
  // Asks the constraint what follows. This may wait for Python, so it is done within the step.
  void predict();
  // Returns the constraint's prediction. Without one it guesses at the next tokens, if `extra` is set, and
  // then so many more or fewer than usual.
  std::vector<Token> draft(std::optional<int64_t> extra) const;
  // With a draft head, this comes first, within the step. Returns null if the head need not guess.
  HeadDrafts* begin_drafts(int64_t extra, const DraftCosts& costs);

 private:
  std::span<const Token> generated_through(int64_t position) const {
    return std::span(tokens_).first(position + 1).subspan(prompt_length_);
  }

  std::vector<Token> tokens_;  // the prompt, then the tokens that have been drawn
  int64_t prompt_length_;
  SamplingParams params_;  // Its stop tokens include the EOS tokens, unless those are ignored.
  int64_t max_tokens_;
  int64_t vocab_size_;
  uint64_t seed_;
  std::map<int64_t, TokenMask> device_masks_;  // by the position of a draw that a device may still make
  std::vector<Token> predicted_;
  std::optional<HeadDrafts> head_drafts_;
};

}  // namespace farspan
