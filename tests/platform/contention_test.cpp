#include "platform/contention.h"

#include <gtest/gtest.h>

namespace farspan {
namespace {

using namespace std::chrono_literals;

// A thread whose counters the test moves on.
struct WatchedThread {
  explicit WatchedThread(int threads = 2) : watch(threads) { stretch(1s, 0ms, 0); }

  std::optional<std::chrono::nanoseconds> stretch(std::chrono::milliseconds running,
                                                  std::chrono::milliseconds lost, int64_t preemptions,
                                                  int64_t jobs = 100) {
    usage.at += running + lost;
    usage.running += running;
    usage.preemptions += preemptions;
    return watch.judge(usage, jobs);
  }

  ContentionWatch watch;
  ThreadUsage usage{};
};

TEST(ContentionWatch, RestsLongerWhileABusyProgramStays) {
  WatchedThread thread;
  for (const auto rest : {8ms, 32ms, 128ms, 512ms, 512ms}) {
    EXPECT_EQ(thread.stretch(3ms, 3ms, 1), rest);
    thread.usage.at += rest;
  }
  EXPECT_FALSE(thread.stretch(1s, 0ms, 0));
  EXPECT_EQ(thread.stretch(3ms, 3ms, 1), 8ms);
  EXPECT_FALSE(thread.stretch(3ms, 3ms, 1)) << "a caller asks for one worker at a time";
}

TEST(ContentionWatch, TakesNoOtherDelayForABusyProgram) {
  WatchedThread thread;
  EXPECT_FALSE(thread.stretch(3ms, 3ms, 0)) << "the host of a virtual machine took the time";
  EXPECT_FALSE(thread.stretch(3ms, 3ms, 20)) << "a thread that reads the disk woke often";
  EXPECT_FALSE(thread.stretch(20ms, 2ms, 1)) << "one short interruption";
  ++thread.usage.sleeps;
  EXPECT_FALSE(thread.stretch(3ms, 30ms, 1)) << "the thread slept";
}

TEST(ContentionWatch, KeepsHalfACoreForLongJobsUnlessManyThreadsWouldWait) {
  EXPECT_FALSE(WatchedThread(2).stretch(10ms, 10ms, 3, 1));
  EXPECT_TRUE(WatchedThread(32).stretch(10ms, 10ms, 3, 1));
}

}  // namespace
}  // namespace farspan
