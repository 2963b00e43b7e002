#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "core/batch.h"
#include "engine/hooks/watch.h"
#include "farspan/engine.h"
#include "sampling/sampling_state.h"

namespace farspan {

// What a caller wants made of a sequence's logits. Only a step uses it, on one thread at a time but for
// `score`.
class Request {
 public:
  virtual ~Request() = default;

  // Returns the first position whose logits it needs.
  virtual int64_t first_output() const = 0;
  virtual Salt salt() const { return 0; }
  // Whether what it computes stays out of the prefix cache.
  virtual bool is_private() const { return false; }
  // This is called before each step. The request has the batch's tokens [begin, end).
  virtual void prepare(Watch& /*watch*/, const Batch& /*batch*/, int64_t /*begin*/, int64_t /*end*/) {}
  // Whether the logits at `position` go through `score` and `take_drawn` in place of `read`. A score depends
  // on no other row.
  virtual bool is_scored(int64_t /*position*/) const { return false; }
  virtual Drawn score(int64_t /*position*/, std::span<const float> /*logits*/, Sampler& /*sampler*/) const {
    return {};
  }
  // Notes in `update` what the logits at `position` yield. If the step is abandoned, they come again.
  virtual void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) = 0;
  // Returns what a device may draw at `position`, which follows `drafts`, so that no logits need be read.
  virtual std::optional<Draw> draw_at(int64_t /*position*/, std::span<const Token> /*drafts*/) {
    return std::nullopt;
  }
  // After such a draw, this is called in place of `read`.
  virtual void take_drawn(int64_t /*position*/, Drawn /*drawn*/, Update& /*update*/) {}
  // Whether it will decode the token that it draws next, unless that is a stop token.
  virtual bool goes_on() const { return false; }
  virtual const TokenConstraint* constraint() const { return nullptr; }
  // Whether a NaN or an infinity fails it.
  virtual bool needs_finite() const { return true; }
  // SamplingState describes these three.
  virtual void predict() {}
  virtual std::vector<Token> draft(std::optional<int64_t> /*extra*/) const { return {}; }
  virtual HeadDrafts* begin_drafts(int64_t /*extra*/, const DraftCosts& /*costs*/) { return nullptr; }
};

// Samples tokens until a stop token or the limit.
class Generation final : public Request {
 public:
  explicit Generation(SamplingState state) : state_(std::move(state)) {}

  int64_t first_output() const override;
  Salt salt() const override;
  bool is_private() const override { return state_.params().skip_writing_prefix_cache; }
  void prepare(Watch& watch, const Batch& batch, int64_t begin, int64_t end) override;
  bool is_scored(int64_t position) const override { return is_within_prompt(position); }
  Drawn score(int64_t position, std::span<const float> logits, Sampler& sampler) const override;
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  std::optional<Draw> draw_at(int64_t position, std::span<const Token> drafts) override;
  void take_drawn(int64_t position, Drawn drawn, Update& update) override;
  bool goes_on() const override { return state_.tokens_left() > 1; }
  const TokenConstraint* constraint() const override { return state_.params().constraint.get(); }
  void predict() override { state_.predict(); }
  std::vector<Token> draft(std::optional<int64_t> extra) const override { return state_.draft(extra); }
  HeadDrafts* begin_drafts(int64_t extra, const DraftCosts& costs) override {
    return state_.begin_drafts(extra, costs);
  }

 private:
  Draw prompt_draw(int64_t position) const;
  bool is_within_prompt(int64_t position) const { return position + 1 < std::ssize(state_.prompt()); }
  int64_t first_attention_row() const;
  void report_attention(int64_t position, Update& update) const;

  SamplingState state_;
  std::vector<float> attention_;  // [rows, heads, spans] of the present step
  int64_t attention_begin_ = 0;   // the position of its first row
};

// Keeps the logits of the last `rows` of `length` tokens.
class LogitsRequest final : public Request {
 public:
  LogitsRequest(int64_t length, int64_t rows, int64_t vocab_size)
      : length_(length), rows_(rows), values_(rows * vocab_size) {}

  int64_t first_output() const override { return length_ - rows_; }
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  // Call this once the request has finished.
  std::vector<float> take() { return std::move(values_); }

 private:
  int64_t length_;
  int64_t rows_;
  std::vector<float> values_;
};

// Finds where the last `rows` of `length` tokens look, as Engine::attention_mass defines it.
class AttentionMass final : public Request {
 public:
  AttentionMass(int64_t length, int64_t rows, int64_t layers, std::span<const int32_t> starts);

  int64_t first_output() const override { return length_ - rows_; }
  void prepare(Watch& watch, const Batch& batch, int64_t begin, int64_t end) override;
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  // Call this once the request has finished.
  std::vector<float> take() { return std::move(masses_); }

 private:
  int64_t length_;
  int64_t rows_;
  std::vector<int32_t> starts_;
  std::vector<float> masses_;  // [rows, layers, spans]
};

// Prefills the first `prompt` tokens, and decodes the others as if it had sampled them (teacher forcing). The
// tokens must outlive it.
class Replay final : public Request {
 public:
  Replay(std::span<const Token> tokens, int64_t prompt) : tokens_(tokens), prompt_(prompt) {}

  int64_t first_output() const override { return 0; }
  // A trace is how a user finds where a NaN begins.
  bool needs_finite() const override { return false; }
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;

 private:
  std::span<const Token> tokens_;
  int64_t prompt_;
};

}  // namespace farspan
