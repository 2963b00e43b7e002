// Engines on real MPI ranks. tests/python/engine/test_ranks.py compares their numbers, and kills them.

#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <future>

#include "engine/counting_constraint.h"
#include "engine/harness.h"
#include "support/paths.h"

namespace farspan {
namespace {

class Ranks : public testing::Test {
 protected:
  void SetUp() override {
    if (*test::kWorker == '\0') GTEST_SKIP() << "this build has no MPI";
    setenv("FARSPAN_WORKER", test::kWorker, 1);  // NOLINT(concurrency-mt-unsafe): no thread runs yet
  }

  static EngineOptions on_two(EngineOptions options = {}) {
    options.tensor_parallel_size = 2;
    options.threads = 1;
    return options;
  }
};

TEST_F(Ranks, GiveTheSameBitsHoweverARequestIsRun) {
  const TinyCheckpoint checkpoint(Family::qwen3_moe);
  const std::vector<Job> jobs{{tiny_tokens(300, 1), sampled(1, 5)}, {tiny_tokens(20, 2), sampled(2, 9)}};
  Engine whole(checkpoint.path(), on_two());
  Engine chunked(checkpoint.path(), on_two({.max_num_batched_tokens = 37, .kvcache_block_size = 16}));
  const std::vector<Completion> together = run_together(chunked, jobs);
  for (size_t i = 0; i < jobs.size(); ++i)
    EXPECT_TRUE(same(whole.generate(jobs[i].prompt, jobs[i].params), together[i]));

  const Completion again = whole.generate(jobs[0].prompt, jobs[0].params);
  EXPECT_EQ(again.cached_tokens, 256);
  EXPECT_TRUE(same(again, together[0]));

  // Each of these threads has a channel, and any of them may step for the others.
  std::vector<std::future<Completion>> threads;
  for (int i = 0; i < 4; ++i)
    threads.push_back(
        std::async(std::launch::async, [&] { return whole.generate(jobs[1].prompt, jobs[1].params); }));
  for (auto& thread : threads) EXPECT_TRUE(same(thread.get(), together[1]));
  EXPECT_EQ(whole.stats().pages_live, 0);
}

TEST_F(Ranks, AskTheCallersConstraintAndKeepSaltsApart) {
  const TinyCheckpoint checkpoint;
  const ScratchFolder kv_dir;
  const Tokens prompt = tiny_tokens(300);
  SamplingParams params = sampled(1, 20);
  params.cache_salt = "a";
  Completion expected;
  {
    Engine engine(checkpoint.path(), on_two({.kv_dir = kv_dir.path()}));
    params.constraint = std::make_shared<CountingConstraint>(false);
    expected = engine.generate(prompt, params);
    EXPECT_EQ(params.constraint.use_count(), 1);
    EXPECT_EQ(expected.tokens[1], expected.tokens[0] + 1);
  }
  Engine engine(checkpoint.path(), on_two({.kv_dir = kv_dir.path()}));
  EXPECT_EQ(engine.generate(prompt, sampled(1, 1)).cached_tokens, 0);
  params.constraint = std::make_shared<CountingConstraint>(true);
  engine.submit(prompt, std::exchange(params, {}));
  const Completion predicted = drain(engine).begin()->second;
  EXPECT_TRUE(same(predicted, expected));
  EXPECT_EQ(predicted.cached_tokens, 256);
  EXPECT_EQ(engine.stats().accepted_drafts, 14);
}

TEST_F(Ranks, AbandonAStepTogether) {
  struct Unwelcome {};
  const TinyCheckpoint checkpoint;
  Engine engine(checkpoint.path(), on_two());
  const Tokens tokens = tiny_tokens(40);
  const std::vector<float> expected = engine.logits(tokens);

  EXPECT_TRUE(engine.logits(tokens, {}, [] { return true; }).empty());
  EXPECT_THROW(engine.logits(tokens, {}, []() -> bool { throw Unwelcome(); }), Unwelcome);
  for (const char* tap : {"layers.1.q_roped", "logits"}) {
    const HookId hook = engine.add_hook(tap, [&](const Tap&) -> bool {
      EXPECT_EQ(engine.stats().running, 1);
      EXPECT_TRUE(refuses([&] { engine.step(); }, {"must not step"}));
      throw Unwelcome();
    });
    EXPECT_THROW(engine.logits(tokens), Unwelcome);
    engine.remove_hook(hook);
  }
  EXPECT_EQ(engine.generate(tokens, {}, [](const Update&) { return false; }).finish_reason,
            FinishReason::cancelled);
  EXPECT_TRUE(refuses([&] { engine.submit({}); }, {"the prompt is empty"}));
  EXPECT_TRUE(engine.idle());
  EXPECT_EQ(engine.logits(tokens), expected);
}

// Snapshots of windows and of states go to the disk too.
TEST_F(Ranks, FindTheirCacheAfterARestart) {
  for (const Family family : {Family::deepseek_v4, Family::qwen3_5}) {
    const TinyCheckpoint checkpoint(family);
    const ScratchFolder kv_dir;
    const Job job{tiny_tokens(270), sampled(1, 3)};
    const auto answer = [&] {
      return Engine(checkpoint.path(), on_two({.kv_dir = kv_dir.path()})).generate(job.prompt, job.params);
    };
    const Completion cold = answer();
    const Completion warm = answer();
    EXPECT_EQ(warm.cached_tokens, 256);
    EXPECT_TRUE(same(warm, cold));
  }
}

}  // namespace
}  // namespace farspan
