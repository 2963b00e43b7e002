#include "sampling/sampler.h"

#include <algorithm>
#include <cmath>

namespace farspan {
namespace {

// SplitMix64's finaliser.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

double mass_of(std::span<const Candidate> candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) mass += candidate.value;
  return mass;
}

// Keeps the fewest best candidates that weigh `mass` together, in linear time, by halving.
void keep_nucleus(std::vector<Candidate>& candidates, double mass) {
  auto kept = candidates.begin();
  auto dropped = candidates.end();
  while (dropped - kept > 1) {
    const auto middle = kept + (dropped - kept) / 2;
    std::nth_element(kept, middle, dropped);
    const double better_half = mass_of({kept, middle});
    if (better_half >= mass) {
      dropped = middle;
    } else {
      mass -= better_half;
      kept = middle;
    }
  }
  candidates.erase(dropped, candidates.end());
}

Token draw(std::span<const Candidate> candidates, double fraction) {
  double mass = fraction * mass_of(candidates);
  for (const Candidate& candidate : candidates) {
    if (mass < candidate.value) return candidate.token;
    mass -= candidate.value;
  }
  return std::min_element(candidates.begin(), candidates.end())->token;
}

}  // namespace

double random_fraction(uint64_t seed, uint64_t index) {
  return static_cast<double>(mix(mix(seed) + (index + 1) * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53;
}

Token Sampler::sample(std::span<const float> logits, const SamplingParams& params, const History& history) {
  row_.assign(processor_.apply(logits, params, history));
  if (params.temperature == 0 || !std::isfinite(row_.max())) return row_.best();
  const double fraction = random_fraction(history.seed, history.generated.size());

  // The best token weighs 1, so no filter drops it.
  std::vector<Candidate> candidates;
  double total = 0;
  if (0 < params.top_k && params.top_k < std::ssize(logits)) {
    candidates = row_.top(params.top_k);
    for (Candidate& candidate : candidates) {
      candidate.value =
          static_cast<float>(std::exp((double{candidate.value} - row_.max()) / params.temperature));
    }
    total = mass_of(candidates);
  } else {
    total = row_.weigh(params.temperature);
    if (params.top_p == 1 && params.min_p == 0) return row_.at_mass(fraction * total);
    // All the tokens lighter than this weigh less together than top-p leaves out.
    const double negligible = (1 - params.top_p) * total / static_cast<double>(logits.size());
    candidates = row_.at_least(static_cast<float>(std::max(negligible, params.min_p)));
  }
  if (params.top_p < 1) keep_nucleus(candidates, params.top_p * total);
  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.value < params.min_p; });
  return draw(candidates, fraction);
}

double Sampler::log_total(std::span<const float> logits) {
  row_.assign(logits);
  return row_.max() + std::log(row_.weigh(1));
}

Logprobs Sampler::logprobs_of(std::span<const float> logits, Token token, std::span<const Token> listed) {
  const double total = log_total(logits);
  Logprobs result{{token, static_cast<float>(logits[token] - total)}};
  for (const Token other : listed) {
    if (other != token) result.emplace_back(other, static_cast<float>(logits[other] - total));
  }
  return result;
}

Logprobs Sampler::logprobs(std::span<const float> logits, Token token, int64_t count) {
  const double total = log_total(logits);
  Logprobs result{{token, static_cast<float>(logits[token] - total)}};
  for (const auto [other, logit] : row_.top(count)) {
    if (other != token) result.emplace_back(other, static_cast<float>(logit - total));
  }
  return result;
}

}  // namespace farspan
