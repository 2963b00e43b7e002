#include "engine/request.h"

#include <algorithm>

#include "core/digest.h"
#include "engine/request_limits.h"

namespace farspan {

int64_t Generation::first_output() const {
  return state_.params().prompt_logprobs ? 0 : first_attention_row();
}

int64_t Generation::first_attention_row() const {
  return std::ssize(state_.prompt()) - 1 - state_.params().attention_prompt_tokens;
}

// After a preemption the step also has tokens that were reported before, and `read` passes them over.
void Generation::prepare(Watch& watch, const Batch& batch, int64_t begin, int64_t end) {
  const SamplingParams& params = state_.params();
  begin += std::max<int64_t>(0, first_attention_row() - batch.positions[begin]);
  if (params.attention_heads.empty() || begin >= end) return;
  attention_begin_ = batch.positions[begin];
  attention_.resize((end - begin) * params.attention_heads.size() * params.attention_starts.size());
  watch.spans.push_back({params.attention_starts, begin, end, params.attention_heads});
  watch.masses.emplace_back(attention_);
}

void Generation::report_attention(int64_t position, Update& update) const {
  const SamplingParams& params = state_.params();
  if (params.attention_heads.empty() || position < first_attention_row()) return;
  const size_t width = params.attention_heads.size() * params.attention_starts.size();
  const std::span row = std::span(attention_).subspan((position - attention_begin_) * width, width);
  update.attention.insert(update.attention.end(), row.begin(), row.end());
}

Salt Generation::salt() const {
  const std::string& salt = state_.params().cache_salt;
  return salt.empty() ? 0 : Digest::of(salt).low | kSaltBit;
}

Drawn Generation::score(int64_t position, std::span<const float> logits, Sampler& sampler) const {
  const Draw draw = prompt_draw(position);
  return {draw.given, sampler.logprobs(logits, draw.given, *draw.logprobs)};
}

void Generation::read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) {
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
  report_attention(position, update);
  if (is_within_prompt(position)) {
    if (state_.params().prompt_logprobs) update.prompt_logprobs.push_back(std::move(drawn.logprobs));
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
  check_span_starts("starts", starts, length);
  masses_.resize(rows * layers * starts.size());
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
