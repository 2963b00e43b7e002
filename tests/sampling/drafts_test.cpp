#include "sampling/drafts.h"

#include <gmock/gmock.h>

#include <numeric>

#include "engine/harness.h"

namespace farspan {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::SizeIs;

// After a context that counts from 1 to 40.
Tokens drafts_after(const Tokens& end, int64_t limit = 7, int64_t extra = 0) {
  Tokens tokens(40);
  std::iota(tokens.begin(), tokens.end(), 1);
  tokens.insert(tokens.end(), end.begin(), end.end());
  return draft_from_context(tokens, limit, extra);
}

TEST(DraftFromContext, GrowsWithTheMatch) {
  EXPECT_THAT(drafts_after({4, 5}), IsEmpty());
  EXPECT_THAT(drafts_after({3, 4, 5}), ElementsAre(6));
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7}), ElementsAre(8, 9, 10));
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7}, 2), ElementsAre(8, 9));
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}), SizeIs(7));
  EXPECT_THAT(draft_from_context(Tokens(100, 4), 99, 0), ElementsAre(4, 4, 4, 4, 4, 4, 4));
}

TEST(DraftFromContext, TakesExtraDraftsOnlyFromAMatch) {
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7}, 7, -3), IsEmpty());
  EXPECT_THAT(drafts_after({5}, 7, 2), ElementsAre(6, 7));
  EXPECT_THAT(drafts_after({99}, 7, 2), IsEmpty());
  EXPECT_THAT(draft_from_context(Tokens{4}, 7, 2), IsEmpty());
}

TEST(DraftFromContext, KeepsItsPlaceAcrossAnEdit) {
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7, 8, 99}), ElementsAre(10, 11));     // replaced
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7, 8, 99, 9}), ElementsAre(10, 11));  // added
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7, 8, 10}), ElementsAre(11, 12));     // left out
  EXPECT_THAT(drafts_after({1, 2, 3, 4, 5, 6, 7, 8, 96, 97, 98, 99}), IsEmpty());
}

TEST(DraftFromContext, PrefersTheCloserMatchAndThenTheLater) {
  EXPECT_THAT(drafts_after({99, 3, 4, 5, 77, 99, 3, 4, 5}, 1), ElementsAre(77));
  EXPECT_THAT(drafts_after({99, 3, 4, 5, 77, 2, 3, 4, 5}, 1), ElementsAre(6));
  EXPECT_THAT(drafts_after({99, 3, 4, 5, 77, 88, 89, 90, 91, 92, 3, 4, 5}, 1), ElementsAre(77));
}

// A negative penalty makes even a random model repeat itself.
Job repeating_job(uint32_t seed, double temperature) {
  Job job{tiny_tokens(120, seed), sampled(seed, 60)};
  job.params.temperature = temperature;
  job.params.presence_penalty = -2;
  job.params.top_k = 2;
  return job;
}

TEST(Speculation, GivesTheTokensAndLogitsOfPlainDecoding) {
  for (const Family family : {Family::qwen3, Family::deepseek_v32, Family::deepseek_v4, Family::qwen3_5}) {
    const TinyCheckpoint checkpoint(family);
    Engine plain(checkpoint.path(), {.threads = 1});
    Engine drafting(checkpoint.path(), {.threads = 1, .kvcache_block_size = 16, .speculative = "ngram"});
    const std::vector jobs{repeating_job(1, 0), repeating_job(2, 1)};
    int asked = 0;
    const std::vector<Completion> together = run_together(drafting, jobs, [&] { return ++asked % 23 == 0; });
    for (size_t i = 0; i < jobs.size(); ++i)
      EXPECT_TRUE(same(together[i], plain.generate(jobs[i].prompt, jobs[i].params)));
    const Stats stats = drafting.stats();
    EXPECT_GT(stats.accepted_drafts, family == Family::qwen3_5 ? 5 : 20);  // That one repeats itself less.
    EXPECT_GT(stats.drafted_tokens, stats.accepted_drafts);
    EXPECT_EQ(stats.generated_tokens, 120);

    // No row of a wrong draft is left for a later request to find.
    Tokens longer = jobs[1].prompt;
    longer.insert(longer.end(), together[1].tokens.begin(), together[1].tokens.end());
    const Completion again = drafting.generate(longer, sampled(3, 2));
    EXPECT_GE(again.cached_tokens, 128);
    EXPECT_TRUE(same(again, plain.generate(longer, sampled(3, 2))));
  }
}

TEST(Speculation, EndsWherePlainDecodingDoesAndShowsHooksNoDraft) {
  const TinyCheckpoint checkpoint;
  Engine plain(checkpoint.path(), {.threads = 1, .max_model_len = 150});
  Engine drafting(checkpoint.path(), {.threads = 1, .max_model_len = 150, .speculative = "ngram"});
  Job job = repeating_job(1, 0);
  for (const int64_t limit : {17, 18, 19, 1000}) {
    job.params.max_tokens = limit;
    EXPECT_TRUE(same(drafting.generate(job.prompt, job.params), plain.generate(job.prompt, job.params)))
        << limit;
  }
  const int64_t drafted = drafting.stats().drafted_tokens;
  EXPECT_GT(drafted, 0);
  drafting.add_hook("logits", [](const Tap&) { return false; });
  EXPECT_TRUE(same(drafting.generate(job.prompt, job.params), plain.generate(job.prompt, job.params)));
  EXPECT_EQ(drafting.stats().drafted_tokens, drafted);
}

}  // namespace
}  // namespace farspan
