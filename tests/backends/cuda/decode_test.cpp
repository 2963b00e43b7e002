// An engine's steps of decode on a GPU: graphs, their padding, running ahead, and sampling on the device.

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "backends/cuda/simulator.h"
#include "engine/harness.h"
#include "engine/runner.h"

namespace farspan::test {
namespace {

using cuda::simulator::counts;
using cuda::simulator::Counts;

SamplingParams penalised(uint64_t seed, int64_t max_tokens) {
  return {.temperature = 0.8,
          .seed = seed,
          .max_tokens = max_tokens,
          .logprobs = 0,
          .frequency_penalty = 0.5,
          .repetition_penalty = 1.2};
}

class CudaDecode : public testing::Test {
 protected:
  static EngineOptions on_gpu(EngineOptions options) {
    options.device = "cuda";
    options.max_model_len = 256;
    options.num_gpu_blocks = options.num_gpu_blocks.value_or(32);
    return options;
  }
  Engine open(const EngineOptions& options = {}) const { return Engine(checkpoint.path(), on_gpu(options)); }
  // Each job runs alone, op by op.
  std::vector<Completion> plainly(const std::vector<Job>& jobs) const {
    Engine engine = open({.max_num_seqs = 1, .enable_prefix_caching = false, .enforce_eager = true});
    return run_together(engine, jobs);
  }
  void expect_plain(const std::vector<Completion>& completions, const std::vector<Job>& jobs) const {
    const std::vector<Completion> expected = plainly(jobs);
    for (size_t i = 0; i < jobs.size(); ++i) EXPECT_TRUE(same(completions[i], expected[i])) << i;
  }

  TinyCheckpoint checkpoint{TinyModel{.layers = 1}};
};

TEST(DecodeGraphs, PadsToFewSizes) {
  std::set<size_t> sizes;
  Batch batch;
  batch.query_starts = {0};
  batch.table_width = 3;
  while (batch.tokens.size() < 130) {
    batch.tokens.push_back(7);
    batch.positions.push_back(40);
    batch.query_starts.push_back(batch.query_starts.back() + 1);
    batch.block_table.insert(batch.block_table.end(), {1, 2, 3});
    const Batch padded = DecodeGraphs::padded(batch, ModelSpec());
    sizes.insert(padded.tokens.size());
    EXPECT_EQ(padded.block_table.size(), 4 * padded.tokens.size());
  }
  EXPECT_THAT(sizes, testing::ElementsAre(1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160));
}

TEST_F(CudaDecode, RequestsThatLeaveOneByOneShareAFewGraphs) {
  std::vector<Job> jobs;
  for (uint32_t i = 0; i < 7; ++i) jobs.push_back({tiny_tokens(2 + i % 3, i), penalised(i, 3 + 2 * i)});
  Engine engine = open();
  const Counts before = counts();
  const std::vector<Completion> completions = run_together(engine, jobs);
  EXPECT_EQ(counts().captures - before.captures, 3);  // of 8, 4 and 2 rows; 1 comes only once
  expect_plain(completions, jobs);
}

TEST_F(CudaDecode, AStepWaitsOnceAndDownloadsNothing) {
  Engine engine = open();
  engine.submit(tiny_tokens(3), penalised(1, 9));
  for (int step = 0; step < 3; ++step) engine.step();
  const Counts before = counts();
  for (int step = 0; step < 4; ++step) EXPECT_EQ(engine.step().size(), 1);
  EXPECT_EQ(counts().waits - before.waits, 4);
  EXPECT_EQ(counts().replays - before.replays, 4);
  EXPECT_EQ(counts().bytes_to_host, before.bytes_to_host);
}

// The last step finds its pass queued, and queues none.
TEST_F(CudaDecode, RunsOneStepAheadAcrossPagesAndNotPastTheLastToken) {
  const Job job{tiny_tokens(34), penalised(1, 18)};
  Engine engine = open({.kvcache_block_size = 16});
  engine.submit(job.prompt, job.params);
  Tokens tokens;
  std::vector<int64_t> replays;
  while (!engine.idle()) {
    const int64_t before = counts().replays;
    for (const Update& update : engine.step()) tokens.push_back(update.token.value());
    replays.push_back(counts().replays - before);
  }
  std::vector<int64_t> expected(18, 1);
  expected.front() = expected.back() = 0;
  EXPECT_EQ(replays, expected);
  EXPECT_EQ(tokens, plainly({job})[0].tokens);
}

TEST_F(CudaDecode, AStopACancellationAndAnArrivalWasteNoPassAndChangeNoBit) {
  std::vector<Job> jobs;
  for (uint32_t i = 0; i < 5; ++i) jobs.push_back({tiny_tokens(4, i), penalised(i, 10)});
  jobs[0].params.stop_token_ids = {plainly({jobs[0]})[0].tokens[3]};
  const std::vector<Completion> expected = plainly(jobs);
  ASSERT_EQ(expected[0].finish_reason, FinishReason::stop);

  Engine engine = open();
  for (int i = 0; i < 4; ++i) engine.submit(jobs[i].prompt, jobs[i].params);
  std::vector<Completion> completions(5);
  int64_t passes_while_arriving = -1;
  for (int step = 0; !engine.idle(); ++step) {
    if (step == 5) engine.cancel(2);
    if (step == 6) engine.submit(jobs[4].prompt, jobs[4].params);
    const Counts before = counts();
    for (const Update& update : engine.step()) {
      completions[update.request].tokens.push_back(update.token.value());
      completions[update.request].logprobs.push_back(update.logprobs);
      completions[update.request].finish_reason = update.finish_reason;
    }
    if (step == 6)
      passes_while_arriving = counts().replays - before.replays + std::ssize(completions[4].tokens);
  }
  EXPECT_EQ(passes_while_arriving, 0);
  for (const int i : {0, 1, 3, 4}) EXPECT_TRUE(same(completions[i], expected[i])) << i;
}

// The pass that ran ahead of the stop token has written to a page that the next request takes, or shares.
TEST_F(CudaDecode, APassThatIsNotNeededLeavesNoTrace) {
  Job first{tiny_tokens(12), penalised(1, 9)};
  const Tokens free = plainly({first})[0].tokens;
  first.params.stop_token_ids = {free[4]};
  Job second{first.prompt, penalised(2, 4)};
  second.prompt.insert(second.prompt.end(), free.begin(), free.begin() + 4);
  second.prompt.push_back((free[4] + 1) % kTinyVocabulary);

  Engine engine = open({.kvcache_block_size = 16, .num_gpu_blocks = 2});
  ASSERT_EQ(run_together(engine, {first})[0].tokens.size(), 5);
  const std::vector<Completion> resumed = run_together(engine, {second});
  EXPECT_EQ(resumed[0].cached_tokens, 16);
  expect_plain(resumed, {second});
}

TEST_F(CudaDecode, DraftsReplayGraphsAndChangeNoBit) {
  // A bonus for repeating makes drafts that are right.
  const Tokens prompt{1, 2, 3, 4, 1, 2, 3, 4, 1, 2, 3, 4, 1, 2};
  SamplingParams params = penalised(1, 24);
  params.frequency_penalty = -2;
  const std::vector<Job> jobs{{prompt, params}};
  Engine engine = open({.speculative = "ngram"});
  const std::vector<Completion> completions = run_together(engine, jobs);
  EXPECT_GT(engine.stats().accepted_drafts, 0);
  expect_plain(completions, jobs);

  const int64_t replays = counts().replays;
  const int64_t steps = engine.stats().steps;
  run_together(engine, jobs);
  EXPECT_EQ(counts().replays - replays, engine.stats().steps - steps - 1);
}

TEST_F(CudaDecode, AHookOnTheLogitsChangesNothingUnlessItPatchesThem) {
  Job job{tiny_tokens(5), penalised(1, 4)};
  job.params.prompt_logprobs = 1;
  Engine engine = open();
  bool bans = false;
  engine.add_hook("logits", [&](const Tap& tap) {
    for (int64_t row = 0; bans && row < tap.value.shape[0]; ++row)
      std::fill_n(tap.value.at<float>(row), kTinyVocabulary - 1, -INFINITY);
    return bans;
  });
  expect_plain(run_together(engine, {job}), {job});
  bans = true;
  EXPECT_EQ(run_together(engine, {job})[0].tokens, Tokens(4, kTinyVocabulary - 1));
}

TEST_F(CudaDecode, PromptLogprobsAreThoseOfTheLogitsAcrossSlices) {
  const Tokens prompt = tiny_tokens(132);
  Engine engine = open();
  const Completion completion = engine.generate(prompt, {.max_tokens = 1, .prompt_logprobs = 0});
  const std::vector<float> logits = engine.logits(prompt);
  ASSERT_EQ(completion.prompt_logprobs.size(), 131);
  for (size_t position = 0; position < 131; ++position) {
    double total = 0;
    for (Token token = 0; token < kTinyVocabulary; ++token)
      total += std::exp(double{logits[position * kTinyVocabulary + token]});
    const double expected = logits[position * kTinyVocabulary + prompt[position + 1]] - std::log(total);
    EXPECT_THAT(
        completion.prompt_logprobs[position],
        testing::ElementsAre(testing::Pair(prompt[position + 1], testing::FloatNear(expected, 2e-6F))));
  }
}

TEST_F(CudaDecode, AGraphOutlivesTheGrowthOfTheArena) {
  Runner runner(checkpoint.path(), on_gpu({}));
  Scheduler scheduler(runner.scheduler_options());
  scheduler.add(0, tiny_tokens(1), 0);
  const StepPlan plan = scheduler.plan();
  const auto logits = [&] {
    std::vector<float> row;
    const auto keep = [&](std::span<const LogitsRow> rows) {
      row.assign(rows.back().logits.begin(), rows.back().logits.end());
    };
    runner.run(plan, {keep}, [] {}, {});
    return row;
  };
  const std::vector<float> eager = logits();
  EXPECT_EQ(logits(), eager);
  runner.pass(plan, [](Pass& pass) {
    pass.ops.zeros({1 << 16});
    pass.ops.zeros({(256 << 20) / 4 - (1 << 16)});  // This no longer fits the first block.
  });
  const Counts before = counts();
  EXPECT_EQ(logits(), eager);
  EXPECT_EQ(counts().replays, before.replays + 1);
  EXPECT_EQ(counts().captures, before.captures);
}

}  // namespace
}  // namespace farspan::test
