#pragma once

// The head for multi-token prediction of DeepSeek-V3 and Qwen3.5: one more layer, which reads the model's
// normed output for a token and the embedding of the token after it. It shares the model's embedding and
// output head, so the copies of them in DeepSeek's checkpoints are never read. Of several such layers, the
// first makes all the guesses.

#include <memory>
#include <string>
#include <utility>

#include "models/layers.h"

namespace farspan {

// projection [norm(embedding) | norm(hidden)]
class MtpInput {
 public:
  struct Names {
    std::string embedding_norm;
    std::string hidden_norm;
    std::string projection;
  };

  // Refuses a checkpoint that has no such head.
  MtpInput(const DecoderConfig& config, Weights& weights, const Names& names);

  // All are [T, D].
  Tensor operator()(Ops& ops, const Tensor& embedding, const Tensor& hidden) const {
    return ops.linear(ops.concat(embedding_norm_(ops, embedding), hidden_norm_(ops, hidden)), *projection_);
  }

 private:
  RmsNorm embedding_norm_;
  RmsNorm hidden_norm_;
  std::unique_ptr<Matrix> projection_;
};

// These two refuse speculative decoding with a head. The first does so if the config announces none, or
// another kind, and the second if the checkpoint lacks this tensor of it.
void require_draft_head(const Config& config);
void require_draft_head(const Weights& weights, const std::string& tensor);

// The vocabulary and the table are the model's own, and outlive it.
template <class Attention>
class MtpHead final : public DraftHead {
 public:
  MtpHead(const Vocabulary& vocabulary, const RopeTable& rope, MtpInput input, Attention attention,
          FeedForward feed_forward, RmsNorm norm)
      : vocabulary_(vocabulary),
        rope_(rope),
        input_(std::move(input)),
        attention_(std::move(attention)),
        feed_forward_(std::move(feed_forward)),
        norm_(std::move(norm)) {}

  Tensor hidden_of(Ops& ops, const Tensor& state) const override { return vocabulary_.norm(ops, state); }

  void append(Pass& pass, const Tensor& hidden) const override {
    attention_.append(joined(pass, hidden), pass, rope_.angles(pass));
  }

  Tensor forward(Pass& pass, const Tensor& hidden) const override {
    const Tensor x = joined(pass, hidden);
    attention_.add_to(x, pass, rope_.angles(pass));
    feed_forward_.add_to(x, x, pass);
    return norm_(pass.ops, x);
  }

  Tensor logits(Ops& ops, const Tensor& hidden, std::span<const Interval> wanted) const override {
    return ops.partial_linear(hidden, *vocabulary_.head, wanted);
  }

 private:
  Tensor joined(const Pass& pass, const Tensor& hidden) const {
    return input_(pass.ops, vocabulary_.embed(pass.ops, pass.tokens), hidden);
  }

  const Vocabulary& vocabulary_;
  const RopeTable& rope_;
  MtpInput input_;
  Attention attention_;
  FeedForward feed_forward_;
  RmsNorm norm_;
};

}  // namespace farspan
