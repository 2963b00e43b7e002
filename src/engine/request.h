#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/batch.h"
#include "engine/hooks/watch.h"
#include "farspan/engine.h"
#include "sampling/sampler.h"

namespace farspan {

// What a caller wants made of a sequence's logits. Only the thread that runs a step uses it.
class Request {
 public:
  virtual ~Request() = default;

  // The first position whose logits it needs.
  virtual int64_t first_output() const = 0;
  // Before each step, of whose batch it has the tokens [begin, end).
  virtual void prepare(Watch& /*watch*/, const Batch& /*batch*/, int64_t /*begin*/, int64_t /*end*/) {}
  // Notes in `update` what the logits at `position` yield. If the step is abandoned, they come again.
  virtual void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) = 0;
  // Whether a NaN or an infinity fails it.
  virtual bool needs_finite() const { return true; }
  // Between steps: guesses at what follows its latest token, so many more or fewer than usual.
  virtual std::vector<Token> draft(int64_t /*extra*/) const { return {}; }
};

class Generation final : public Request {
 public:
  // `max_tokens` stands in for that of `params`.
  Generation(std::span<const Token> prompt, SamplingParams params, int64_t max_tokens,
             std::span<const Token> eos_tokens);

  int64_t first_output() const override { return params_.prompt_logprobs ? 0 : prompt_length_ - 1; }
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  std::vector<Token> draft(int64_t extra) const override;

 private:
  std::vector<Token> tokens_;  // the prompt, then what has been drawn
  int64_t prompt_length_;
  SamplingParams params_;  // its stop tokens include the end of text, unless that is ignored
  int64_t max_tokens_;
  uint64_t seed_;
};

// Keeps the logits of the last `rows` of `length` tokens.
class LogitsRequest final : public Request {
 public:
  LogitsRequest(int64_t length, int64_t rows, int64_t vocab_size)
      : length_(length), rows_(rows), values_(rows * vocab_size) {}

  int64_t first_output() const override { return length_ - rows_; }
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  // Once it has finished.
  std::vector<float> take() { return std::move(values_); }

 private:
  int64_t length_;
  int64_t rows_;
  std::vector<float> values_;
};

// Finds where the last `rows` of `length` tokens look, as Engine::attention_mass defines it.
class AttentionMass final : public Request {
 public:
  static constexpr int64_t kMaxSpans = 512;

  // Refuses starts that do not rise from 0.
  AttentionMass(int64_t length, int64_t rows, int64_t layers, std::span<const int32_t> starts);

  int64_t first_output() const override { return length_ - rows_; }
  void prepare(Watch& watch, const Batch& batch, int64_t begin, int64_t end) override;
  void read(int64_t position, std::span<const float> logits, Sampler& sampler, Update& update) override;
  // Once it has finished.
  std::vector<float> take() { return std::move(masses_); }

 private:
  int64_t length_;
  int64_t rows_;
  std::vector<int32_t> starts_;
  std::vector<float> masses_;  // [rows, layers, spans]
};

// Starts with `prompt` of the tokens, which outlive it, and "generates" the others.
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
