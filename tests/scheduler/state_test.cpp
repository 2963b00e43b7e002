// Which snapshots of recurrent state are kept, and what a request then computes again.

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "scheduler/simulation.h"

namespace farspan {
namespace {

using Prompt = std::vector<int32_t>;

// A slot weighs as much as 3,200 tokens, as that of Qwen3.5-27B does.
constexpr int64_t kSlotPages = 25;

SchedulerOptions with_state(int64_t pages, int64_t snapshots) {
  return {.cache = {.pages = pages,
                    .state = {.reserved_slots = 2,
                              .max_slots = 2 + pages / kSlotPages,
                              .slot_pages = kSlotPages,
                              .max_snapshots = snapshots}}};
}

Prompt followed_by(Prompt prompt, int32_t token, int64_t count) {
  prompt.insert(prompt.end(), count, token);
  return prompt;
}

// Returns how many of the prompt's tokens were computed. The answer repeats its last token.
int64_t computed_for(Simulation& simulation, const Prompt& prompt, int64_t answer = 1) {
  const int64_t before = simulation.tokens_reused;
  simulation.run_until_done(simulation.add(prompt, answer));
  return std::ssize(prompt) - (simulation.tokens_reused - before);
}

TEST(StateSnapshots, TheNextTurnFollowsAPromptWhoseEndWasRewritten) {
  for (const int64_t snapshots : {4, 64}) {
    Simulation simulation(with_state(2048, snapshots));
    Prompt history = repeated({0}, 1000);
    computed_for(simulation, followed_by(history, -1, 4), 140);
    // Each turn is one token longer than two pages, so the prompts end at each place near the end of a page.
    for (int32_t turn = 1; turn <= 32; ++turn) {
      history = followed_by(history, turn, 257);
      EXPECT_LE(computed_for(simulation, followed_by(history, -1, 4), 140), 257 + 4 + 127) << turn;
    }
  }
}

TEST(StateSnapshots, ConversationsThatTakeTurnsAmongShortRequestsKeepWhatTheyNeedNext) {
  Simulation simulation(with_state(2048, 13));
  std::vector histories{repeated({1}, 1000), repeated({2}, 1000), repeated({3}, 1000)};
  for (int32_t turn = 0, other = 100; turn < 14; ++turn) {
    for (Prompt& history : histories) {
      EXPECT_LE(computed_for(simulation, followed_by(history, -1, 2), 140), turn == 0 ? 1002 : 702 + 127)
          << turn;
      history = followed_by(history, turn, 700);
      for (int i = 0; i < 3; ++i) computed_for(simulation, repeated({other++}, 140));
    }
  }
}

TEST(StateSnapshots, APromptThatWasScoredIsReused) {
  Simulation simulation(with_state(2048, 64));
  simulation.run_until_done(simulation.add(repeated({0}, 1502), 1, 0));
  EXPECT_LE(computed_for(simulation, followed_by(repeated({0}, 1300), 1, 10)), 10 + 512);
}

// A template keeps the reasoning between tool calls, and drops it all at the user's next message.
TEST(StateSnapshots, TheNextMessageFollowsATurnOfManyToolCalls) {
  Simulation simulation(with_state(2048, 64));
  const Prompt asked = repeated({0}, 3000);
  Prompt history = asked;
  for (int32_t call = 1; call <= 30; ++call) {
    computed_for(simulation, history = followed_by(history, -1, 4), 100);
    history = followed_by(followed_by(history, -1, 100), call, 400);
  }
  EXPECT_LE(computed_for(simulation, followed_by(asked, 1, 500)), 500 + 127);
}

TEST(StateSnapshots, AnAnswerThatIsKeptIsNotComputedAgain) {
  Simulation simulation(with_state(2048, 64));
  computed_for(simulation, repeated({0}, 100), 1000);
  EXPECT_EQ(computed_for(simulation, followed_by(repeated({0}, 1100), 1, 10)), 1110 - 1024);
}

TEST(StateSnapshots, ANewQuestionFollowsItsDocumentEvenWithOneSnapshot) {
  for (const int64_t snapshots : {1, 64}) {
    for (int64_t length = 4000; length < 4300; length += 37) {
      Simulation simulation(with_state(2048, snapshots));
      const Prompt document = repeated({0}, length);
      computed_for(simulation, followed_by(document, 1, 220), 20);
      EXPECT_LE(computed_for(simulation, followed_by(document, 1, 220), 20), 512);
      EXPECT_LE(computed_for(simulation, followed_by(document, 2, 200), 20), 200 + 512) << length;
      EXPECT_LE(computed_for(simulation, followed_by(document, 3, 5), 20), 5 + 512) << length;
    }
  }
}

TEST(StateSnapshots, ASystemPromptThatWasSeenTwiceOutlastsManyConversations) {
  Simulation simulation(with_state(2048, 6));
  const Prompt system = repeated({0}, 3000);
  for (int32_t conversation = 1; conversation <= 8; ++conversation) {
    Prompt history = followed_by(system, conversation, 900);
    const int64_t computed = computed_for(simulation, history);
    EXPECT_EQ(computed, conversation <= 2 ? 3900 : 900 + 3000 % 128);
    for (int turn = 0; turn < 4; ++turn) computed_for(simulation, history = followed_by(history, -1, 700));
  }
}

TEST(StateSnapshots, AnEditGoesBackAtMostOneIntervalAndFewerSnapshotsAreSpreadOut) {
  for (const auto& [snapshots, max_lost] :
       {std::pair<int64_t, int64_t>{64, kSnapshotInterval}, {8, 16'384}}) {
    Simulation simulation(with_state(2048, snapshots));
    const Prompt prompt = repeated({0}, 50'000);
    computed_for(simulation, prompt);
    for (int64_t shared = 0; shared < 50'000; shared += 500)
      EXPECT_LT(shared - simulation.scheduler.page_manager().match({std::span(prompt).first(shared)}),
                max_lost);
  }
}

TEST(StateSnapshots, ACancelledPromptGoesOnFromItsLastStep) {
  Simulation simulation(with_state(2048, 64));
  const Prompt prompt = repeated({0}, 9000);
  const SequenceId id = simulation.add(prompt, 1);
  simulation.step();
  simulation.start_step();
  simulation.remove(id);
  EXPECT_EQ(computed_for(simulation, prompt), 9000 - 2048);
}

TEST(StateSnapshots, TheyGiveWayToARequestThatNeedsEveryPage) {
  Simulation simulation(with_state(100, 2));
  computed_for(simulation, repeated({0}, 1000));
  EXPECT_EQ(simulation.scheduler.page_manager().states().slots_in_use(), 2);
  computed_for(simulation, repeated({0}, 100 * 128));
  EXPECT_EQ(simulation.scheduler.page_manager().states().borrowed_pages(), 0);
}

TEST(StateSnapshots, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  Simulation simulation(with_state(2048, 64));
  for (int32_t i = 1; i <= 4; ++i) simulation.add(followed_by(repeated({0}, 896), i, 1000), 1);
  simulation.run_all();
  EXPECT_EQ(simulation.tokens_reused, 3 * 896);
}

RC_GTEST_PROP(StateSnapshots, AnyTrafficFindsItsStateWithinOneBudget, ()) {
  PageManagerOptions cache = pick_cache();
  cache.pages = pick(1, 40);
  const int64_t slot_pages = pick(1, 6);
  cache.state = {.reserved_slots = 2,
                 .max_slots = 2 + cache.pages / slot_pages,
                 .slot_pages = slot_pages,
                 .max_snapshots = cache.reuse_prefixes ? pick(1, 8) : 0,
                 .max_drafts = kMaxDrafts};
  run_any_traffic(cache);
}

}  // namespace
}  // namespace farspan
