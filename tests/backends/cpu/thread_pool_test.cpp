#include "backends/cpu/runtime/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <vector>

namespace farspan::cpu {
namespace {

TEST(ThreadPool, RunsEachTaskOnceOnAWorkerOfItsOwn) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<bool>> busy(threads);
    for (int job = 0; job < 200; ++job) {
      std::vector<int> runs(job % 23);
      pool.run(std::ssize(runs), job % 2 == 0 ? Schedule::in_ranges : Schedule::in_order,
               [&](int64_t task, int worker) {
                 EXPECT_FALSE(busy.at(worker).exchange(true));
                 ++runs[task];
                 busy[worker] = false;
               });
      ASSERT_EQ(std::ranges::count(runs, 1), std::ssize(runs));
    }
  }
}

TEST(ThreadPool, SleepingWorkersWakeForAJob) {
  ThreadPool pool(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> arrived = 0;
  pool.run(3, Schedule::in_order, [&](int64_t, int) {
    for (++arrived; arrived < 3;) std::this_thread::yield();
  });
  EXPECT_EQ(arrived, 3);
}

TEST(ThreadPool, ForEachCoversEveryItem) {
  ThreadPool pool(2);
  for (const int64_t item_values : {0, 1000, 1000000}) {
    std::vector<int> visits(101);
    pool.for_each(101, item_values, [&](int64_t item) { ++visits[item]; });
    EXPECT_EQ(std::ranges::count(visits, 1), 101);
  }
}

}  // namespace
}  // namespace farspan::cpu
