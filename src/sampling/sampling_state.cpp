#include "sampling/sampling_state.h"

#include <algorithm>
#include <random>
#include <utility>

#include "sampling/drafts.h"

namespace farspan {
namespace {

uint64_t fresh_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

SamplingState::SamplingState(std::span<const Token> prompt, SamplingParams params, int64_t max_tokens,
                             std::span<const Token> eos_tokens, int64_t vocab_size)
    : tokens_(prompt.begin(), prompt.end()),
      prompt_length_(std::ssize(prompt)),
      params_(std::move(params)),
      max_tokens_(max_tokens),
      vocab_size_(vocab_size),
      seed_(params_.seed ? *params_.seed : fresh_seed()) {
  std::vector<Token>& stops = params_.stop_token_ids;
  if (!params_.ignore_eos) stops.insert(stops.end(), eos_tokens.begin(), eos_tokens.end());
}

std::optional<Token> SamplingState::sample(int64_t position, std::span<const float> logits,
                                           Sampler& sampler) const {
  const std::span<const Token> generated = generated_through(position);
  const TokenMask allowed = allowed_tokens(params_, generated, vocab_size_);
  if (allows_none(allowed)) return std::nullopt;
  return sampler.sample(logits, params_, {prompt(), generated, seed_, allowed});
}

std::optional<Draw> SamplingState::draw_after(int64_t position, std::span<const Token> drafts) {
  if (!params_.logit_bias.empty() || !params_.logprob_token_ids.empty()) return std::nullopt;
  const std::span<const Token> generated = generated_through(position - std::ssize(drafts));
  std::vector<Token> all(generated.begin(), generated.end());
  all.insert(all.end(), drafts.begin(), drafts.end());
  const TokenMask& allowed = device_masks_[position] = allowed_tokens(params_, all, vocab_size_);
  if (allows_none(allowed)) return std::nullopt;
  return Draw{.params = &params_,
              .fraction = random_fraction(seed_, position + 1 - prompt_length_),
              .prompt = prompt(),
              .generated = generated,
              .drafts = drafts,
              .allowed = allowed,
              .logprobs = params_.logprobs};
}

void SamplingState::take(int64_t position, Token token) {
  tokens_.resize(position + 1);
  tokens_.push_back(token);
  device_masks_.erase(position);
}

bool SamplingState::ends_with_stop_token() const {
  return std::ranges::count(params_.stop_token_ids, tokens_.back()) > 0;
}

void SamplingState::predict() {
  if (!params_.constraint) return;
  predicted_ = params_.constraint->predict(std::span(tokens_).subspan(prompt_length_));
  const auto unknown =
      std::ranges::find_if(predicted_, [&](Token token) { return token < 0 || token >= vocab_size_; });
  predicted_.resize(std::min(unknown - predicted_.begin(), tokens_left() - 1));
}

std::vector<Token> SamplingState::draft(std::optional<int64_t> extra) const {
  if (!predicted_.empty() || !extra) return predicted_;
  return head_drafts_ ? head_drafts_->drafts() : draft_from_context(tokens_, tokens_left() - 1, *extra);
}

HeadDrafts* SamplingState::begin_drafts(int64_t extra, const DraftCosts& costs) {
  if (!head_drafts_) head_drafts_.emplace();
  const int64_t max_drafts = predicted_.empty() ? tokens_left() - 1 : 0;
  return head_drafts_->begin(tokens_, max_drafts, extra, costs) ? &*head_drafts_ : nullptr;
}

}  // namespace farspan
