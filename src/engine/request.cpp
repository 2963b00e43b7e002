#include "engine/request.h"

#include <algorithm>

#include "core/digest.h"
#include "core/error.h"

namespace farspan {

int64_t Generation::first_output() const {
  return state_.params().prompt_logprobs ? 0 : std::ssize(state_.prompt()) - 1;
}

Salt Generation::salt() const {
  const std::string& salt = state_.params().cache_salt;
  return salt.empty() ? 0 : Digest::of(salt).low | kSaltBit;
}

void Generation::read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) {
  if (is_within_prompt(position)) {
    const Draw draw = prompt_draw(position);
    return take_drawn(position, {draw.given, sampler.logprobs(logits, draw.given, *draw.logprobs)}, update);
  }
  const std::optional<Token> token = state_.sample(position, logits, sampler);
  if (!token) {
    update.finish_reason = FinishReason::error;
    update.failure = Failure::no_token;
    update.error = "the request failed, because its constraints together allow no next token";
    return;
  }
  const SamplingParams& params = state_.params();
  Drawn drawn{.token = *token};
  if (!params.logprob_token_ids.empty()) {
    drawn.logprobs = sampler.logprobs_of(logits, *token, params.logprob_token_ids);
  } else if (params.logprobs) {
    drawn.logprobs = sampler.logprobs(logits, *token, *params.logprobs);
  }
  take_drawn(position, std::move(drawn), update);
}

Draw Generation::prompt_draw(int64_t position) const {
  return {.given = state_.prompt()[position + 1], .logprobs = state_.params().prompt_logprobs.value_or(0)};
}

std::optional<Draw> Generation::draw_at(int64_t position, std::span<const Token> drafts) {
  return is_within_prompt(position) ? prompt_draw(position) : state_.draw_after(position, drafts);
}

void Generation::take_drawn(int64_t position, Drawn drawn, Update& update) {
  if (is_within_prompt(position)) {
    update.prompt_logprobs.push_back(std::move(drawn.logprobs));
    return;
  }
  state_.take(position, drawn.token);
  update.token = drawn.token;
  update.logprobs = std::move(drawn.logprobs);
  if (state_.ends_with_stop_token()) {
    update.finish_reason = FinishReason::stop;
  } else if (state_.tokens_left() == 0) {
    update.finish_reason = FinishReason::length;
  }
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
