#include "ops/routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <vector>

namespace farspan {
namespace {

// Finds the k best of `scores` in order, ties to the lower index. They are distinct even if scores are NaN.
void choose_best(const float* scores, int64_t count, int64_t k, int32_t* best) {
  for (int64_t candidate = 0; candidate < count; ++candidate) {
    int64_t place = std::min(candidate, k);
    for (; place > 0 && scores[candidate] > scores[best[place - 1]]; --place) {
      if (place < k) best[place] = best[place - 1];
    }
    if (place < k) best[place] = static_cast<int32_t>(candidate);
  }
}

// For a softmax this returns the logit, which has the same order.
float affinity_of(float logit, Affinity affinity) {
  if (affinity == Affinity::sigmoid) return 1 / (1 + std::exp(-logit));
  // In double, because C libraries differ in the last bit of a float's log1p.
  if (affinity == Affinity::sqrt_softplus)
    return static_cast<float>(std::sqrt(logit > 20 ? logit : std::log1p(std::exp(double{logit}))));
  return logit;
}

void hide_worst_groups(std::vector<float>& scores, const RouterOptions& options) {
  const int64_t size = std::ssize(scores) / options.groups;
  std::vector<float> sums(options.groups);
  for (int64_t group = 0; group < options.groups; ++group) {
    const float* members = &scores[group * size];
    std::array<int32_t, 2> best{};
    choose_best(members, size, 2, best.data());
    sums[group] = members[best[0]] + members[best[1]];
  }
  std::vector<int32_t> order(options.groups);
  choose_best(sums.data(), options.groups, options.groups, order.data());
  for (int64_t place = options.kept_groups; place < options.groups; ++place) {
    std::fill_n(&scores[order[place] * size], size, -std::numeric_limits<float>::infinity());
  }
}

}  // namespace

void choose_experts(const float* logits, int64_t experts, const float* bias, const RouterOptions& options,
                    int32_t* chosen) {
  std::vector<float> scores(experts);
  for (int64_t e = 0; e < experts; ++e) {
    scores[e] = affinity_of(logits[e], options.affinity) + (bias != nullptr ? bias[e] : 0);
  }
  if (options.kept_groups < options.groups) hide_worst_groups(scores, options);
  choose_best(scores.data(), experts, options.top_k, chosen);
}

void routing_weights(const float* logits, int64_t experts, const RouterOptions& options,
                     const int32_t* chosen, float* weights) {
  const bool softmax = options.affinity == Affinity::softmax;
  const double peak = *std::max_element(logits, logits + experts);
  const auto mass = [&](int64_t expert) {
    return softmax ? std::exp(logits[expert] - peak) : double{affinity_of(logits[expert], options.affinity)};
  };
  double total = 1;
  if (options.renormalize) {
    total = softmax ? 0 : 1e-20;
    for (int64_t i = 0; i < options.top_k; ++i) total += mass(chosen[i]);
  } else if (softmax) {
    total = 0;
    for (int64_t e = 0; e < experts; ++e) total += mass(e);
  }
  for (int64_t i = 0; i < options.top_k; ++i) {
    weights[i] = static_cast<float>(mass(chosen[i]) / total * options.scale);
  }
}

}  // namespace farspan
