#pragma once

// One request's side of drafting with a model's own head: which tokens the head considers, and how far it
// pays to go.

#include <cstdint>
#include <span>
#include <vector>

#include "core/sharding.h"
#include "farspan/sampling.h"

namespace farspan {

// Each is a share of the time of a plain decode.
struct DraftCosts {
  double verify = 0;  // computing one more token in a step
  double layer = 0;   // running the head's layer
  double logit = 0;   // scoring one token in the output head
  double cache = 0;   // reading the head's KV cache, if the decode waits for the disk
  int64_t vocab_size = 0;
};

// The tokens that may be drafted. A tokenizer numbers its commonest tokens first, and keeps a language's
// together. So these are the first ones, and the neighbours of the context's latest tokens.
class DraftVocabulary {
 public:
  explicit DraftVocabulary(std::span<const Token> context = {});

  void join(const DraftVocabulary& other);
  // Returns them as ascending ranges. The last may pass the end of the model's vocabulary.
  std::vector<Interval> ranges() const;
  int64_t size() const;

 private:
  std::vector<bool> blocks_;
};

class HeadDrafts {
 public:
  // Begins the drafts that follow `tokens`, and learns from the last ones. Returns whether the head should
  // guess; if not, any drafts are n-grams. `extra` is as in draft_from_context.
  bool begin(std::span<const Token> tokens, int64_t max_drafts, int64_t extra, const DraftCosts& costs);
  // Takes the head's best token, and its probability for that, or 0 if its logits are not finite. Returns
  // whether the head should guess again.
  bool take(Token token, float confidence);

  const std::vector<Token>& drafts() const { return drafts_; }
  const DraftVocabulary& vocabulary() const { return vocabulary_; }

 private:
  struct Guess {
    Token token = 0;
    float confidence = 0;
  };

  void learn(std::span<const Token> tokens);
  double acceptance() const { return hits_ / tries_; }

  DraftVocabulary vocabulary_;
  // These sums fade. They start as if four guesses had been made.
  double tries_ = 4;
  double hits_ = 3;
  double confidences_ = 3;
  int64_t idle_steps_ = 0;

  std::vector<Guess> guesses_;  // The last may not have been worth verifying.
  std::vector<Token> drafts_;
  size_t first_position_ = 0;
  int64_t max_drafts_ = 0;
  double verify_cost_ = 0;
  double guess_cost_ = 0;
  double all_accepted_ = 1;  // the chance of that, for the drafts so far
  double expected_tokens_ = 1;
  double step_cost_ = 1;
};

}  // namespace farspan
