// What runs side by side in a step, and what other threads can do meanwhile.

#include "engine/step_loop.h"

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <stdexcept>
#include <thread>

#include "engine/harness.h"

namespace farspan {
namespace {

// Only a test that fails waits so long.
constexpr std::chrono::seconds kGivingUp{30};

// Each mask waits until all the constraints that share `arrivals` are making theirs.
class MeetingConstraint final : public TokenConstraint {
 public:
  MeetingConstraint(std::atomic<int>& arrivals, int parties) : arrivals_(arrivals), parties_(parties) {}

  void restrict(std::span<const Token> generated, std::span<uint32_t> /*allowed*/) override {
    const auto deadline = std::chrono::steady_clock::now() + kGivingUp;
    for (++arrivals_; arrivals_ < parties_ * (std::ssize(generated) + 1); std::this_thread::yield()) {
      if (std::chrono::steady_clock::now() > deadline) throw std::logic_error("masks are made one by one");
    }
  }

 private:
  std::atomic<int>& arrivals_;
  int parties_;
};

class ThrowingConstraint final : public TokenConstraint {
 public:
  void restrict(std::span<const Token> /*generated*/, std::span<uint32_t> /*allowed*/) override {
    if (!std::exchange(has_thrown_, true)) throw std::runtime_error("no mask");
  }

 private:
  bool has_thrown_ = false;
};

TEST(StepLoop, MakesTheMasksOfABatchSideBySideAndChangesNoDraw) {
  const TinyCheckpoint checkpoint(Family::qwen3);
  std::atomic<int> arrivals = 0;
  std::vector<Job> jobs;
  for (uint32_t seed = 1; seed <= 3; ++seed) {
    Job& job = jobs.emplace_back(Job{tiny_tokens(9, seed), sampled(seed, 4)});
    job.params.ignore_eos = true;
    job.params.prompt_logprobs = 2;
  }
  Engine alone(checkpoint.path(), {.threads = 1});
  const std::vector<Completion> expected = run_together(alone, jobs);

  for (Job& job : jobs) job.params.constraint = std::make_shared<MeetingConstraint>(arrivals, 3);
  Engine engine(checkpoint.path(), {.threads = 3});
  const std::vector<Completion> found = run_together(engine, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) EXPECT_TRUE(same(found[i], expected[i]));
}

TEST(StepLoop, AnExceptionOnAWorkerAbandonsTheStep) {
  const TinyCheckpoint checkpoint(Family::qwen3);
  Engine engine(checkpoint.path(), {.threads = 3});
  const Completion expected = engine.generate(tiny_tokens(9), sampled(1, 4));
  SamplingParams throwing = sampled(1, 4);
  throwing.constraint = std::make_shared<ThrowingConstraint>();
  engine.submit(tiny_tokens(9), sampled(1, 4));
  engine.submit(tiny_tokens(9), throwing);
  EXPECT_THROW(engine.step(), std::runtime_error);
  const std::map<RequestId, Completion> completions = drain(engine);
  ASSERT_EQ(completions.size(), 2);
  for (const auto& [id, completion] : completions) EXPECT_TRUE(same(completion, expected));
}

// It steps the engine on every thread that it finds itself on.
class SteppingConstraint final : public TokenConstraint {
 public:
  SteppingConstraint(Engine& engine, std::atomic<int>& arrivals) : engine_(engine), meeting_(arrivals, 2) {}

  void restrict(std::span<const Token> generated, std::span<uint32_t> allowed) override {
    meeting_.restrict(generated, allowed);
    EXPECT_TRUE(refuses([&] { engine_.step(); }, {"must not step the engine"}));
  }

 private:
  Engine& engine_;
  MeetingConstraint meeting_;
};

TEST(StepLoop, RefusesAConstraintThatStepsItFromAnyThread) {
  const TinyCheckpoint checkpoint(Family::qwen3);
  Engine engine(checkpoint.path(), {.threads = 2});
  std::atomic<int> arrivals = 0;
  for (int request = 0; request < 2; ++request)
    engine.submit(tiny_tokens(9),
                  {.max_tokens = 1, .constraint = std::make_shared<SteppingConstraint>(engine, arrivals)});
  drain(engine);
  EXPECT_EQ(arrivals, 2);
}

class ThreadNotingConstraint final : public TokenConstraint {
 public:
  void restrict(std::span<const Token> /*generated*/, std::span<uint32_t> /*allowed*/) override {
    std::this_thread::sleep_for(std::chrono::milliseconds(2));  // Another thread has time to take a request.
    if (std::this_thread::get_id() != home_) ++calls_elsewhere;
  }

  std::atomic<int> calls_elsewhere = 0;

 private:
  std::thread::id home_ = std::this_thread::get_id();
};

TEST(StepLoop, AConstraintThatRequestsShareStaysOnOneThread) {
  const TinyCheckpoint checkpoint(Family::qwen3);
  Engine engine(checkpoint.path(), {.threads = 3});
  const auto shared = std::make_shared<ThreadNotingConstraint>();
  for (int request = 0; request < 3; ++request)
    engine.submit(tiny_tokens(9), {.max_tokens = 3, .constraint = shared});
  drain(engine);
  EXPECT_EQ(shared->calls_elsewhere, 0);
}

// Its first write of pages waits for `release`.
class SlowWriter final : public Runner {
 public:
  using Runner::Runner;

  void write_pages(bool /*all*/) override {
    if (std::exchange(has_written_, true)) return;
    writing.set_value();
    was_released = release.get_future().wait_for(kGivingUp) == std::future_status::ready;
  }

  std::promise<void> writing;
  std::promise<void> release;
  bool was_released = false;

 private:
  bool has_written_ = false;
};

TEST(StepLoop, NoCallWaitsForTheDiskAndNoUpdateComesBeforeIt) {
  const TinyCheckpoint checkpoint(Family::qwen3);
  SlowWriter runner(checkpoint.path(), {.threads = 1});
  StepLoop loop(runner);
  const Tokens prompt = tiny_tokens(9);
  const auto add = [&] {
    return loop.add(prompt, std::make_shared<LogitsRequest>(9, 1, kTinyVocabulary), kEngineMailbox);
  };
  const RequestId finished = add();
  const RequestId cancelled_late = add();
  std::thread stepper([&] { loop.advance(kEngineMailbox, Until::one_step, {}); });
  runner.writing.get_future().wait();

  EXPECT_TRUE(loop.take(kEngineMailbox).empty());
  loop.cancel(cancelled_late);
  loop.cancel(add());
  add();
  EXPECT_EQ(loop.stats().waiting, 2);
  runner.release.set_value();
  stepper.join();

  EXPECT_TRUE(runner.was_released);
  const std::vector<Update> updates = loop.take(kEngineMailbox);
  ASSERT_EQ(updates.size(), 1);
  EXPECT_EQ(updates[0].request, finished);
  EXPECT_EQ(loop.stats().waiting, 1);
  EXPECT_EQ(loop.stats().pages_live, 0);
}

}  // namespace
}  // namespace farspan
