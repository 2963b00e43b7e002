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
                             std::span<const Token> eos_tokens)
    : tokens_(prompt.begin(), prompt.end()),
      prompt_length_(std::ssize(prompt)),
      params_(std::move(params)),
      max_tokens_(max_tokens),
      seed_(params_.seed ? *params_.seed : fresh_seed()) {
  std::vector<Token>& stops = params_.stop_token_ids;
  if (!params_.ignore_eos) stops.insert(stops.end(), eos_tokens.begin(), eos_tokens.end());
}

Token SamplingState::sample(int64_t position, std::span<const float> logits, Sampler& sampler) const {
  return sampler.sample(logits, params_, {prompt(), generated_through(position), seed_});
}

Draw SamplingState::draw_after(int64_t position, std::span<const Token> drafts) const {
  return {.params = &params_,
          .fraction = random_fraction(seed_, position + 1 - prompt_length_),
          .prompt = prompt(),
          .generated = generated_through(position - std::ssize(drafts)),
          .drafts = drafts,
          .logprobs = params_.logprobs};
}

void SamplingState::take(int64_t position, Token token) {
  tokens_.resize(position + 1);
  tokens_.push_back(token);
}

bool SamplingState::ends_with_stop_token() const {
  return std::ranges::count(params_.stop_token_ids, tokens_.back()) > 0;
}

std::vector<Token> SamplingState::draft(int64_t extra) const {
  return head_drafts_ ? head_drafts_->drafts() : draft_from_context(tokens_, tokens_left() - 1, extra);
}

HeadDrafts* SamplingState::begin_drafts(int64_t extra, const DraftCosts& costs) {
  if (!head_drafts_) head_drafts_.emplace();
  return head_drafts_->begin(tokens_, tokens_left() - 1, extra, costs) ? &*head_drafts_ : nullptr;
}

}  // namespace farspan
