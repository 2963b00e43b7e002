#include "scheduler/scheduler.h"

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "scheduler/simulation.h"

namespace farspan {
namespace {

// A step of a second holds 500 tokens at the start of a prompt, and 100 at a depth of 16,000.
const SchedulerOptions kRoomy{.cache = {.pages = 1024},
                              .cost = {.flops_per_token = 1e9, .flops_per_key = 2.5e5},
                              .flops_per_second = 5e11};

SchedulerOptions with_pages(int64_t pages) { return {.cache = {.pages = pages, .page_tokens = 16}}; }

TEST(Scheduler, AsksForMoreDraftsWhileItWaitsForTheDiskAndForFewerInABatch) {
  const auto extra_drafts = [](int64_t tokens_in_memory, bool light, int sequences) {
    SchedulerOptions options = kRoomy;
    options.tokens_in_memory = tokens_in_memory;
    options.has_light_attention = light;
    Simulation simulation(options);
    for (int i = 0; i < sequences; ++i) simulation.add(repeated({i}, 16), 10);
    simulation.step();
    return simulation.scheduler.extra_drafts();
  };
  EXPECT_EQ(extra_drafts(12, true, 1), 0);
  EXPECT_EQ(extra_drafts(12, true, 2), 2);
  EXPECT_EQ(extra_drafts(4, true, 1), 2);
  EXPECT_EQ(extra_drafts(4, false, 1), 0);
  EXPECT_EQ(extra_drafts(1000, true, 5), -2);
  EXPECT_EQ(extra_drafts(1000, true, 20), -5);
}

TEST(Scheduler, RunningAheadKeepsANewRequestWaitingForOneStep) {
  Simulation simulation(with_pages(8));
  simulation.runs_ahead = true;
  simulation.add(repeated({1}, 15), 20);
  const auto step = [&] {
    const StepPlan plan = simulation.start_step();
    simulation.finish_step(plan);
    return std::tuple(std::ssize(plan.chunks), std::ssize(plan.next.tokens), plan.next.table_width);
  };
  EXPECT_EQ(step(), std::tuple(1, 0, 0));
  EXPECT_EQ(step(), std::tuple(1, 1, 2));
  simulation.add(repeated({2}, 5), 20);
  EXPECT_EQ(step(), std::tuple(1, 0, 0));
  EXPECT_EQ(step(), std::tuple(2, 0, 0));
  EXPECT_EQ(step(), std::tuple(2, 2, 2));
  simulation.run_all();
}

TEST(Scheduler, AShortRequestDoesNotWaitForALongPrefill) {
  Simulation simulation(kRoomy);
  const SequenceId long_one = simulation.add(repeated({1}, 16'000), 1);
  for (int i = 0; i < 10; ++i) simulation.step();
  EXPECT_LT(simulation.run_until_done(simulation.add(repeated({2}, 100), 1)), 1.1);
  // One full step, then 19 with the minimum of prompt tokens, which take up to 0.3 s at this depth.
  EXPECT_LT(simulation.run_until_done(simulation.add(repeated({3}, 100), 20)), 1 + 19 * 0.3);
  EXPECT_TRUE(simulation.live.contains(long_one));
  simulation.run_all();
}

TEST(Scheduler, LongPromptsThatGetNoTimeTakeNoPlace) {
  SchedulerOptions options = kRoomy;
  options.max_sequences = 4;
  Simulation simulation(options);
  for (int32_t i = 0; i < 8; ++i) simulation.add(repeated({i}, 8'000), 1);
  simulation.step();
  EXPECT_EQ(simulation.scheduler.running(), 1);
  EXPECT_LT(simulation.run_until_done(simulation.add(repeated({9}, 100), 1)), 1.1);
}

TEST(Scheduler, StepsStayShortDeepInAPromptOnceTheSpeedIsMeasured) {
  Simulation simulation(kRoomy);
  simulation.flops_per_second /= 1.4;
  simulation.add(repeated({1}, 16'000), 1);
  for (int i = 0; i < 5; ++i) simulation.step();
  std::vector<double> seconds;
  while (!simulation.live.empty()) seconds.push_back(simulation.step());
  EXPECT_LT(seconds.back(), 1.55);  // it may run over to end the prompt
  seconds.pop_back();
  EXPECT_LT(std::ranges::max(seconds), 1.05);
  EXPECT_GT(std::ranges::min(seconds), 0.9);
}

TEST(Scheduler, AStreamOfShortPromptsDoesNotStarveALongOne) {
  Simulation simulation(kRoomy);
  const SequenceId long_one = simulation.add(repeated({0}, 2'000), 1);
  for (int32_t i = 1; i <= 25 && simulation.live.contains(long_one); ++i) {
    simulation.add(repeated({i}, 400), 1);
    simulation.add(repeated({-i}, 400), 1);
    simulation.step();
  }
  EXPECT_FALSE(simulation.live.contains(long_one));
}

TEST(Scheduler, AStreamOfSmallRequestsDoesNotKeepOutALargeOne) {
  Simulation simulation(with_pages(10));
  simulation.add(repeated({-1}, 8), 4);
  simulation.step();
  const SequenceId large = simulation.add(repeated({0}, 160), 1);
  for (int32_t i = 1; i <= 30 && simulation.live.contains(large); ++i) {
    simulation.add(repeated({i}, 8), 4);
    simulation.step();
  }
  EXPECT_FALSE(simulation.live.contains(large));
}

TEST(Scheduler, SmallRequestsPassOneThatMustWaitAnyway) {
  Simulation simulation(with_pages(100));
  const SequenceId first = simulation.add(repeated({0}, 1'000), 120);
  simulation.add(repeated({1}, 1'000), 120);
  for (int32_t i = 2; i < 50; ++i) simulation.run_until_done(simulation.add(repeated({i}, 8), 1));
  EXPECT_TRUE(simulation.live.contains(first));
  simulation.run_all();
}

TEST(Scheduler, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  Simulation simulation(kRoomy);
  for (int32_t i = 1; i <= 8; ++i) {
    std::vector<int32_t> prompt = repeated({0}, 2'048);
    prompt.insert(prompt.end(), 10, i);
    simulation.add(prompt, 1);
  }
  simulation.run_all();
  EXPECT_EQ(simulation.tokens_computed, 2'048 + 8 * 10);
}

TEST(Scheduler, PreemptsTheYoungestWhichResumesFromWhatIsLeftOfIt) {
  Simulation simulation(with_pages(8));
  const SequenceId oldest = simulation.add(repeated({1}, 60), 20);
  simulation.add(repeated({2}, 60), 20);
  for (int i = 0; i < 20; ++i) simulation.step();
  EXPECT_FALSE(simulation.live.contains(oldest));
  simulation.run_all();
  EXPECT_EQ(simulation.scheduler.preemptions(), 1);
  EXPECT_EQ(simulation.tokens_computed, 2 * 79 + 16);
}

// These are DeepSeek-V4's windows.
SchedulerOptions with_windows() {
  return {
      .cache = {.pages = 1024,
                .windows = {Window::of_last(128), Window::of_groups(4, true), Window::of_groups(128, false)},
                .window_load = {.sequences = 64, .step_tokens = 2048, .snapshots = 64}}};
}

TEST(Scheduler, SnapshotsLieAtDistancesThatDouble) {
  Simulation simulation(with_windows());
  const std::vector<int32_t> prompt = repeated({0}, 32'000);
  simulation.run_until_done(simulation.add(prompt, 1));
  for (int64_t shared = 0; shared <= 32'000; shared += 128) {
    const int64_t lost =
        shared - simulation.scheduler.page_manager().match({std::span(prompt).first(shared)});
    EXPECT_LE(lost, 32'000 - shared) << shared;
  }
  EXPECT_LT(simulation.scheduler.page_manager().windows().pages_in_use(0), 20 * 8);
}

TEST(Scheduler, ASnapshotStaysWhereTwoPromptsParted) {
  constexpr int64_t kShared = 7 * 128;
  for (const bool together : {true, false}) {
    Simulation simulation(with_windows());
    for (int32_t i = 1; i <= 4; ++i) {
      std::vector<int32_t> prompt = repeated({0}, kShared);
      prompt.insert(prompt.end(), 6'000 - 1'000 * i, i);
      simulation.add(prompt, 1);
      if (!together) simulation.run_all();
    }
    simulation.run_all();
    // One after the other, the second prompt finds the first one's pages, but no snapshot near them.
    EXPECT_EQ(simulation.tokens_reused, (together ? 3 : 2) * kShared);
  }
}

RC_GTEST_PROP(Scheduler, AnyTrafficEndsWithTheRightRowsAndNoPageLost, ()) { run_any_traffic(pick_cache()); }

// A pool that ran out of pages would abort.
RC_GTEST_PROP(Scheduler, AnyTrafficFindsItsWindowsWithinTheStatedLoad, ()) {
  PageManagerOptions cache = pick_cache();
  const auto ratio = [&] { return std::min(int64_t{1} << pick(0, 7), cache.page_tokens); };
  cache.windows = {Window::of_last(pick(1, pick(1, 200))), Window::of_groups(ratio(), true),
                   Window::of_groups(ratio(), false)};
  run_any_traffic(cache);
}

}  // namespace
}  // namespace farspan
