// Masks on tokens, and the salts that keep prefixes apart.

#include <gmock/gmock.h>

#include <algorithm>
#include <memory>

#include "engine/counting_constraint.h"
#include "engine/harness.h"

namespace farspan {
namespace {

using testing::AnyOf;
using testing::Each;
using testing::ElementsAre;

SamplingParams counting(uint64_t seed, bool predicts, Token error = 0) {
  SamplingParams params = sampled(seed, 40);
  params.constraint = std::make_shared<CountingConstraint>(predicts, error);
  return params;
}

class Constrained : public testing::TestWithParam<Family> {
 protected:
  TinyCheckpoint checkpoint{GetParam()};
};

TEST_P(Constrained, PredictionsSaveStepsAndChangeNoBit) {
  Engine engine(checkpoint.path(), {.threads = 1});
  const Tokens prompt = tiny_tokens(110);
  const Completion expected = engine.generate(prompt, counting(1, false));
  ASSERT_EQ(expected.tokens.size(), 40);
  for (size_t i = 0; i < expected.tokens.size(); ++i)
    EXPECT_TRUE(CountingConstraint::allows(std::span(expected.tokens).first(i), expected.tokens[i]));

  const int64_t steps = engine.stats().steps;
  EXPECT_TRUE(same(engine.generate(prompt, counting(1, true)), expected));
  // A recurrent state has room for drafts only with `speculative`, since that room costs snapshots.
  EXPECT_EQ(engine.stats().steps - steps, GetParam() == Family::qwen3_5 ? 40 : 11);
  for (const Token error : {1, 1000, -1000})
    EXPECT_TRUE(same(engine.generate(prompt, counting(1, true, error)), expected));

  Engine drafting(checkpoint.path(), {.threads = 1, .max_num_batched_tokens = 7, .speculative = "ngram"});
  EXPECT_TRUE(same(drafting.generate(prompt, counting(1, true)), expected));
  EXPECT_EQ(drafting.stats().accepted_drafts, 29);
  const std::vector<Completion> batch = run_together(
      drafting,
      {{prompt, counting(1, true)}, {tiny_tokens(9, 2), sampled(2, 30)}, {prompt, counting(1, false)}});
  EXPECT_TRUE(same(batch[0], expected));
  EXPECT_TRUE(same(batch[1], engine.generate(tiny_tokens(9, 2), sampled(2, 30))));
  EXPECT_TRUE(same(batch[2], expected));
}

INSTANTIATE_TEST_SUITE_P(Families, Constrained,
                         testing::Values(Family::qwen3, Family::deepseek_v4, Family::qwen3_5));

class Masks : public testing::Test {
 protected:
  Tokens answer(const SamplingParams& params) { return engine.generate(prompt, params).tokens; }

  TinyCheckpoint checkpoint;
  Engine engine{checkpoint.path(), {.threads = 1}};
  Tokens prompt = tiny_tokens(20);
};

TEST_F(Masks, AConstraintThatThrowsOnlyAbandonsTheStep) {
  struct Unwelcome {};
  struct Flaky : CountingConstraint {
    Flaky() : CountingConstraint(true) {}
    void restrict(std::span<const Token> generated, std::span<uint32_t> allowed) override {
      if (++calls % 7 == 0) throw Unwelcome();
      CountingConstraint::restrict(generated, allowed);
    }
    std::vector<Token> predict(std::span<const Token> generated) override {
      if (++calls % 11 == 0) throw Unwelcome();
      return CountingConstraint::predict(generated);
    }
    int calls = 0;
  };
  SamplingParams params = sampled(1, 40);
  params.constraint = std::make_shared<Flaky>();
  engine.submit(prompt, params);
  Tokens tokens;
  int abandoned = 0;
  while (!engine.idle()) {
    try {
      for (const Update& update : engine.step()) tokens.push_back(update.token.value());
    } catch (const Unwelcome&) {
      ++abandoned;
    }
  }
  EXPECT_GT(abandoned, 3);
  EXPECT_EQ(tokens, answer(counting(1, false)));
}

TEST_F(Masks, ListsAndBiasesChooseTokensAndLeaveLogprobsAlone) {
  EXPECT_THAT(answer({.seed = 1, .allowed_token_ids = {3, 64, 100}}), Each(AnyOf(3, 64, 100)));
  const SamplingParams greedy{.temperature = 0, .max_tokens = 1, .logprobs = kTinyVocabulary};
  const Completion free = engine.generate(prompt, greedy);
  const Logprobs& best = free.logprobs[0];

  SamplingParams biased = greedy;
  biased.logit_bias = {{best[0].first, -100}};
  const Completion second = engine.generate(prompt, biased);
  EXPECT_EQ(second.logprobs[0][0], best[1]);
  // A bias is added to the logit, so the fifth token wins just when it makes up its distance to the best.
  const double distance = best[0].second - best[4].second;
  biased.logit_bias = {{best[4].first, distance + 1e-3}};
  EXPECT_THAT(answer(biased), ElementsAre(best[4].first));
  biased.logit_bias = {{best[4].first, distance - 1e-3}};
  EXPECT_THAT(answer(biased), ElementsAre(best[0].first));
}

TEST_F(Masks, ABadWordLosesOnlyItsLastToken) {
  const SamplingParams params{.temperature = 0,
                              .max_tokens = 6,
                              .logit_bias = {{1, 100}, {2, 50}},
                              .bad_word_ids = {{1, 1, 1}, {prompt.back(), 1}}};
  EXPECT_THAT(answer(params), ElementsAre(1, 1, 2, 1, 1, 2));
}

TEST_F(Masks, MinTokensHoldsStopTokensBackUnlessNothingElseIsLeft) {
  SamplingParams params{
      .temperature = 0, .stop_token_ids = {1}, .min_tokens = 3, .logit_bias = {{1, 100}, {2, 50}}};
  EXPECT_THAT(answer(params), ElementsAre(2, 2, 2, 1));
  params.allowed_token_ids = {1};
  EXPECT_THAT(answer(params), ElementsAre(1));
}

TEST_F(Masks, ARequestThatMayDrawNothingFailsAlone) {
  const SamplingParams hopeless{.allowed_token_ids = {5}, .bad_word_ids = {{5, 5}}};
  const std::vector<Completion> both = run_together(engine, {{prompt, hopeless}, {prompt, sampled(1, 9)}});
  EXPECT_THAT(both[0].tokens, ElementsAre(5));
  EXPECT_EQ(both[0].finish_reason, FinishReason::error);
  EXPECT_TRUE(same(both[1], engine.generate(prompt, sampled(1, 9))));
  EXPECT_TRUE(refuses([&] { answer(hopeless); }, {"allow no next token"}));
  EXPECT_EQ(engine.stats().pages_live, 0);
}

TEST_F(Masks, AreRefusedByName) {
  EXPECT_TRUE(refuses([&] { answer({.max_tokens = 2, .min_tokens = 3}); }, {"min_tokens", "2", "3"}));
  EXPECT_TRUE(refuses([&] { answer({.logit_bias = {{1, 101}}}); }, {"logit_bias", "101"}));
  EXPECT_TRUE(refuses([&] { answer({.logit_bias = {{101, 1}}}); }, {"logit_bias", "101"}));
  EXPECT_TRUE(refuses([&] { answer({.allowed_token_ids = {-1}}); }, {"allowed_token_ids", "-1"}));
  EXPECT_TRUE(refuses([&] { answer({.bad_word_ids = {{1, 500}}}); }, {"bad_word_ids", "500"}));
  EXPECT_TRUE(refuses([&] { answer({.bad_word_ids = {Tokens()}}); }, {"bad_word_ids", "empty"}));
}

TEST_F(Masks, OnlyEqualSaltsSharePrefixes) {
  std::vector<Job> jobs;
  for (const char* salt : {"a", "b", "", "a", "b", ""}) {
    jobs.push_back({tiny_tokens(300), sampled(1, 3)});
    jobs.back().params.cache_salt = salt;
  }
  const std::vector<Completion> all = run_together(engine, jobs);
  for (size_t i = 0; i < all.size(); ++i) {
    EXPECT_EQ(all[i].cached_tokens, i < 3 ? 0 : 256);
    EXPECT_TRUE(same(all[i], all[0]));
  }
}

}  // namespace
}  // namespace farspan
