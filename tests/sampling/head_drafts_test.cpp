#include "sampling/head_drafts.h"

#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "core/batch.h"

namespace farspan {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;
using testing::SizeIs;

constexpr DraftCosts kCosts{.verify = 0.15, .layer = 0.04, .logit = 3e-7, .cache = 0.2, .vocab_size = 250000};
constexpr double kGuessCost = 0.05;

struct Tally {
  double tokens = 0;
  double steps = 0;
  double guesses = 0;
  double drafts = 0;

  double speed() const { return tokens / (steps + kCosts.verify * drafts + kGuessCost * guesses); }
};

// Decodes a text in which no n-gram repeats.
class Decoding {
 public:
  // The head is right with the chance `acceptance`, whatever its `confidence`.
  Tally run(int64_t steps, double acceptance, float confidence, int64_t extra = 0) {
    Tally tally{.steps = static_cast<double>(steps)};
    for (int64_t step = 0; step < steps; ++step) {
      Token next = tokens_.back() + 1;
      for (bool guesses = drafts_.begin(tokens_, 99, extra, kCosts); guesses; ++tally.guesses, ++next)
        guesses = drafts_.take(std::bernoulli_distribution(acceptance)(random_) ? next : 0, confidence);
      tally.drafts += static_cast<double>(drafts_.drafts().size());
      for (size_t i = 0;
           i == 0 || (i <= drafts_.drafts().size() && drafts_.drafts()[i - 1] == tokens_.back());
           ++i, ++tally.tokens)
        tokens_.push_back(tokens_.back() + 1);
    }
    return tally;
  }

 private:
  HeadDrafts drafts_;
  std::vector<Token> tokens_{1};
  std::mt19937 random_{1};
};

TEST(HeadDrafts, ComesCloseToTheBestFixedDepthWhateverTheHeadClaims) {
  for (const double acceptance : {0.0, 0.3, 0.6, 0.8, 1.0}) {
    double best = 1;
    double tokens = 1;
    for (int depth = 1; depth <= kMaxProposedDrafts; ++depth) {
      tokens += std::pow(acceptance, depth);
      best = std::max(best, tokens / (1 + depth * (kCosts.verify + kGuessCost)));
    }
    for (const float confidence : {0.4F, 1.0F})
      EXPECT_GT(Decoding().run(300, acceptance, confidence).speed(), 0.94 * best)
          << acceptance << ", " << confidence;
  }
}

TEST(HeadDrafts, AHeadThatDoesNotPayIsOnlyProbedUntilItDoes) {
  for (const float confidence : {0.0F, 1.0F}) {
    Decoding decoding;
    decoding.run(50, 0, confidence);
    const Tally idle = decoding.run(200, 0, confidence);
    EXPECT_EQ(idle.drafts, 0);
    EXPECT_EQ(idle.guesses, 25);
    decoding.run(150, 1, 1);
    EXPECT_GT(decoding.run(10, 1, 1).tokens, 60);
  }
}

TEST(HeadDrafts, ABatchDraftsLessAndALargeOneNeverRunsTheHead) {
  EXPECT_LT(Decoding().run(100, 0.8, 0.8F, -2).drafts, Decoding().run(100, 0.8, 0.8F).drafts / 2);
  EXPECT_EQ(Decoding().run(100, 1, 1, -6).guesses, 0);
}

TEST(HeadDrafts, StopsAtADoubtfulGuessAndAtTheLimit) {
  const std::vector<Token> tokens{1};
  HeadDrafts drafts;
  ASSERT_TRUE(drafts.begin(tokens, 7, 0, kCosts));
  EXPECT_TRUE(drafts.take(2, 0.9F));
  EXPECT_FALSE(drafts.take(3, 0.1F));
  EXPECT_THAT(drafts.drafts(), ElementsAre(2));

  ASSERT_TRUE(drafts.begin(tokens, 1, 0, kCosts));  // as after an abandoned step
  EXPECT_FALSE(drafts.take(4, 1));
  EXPECT_THAT(drafts.drafts(), ElementsAre(4));
  EXPECT_FALSE(drafts.begin(tokens, 0, 0, kCosts));
  EXPECT_THAT(drafts.drafts(), IsEmpty());
}

TEST(HeadDrafts, AGoodMatchGoesFirstAndAPoorOneStandsInForADoubtfulGuess) {
  const auto repeating = [](int64_t count) {
    std::vector<Token> tokens(40 + count);
    std::iota(tokens.begin(), tokens.begin() + 40, 1);
    std::iota(tokens.begin() + 40, tokens.end(), 1);
    return tokens;
  };
  HeadDrafts drafts;
  EXPECT_FALSE(drafts.begin(repeating(15), 7, 0, kCosts));
  EXPECT_THAT(drafts.drafts(), SizeIs(7));
  EXPECT_FALSE(drafts.begin(repeating(9), 7, -1, kCosts));

  ASSERT_TRUE(drafts.begin(repeating(7), 7, 0, kCosts));
  drafts.take(99, 0.01F);
  EXPECT_THAT(drafts.drafts(), ElementsAre(8, 9, 10));
  ASSERT_TRUE(drafts.begin(repeating(7), 7, 0, kCosts));
  drafts.take(99, 0.9F);
  EXPECT_THAT(drafts.drafts(), ElementsAre(99));
}

TEST(DraftVocabulary, HasTheFirstTokensAndTheNeighboursOfTheLatest) {
  std::vector<Token> context{5, 32768, 100000, 100040, 200000};
  DraftVocabulary vocabulary(context);
  EXPECT_THAT(vocabulary.ranges(),
              ElementsAre(FieldsAre(0, 32832), FieldsAre(99968, 100096), FieldsAre(200000, 200064)));
  EXPECT_EQ(vocabulary.size(), 32768 + 4 * 64);

  context.resize(context.size() + 8191);
  DraftVocabulary later(context);
  EXPECT_THAT(later.ranges(), ElementsAre(FieldsAre(0, 32768), FieldsAre(200000, 200064)));
  later.join(vocabulary);
  EXPECT_EQ(later.size(), vocabulary.size());
}

}  // namespace
}  // namespace farspan
