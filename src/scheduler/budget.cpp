#include "scheduler/budget.h"

#include <algorithm>

#include "core/integers.h"

namespace farspan {

double CostModel::flops(int64_t begin, int64_t end) const {
  const double mean_keys = static_cast<double>(begin + 1 + end) / 2;
  return static_cast<double>(end - begin) * (flops_per_token + mean_keys * flops_per_key);
}

Budget Budget::quarter() const {
  Budget part(cost_, ceil_div(tokens_, 4), flops_ / 4);
  part.owed_ = owed_ / 4;
  return part;
}

int64_t Budget::reach(int64_t begin, int64_t goal) const {
  if (is_spent()) return begin;
  const int64_t limit = std::min(goal, begin + tokens_);
  if (limit == goal && cost_.flops(begin, goal) <= flops_ + slack_) return goal;

  int64_t end = std::clamp(begin + owed_, begin, limit);
  while (end < limit && cost_.flops(begin, end + 1) <= flops_) ++end;
  if (goal - end >= cost_.min_prompt_tokens / 2) return end;

  // A tiny last chunk would read all the weights for a few tokens. Take it now, or else leave it more.
  if (limit == goal) return goal;
  return end - begin > 2 * cost_.min_prompt_tokens ? goal - cost_.min_prompt_tokens : end;
}

void Budget::spend_on_decode(int64_t position) {
  --tokens_;
  flops_ -= cost_.flops(position, position + 1);
}

void Budget::spend_on_prompt(int64_t begin, int64_t end) {
  tokens_ -= end - begin;
  owed_ -= end - begin;
  flops_ -= cost_.flops(begin, end);
}

}  // namespace farspan
