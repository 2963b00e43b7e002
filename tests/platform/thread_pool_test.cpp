#include "platform/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <tuple>
#include <vector>

namespace farspan {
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

TEST(ThreadPool, OthersTakeOverTheTasksOfAWorkerThatIsHeldUp) {
  ThreadPool pool(3);
  std::atomic<int> done = 0;
  pool.run(30, Schedule::in_ranges, [&](int64_t task, int) {
    while (task == 10 && done < 29) std::this_thread::yield();
    ++done;
  });
  EXPECT_EQ(done, 30);
}

TEST(ThreadPool, AJobWithinATaskStaysOnItsWorker) {
  ThreadPool pool(3);
  std::atomic<int> at_home = 0;
  pool.run(12, Schedule::in_ranges, [&](int64_t, int outer) {
    pool.run(5, Schedule::in_ranges, [&](int64_t, int inner) { at_home += inner == outer ? 1 : 0; });
  });
  EXPECT_EQ(at_home, 60);
}

TEST(ThreadPool, GivesEachNodeTasksInProportionToItsSpeed) {
  const std::vector<WorkerPlace> places{{0, 1}, {0, 1}, {2, 0.5}, {2, 0.5}};
  const ThreadPool pool(places);
  const std::vector<ThreadPool::NodeRange> ranges = pool.node_ranges(90);
  ASSERT_EQ(pool.nodes(), 2);
  EXPECT_EQ(std::tuple(ranges[0].node, ranges[0].begin, ranges[0].end), std::tuple(0, 0, 60));
  EXPECT_EQ(std::tuple(ranges[1].node, ranges[1].begin, ranges[1].end), std::tuple(2, 60, 90));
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
}  // namespace farspan
