#pragma once

#include <cstdint>

namespace farspan {

constexpr int64_t kMinPromptTokens = 64;

struct CostModel {
  double flops_per_token = 1;
  double flops_per_key = 0;  // a token's added cost for each key that it attends to
  // A step has room for this many prompt tokens however slow they are: with fewer, it would spend its time
  // reading weights.
  int64_t min_prompt_tokens = kMinPromptTokens;

  // Returns the cost of the tokens at positions [begin, end).
  double flops(int64_t begin, int64_t end) const;
};

// What is left of one step's budget. Its tokens are a hard limit, and its predicted FLOPs are a target.
class Budget {
 public:
  Budget(const CostModel& cost, int64_t tokens, double flops)
      : cost_(cost), tokens_(tokens), flops_(flops), slack_(flops / 2), owed_(cost.min_prompt_tokens) {}

  // Returns the part that is reserved for the oldest prompt.
  Budget quarter() const;
  int64_t tokens() const { return tokens_; }
  bool is_spent() const { return tokens_ <= 0 || (flops_ <= 0 && owed_ <= 0); }
  // Returns where a chunk that starts at `begin`, on its way to `goal`, should end.
  int64_t reach(int64_t begin, int64_t goal) const;
  void spend_on_decode(int64_t position);
  void spend_on_prompt(int64_t begin, int64_t end);

 private:
  CostModel cost_;
  int64_t tokens_;
  double flops_;
  double slack_;  // A chunk may exceed the target by so many FLOPs to reach its goal.
  int64_t owed_;  // So many prompt tokens are granted whatever they cost.
};

}  // namespace farspan
