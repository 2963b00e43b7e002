#include "sampling/sampler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <random>
#include <set>

namespace farspan {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Logits = std::vector<float>;
using Tokens = std::vector<Token>;

Logits random_logits(int count) {
  std::mt19937 random(count);
  Logits logits(count);
  for (float& logit : logits) logit = static_cast<float>(random() % 100'000) / 10'000 - 5;
  return logits;
}

Tokens best_first(const Logits& logits) {
  Tokens order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](Token token) { return logits[token]; });
  return order;
}

// The definition, by sorting. Tokens that cannot be drawn are left out.
std::map<Token, double> probabilities(const Logits& logits, const SamplingParams& params) {
  Tokens order = best_first(logits);
  if (params.top_k > 0) order.resize(std::min<size_t>(params.top_k, order.size()));
  const auto weight = [&](Token token) {
    return std::exp((double{logits[token]} - logits[order[0]]) / params.temperature);
  };
  double total = 0;
  for (const Token token : order) total += weight(token);

  std::map<Token, double> kept;
  double mass = 0;
  for (const Token token : order) {
    if (mass >= params.top_p * total || weight(token) < params.min_p) break;
    mass += kept[token] = weight(token);
  }
  for (auto& [token, probability] : kept) probability /= mass;
  return kept;
}

std::set<Token> drawn(const Logits& logits, const SamplingParams& params) {
  Sampler sampler;
  std::set<Token> tokens;
  for (uint64_t seed = 0; seed < 200; ++seed) tokens.insert(sampler.sample(logits, params, {.seed = seed}));
  return tokens;
}

TEST(Sampler, ThreadsChangeNoDrawAndNoLogprob) {
  constexpr int kVocabulary = 50'021;
  const Logits logits = random_logits(kVocabulary);
  const Tokens generated = {7, 2048, kVocabulary - 1};
  std::vector<uint32_t> allowed(kVocabulary / 32 + 1);
  std::ranges::generate(allowed, std::mt19937(1));
  ThreadPool pool(3);
  Sampler shared(pool);
  Sampler alone;
  for (const SamplingParams& params : std::vector<SamplingParams>{
           {}, {.temperature = 0}, {.top_p = 0.9, .presence_penalty = 1}, {.top_k = 20}}) {
    for (uint64_t seed = 0; seed < 4; ++seed) {
      const History history{{}, generated, seed, allowed};
      const Token token = shared.sample(logits, params, history);
      EXPECT_EQ(token, alone.sample(logits, params, history));
      EXPECT_NE(allowed[token / 32] >> token % 32 & 1, 0);
    }
  }
  EXPECT_EQ(shared.logprobs(logits, 3, 5), alone.logprobs(logits, 3, 5));
}

TEST(Sampler, DrawsFromTheDefinedDistribution) {
  constexpr int kDraws = 4'000;
  const Logits logits = random_logits(150);  // two blocks and a part of one
  const std::vector<SamplingParams> cases{{},
                                          {.temperature = 0.3},
                                          {.temperature = 4, .top_k = 1000},
                                          {.top_k = 2},
                                          {.temperature = 2, .top_k = 20},
                                          {.top_p = 0.5},
                                          {.temperature = 3, .top_p = 0.9},
                                          {.min_p = 0.3},
                                          {.top_p = 0.5, .min_p = 0.1},
                                          {.top_p = 0.95, .min_p = 0.5},
                                          {.temperature = 0.7, .top_p = 0.8, .top_k = 20, .min_p = 0.05}};
  Sampler sampler;
  for (size_t i = 0; i < cases.size(); ++i) {
    // Half the draws differ in their seed, and half in their place in one stream.
    std::map<Token, int> counts;
    const Tokens generated(kDraws / 2);
    for (uint64_t draw = 0; draw < kDraws / 2; ++draw) {
      ++counts[sampler.sample(logits, cases[i], {.seed = draw + 1})];
      ++counts[sampler.sample(logits, cases[i], {.generated = std::span(generated).first(draw)})];
    }
    int allowed = 0;
    for (const auto& [token, probability] : probabilities(logits, cases[i])) {
      const double mean = probability * kDraws;
      EXPECT_NEAR(counts[token], mean, 4 * std::sqrt(mean) + 2) << "case " << i << ", token " << token;
      allowed += counts[token];
    }
    EXPECT_EQ(allowed, kDraws) << "case " << i;
  }
}

TEST(Sampler, GivesTiesToTheLowerToken) {
  Logits logits(200, -100);
  for (const Token token : {199, 130, 70, 69}) logits[token] = 1;
  EXPECT_EQ(drawn(logits, {.temperature = 0}), std::set{69});
  EXPECT_EQ(drawn(logits, {.top_k = 3}), (std::set{69, 70, 130}));
  EXPECT_EQ(drawn(logits, {.top_p = 0.5}), (std::set{69, 70}));
  EXPECT_EQ(drawn(logits, {.min_p = 1}), (std::set{69, 70, 130, 199}));
}

TEST(Sampler, HoldsAtTheEndsOfEachRange) {
  const Logits logits{1, 3, -kInfinity, 2};
  EXPECT_EQ(drawn(logits, {.temperature = 1e-300}), std::set{1});
  EXPECT_EQ(drawn(logits, {.temperature = 1e300}), (std::set{0, 1, 3}));
  EXPECT_EQ(drawn(logits, {.temperature = 1e300, .top_k = 2}), (std::set{1, 3}));
  EXPECT_EQ(drawn(logits, {.top_p = 1e-300}), std::set{1});
  EXPECT_EQ(drawn({5}, {.top_p = 0.5, .top_k = -1}), std::set{0});
}

TEST(Sampler, NeverPrefersANan) {
  Logits logits(200, kNan);
  EXPECT_EQ(drawn(logits, {}), std::set{0});
  logits[100] = logits[170] = -3;
  EXPECT_EQ(drawn(logits, {.temperature = 0}), std::set{100});
  for (const SamplingParams& params : {SamplingParams{}, {.top_k = 3}, {.top_k = 50}, {.top_p = 0.9}}) {
    EXPECT_EQ(drawn(logits, params), (std::set{100, 170}));
  }
  logits[180] = kInfinity;
  EXPECT_EQ(drawn(logits, {}), std::set{180});
}

// Token 0 must end at `expected`: it beats a rival just below that, and loses to one just above.
void expect_penalized(float logit, SamplingParams params, const Tokens& prompt, const Tokens& generated,
                      float expected) {
  params.temperature = 0;
  Sampler sampler;
  EXPECT_EQ(sampler.sample(Logits{logit, expected - 0.01F}, params, {prompt, generated}), 0) << expected;
  EXPECT_EQ(sampler.sample(Logits{logit, expected + 0.01F}, params, {prompt, generated}), 1) << expected;
}

TEST(Sampler, AppliesPenalties) {
  expect_penalized(4, {.repetition_penalty = 2}, {0, 0}, {}, 2);
  expect_penalized(-4, {.repetition_penalty = 2}, {0}, {0, 0}, -8);
  expect_penalized(4, {.presence_penalty = 1, .frequency_penalty = 1}, {0}, {}, 4);
  expect_penalized(4, {.presence_penalty = 1}, {}, {0, 0, 0}, 3);
  expect_penalized(4, {.frequency_penalty = -0.5}, {0}, {0, 0, 0}, 5.5);
  expect_penalized(4, {.presence_penalty = 1, .frequency_penalty = 0.25, .repetition_penalty = 2}, {0},
                   {0, 0}, 0.5);
}

TEST(Sampler, ReportsTheChosenTokenThenTheBestOthers) {
  const Logits logits = random_logits(5'000);
  const Tokens order = best_first(logits);
  const std::map<Token, double> expected = probabilities(logits, {});
  Sampler sampler;
  for (const int count : {0, 1, 5, 300, 5'000}) {
    const Token chosen = order[3];
    Tokens wanted(order.begin(), order.begin() + count);
    std::erase(wanted, chosen);
    wanted.insert(wanted.begin(), chosen);

    Tokens reported;
    for (const auto& [token, logprob] : sampler.logprobs(logits, chosen, count)) {
      reported.push_back(token);
      ASSERT_NEAR(logprob, std::log(expected.at(token)), 2e-6);
    }
    EXPECT_EQ(reported, wanted);
  }
}

}  // namespace
}  // namespace farspan
