#include "engine/request.h"

#include <algorithm>
#include <random>
#include <utility>

#include "core/error.h"
#include "sampling/drafts.h"

namespace farspan {
namespace {

uint64_t fresh_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

Generation::Generation(std::span<const Token> prompt, SamplingParams params, int64_t max_tokens,
                       std::span<const Token> eos_tokens)
    : tokens_(prompt.begin(), prompt.end()),
      prompt_length_(std::ssize(prompt)),
      params_(std::move(params)),
      max_tokens_(max_tokens),
      seed_(params_.seed ? *params_.seed : fresh_seed()) {
  std::vector<Token>& stops = params_.stop_token_ids;
  if (!params_.ignore_eos) stops.insert(stops.end(), eos_tokens.begin(), eos_tokens.end());
}

void Generation::read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) {
  if (position + 1 < prompt_length_) {
    const int64_t count = params_.prompt_logprobs.value_or(0);
    update.prompt_logprobs.push_back(sampler.logprobs(logits, tokens_[position + 1], count));
    return;
  }
  tokens_.resize(position + 1);  // an abandoned step may have drawn more
  const std::span<const Token> known = tokens_;
  const Token token =
      sampler.sample(logits, params_, {known.first(prompt_length_), known.subspan(prompt_length_), seed_});
  tokens_.push_back(token);
  update.token = token;
  if (params_.logprobs) update.logprobs = sampler.logprobs(logits, token, *params_.logprobs);
  if (std::ranges::count(params_.stop_token_ids, token) > 0) {
    update.finish_reason = FinishReason::stop;
  } else if (std::ssize(tokens_) - prompt_length_ == max_tokens_) {
    update.finish_reason = FinishReason::length;
  }
}

std::vector<Token> Generation::draft(int64_t extra) const {
  return draft_from_context(tokens_, prompt_length_ + max_tokens_ - std::ssize(tokens_) - 1, extra);
}

void LogitsRequest::read(int64_t position, std::span<const float> logits, Sampler& /*sampler*/,
                         Update& update) {
  std::ranges::copy(logits, values_.begin() + (position - first_output()) * std::ssize(logits));
  if (position + 1 == length_) update.finish_reason = FinishReason::length;
}

AttentionMass::AttentionMass(int64_t length, int64_t rows, int64_t layers, std::span<const int32_t> starts)
    : length_(length), rows_(rows), starts_(starts.begin(), starts.end()) {
  const int64_t spans = std::ssize(starts);
  require(1 <= spans && spans <= kMaxSpans, "starts must hold 1 to {} positions, got {}", kMaxSpans, spans);
  for (int64_t i = 0; i < spans; ++i) {
    require(i == 0 ? starts[i] == 0 : starts[i - 1] < starts[i] && starts[i] < length,
            "starts must rise from 0 and lie within the {} tokens, got {} at index {}", length, starts[i], i);
  }
  masses_.resize(rows * layers * spans);
}

void AttentionMass::prepare(Watch& watch, const Batch& batch, int64_t begin, int64_t end) {
  begin += std::max<int64_t>(0, first_output() - batch.positions[begin]);
  if (begin >= end) return;
  const int64_t width = std::ssize(masses_) / rows_;
  watch.spans.push_back({starts_, begin, end});
  watch.masses.push_back(
      std::span(masses_).subspan((batch.positions[begin] - first_output()) * width, (end - begin) * width));
}

void AttentionMass::read(int64_t position, std::span<const float> /*logits*/, Sampler& /*sampler*/,
                         Update& update) {
  if (position + 1 == length_) update.finish_reason = FinishReason::length;
}

void Replay::read(int64_t position, std::span<const float> /*logits*/, Sampler& /*sampler*/, Update& update) {
  if (position + 1 == std::ssize(tokens_)) {
    update.finish_reason = FinishReason::length;
  } else if (position + 1 >= prompt_) {
    update.token = tokens_[position + 1];
  }
}

}  // namespace farspan
