#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "farspan/sampling.h"
#include "platform/thread_pool.h"

namespace farspan {

struct Candidate {
  Token token = 0;
  float value = 0;

  // The best sorts first, and ties go to the lower token.
  bool operator<(const Candidate& other) const {
    return value != other.value ? value > other.value : token < other.token;
  }
};

// One score for each token of the vocabulary. It keeps a maximum and a sum for each block of tokens, so that
// most questions read few blocks. A NaN is never the best and weighs nothing.
class ScoreRow {
 public:
  explicit ScoreRow(ThreadPool& pool = ThreadPool::alone()) : pool_(&pool) {}

  // The scores must stay as they are while the row is asked about them.
  void assign(std::span<const float> scores);

  float max() const { return max_; }
  Token best() const;
  // Returns the best `count` tokens with their scores, in order; fewer if NaNs leave fewer.
  std::vector<Candidate> top(int64_t count) const;

  // Gives each token the weight exp((score - max) / temperature), and returns their sum.
  double weigh(double temperature);
  // Returns the tokens that weigh at least `threshold`, with their weights.
  std::vector<Candidate> at_least(float threshold) const;
  // Returns the token at which the running sum of weights passes `mass`.
  Token at_mass(double mass) const;

 private:
  ThreadPool* pool_;
  std::span<const float> scores_;
  float max_ = 0;
  std::vector<float> block_maxima_;
  std::vector<float> weights_;  // padded with zeros to whole blocks
  std::vector<float> block_sums_;
};

}  // namespace farspan
