#pragma once

// A worker that loses its core in the middle of a task holds up all the others for a whole time slice. So
// where another program wants a core, a pool does better with one worker fewer.

#include <chrono>
#include <cstdint>
#include <optional>

namespace farspan {

// What the kernel has counted for one thread.
struct ThreadUsage {
  static ThreadUsage of_caller();

  std::chrono::steady_clock::time_point at;
  std::chrono::nanoseconds running{};
  int64_t preemptions = 0;
  int64_t sleeps = 0;
};

// Watches one thread of a pool.
class ContentionWatch {
 public:
  using Duration = std::chrono::nanoseconds;

  explicit ContentionWatch(int threads) : threads_(threads) {}

  // Call this after each job. If the thread has been sharing its core, it returns for how long a worker
  // should rest. That grows while the sharing goes on.
  std::optional<Duration> after_job();
  // The same, for a stretch of so many jobs that ends with this usage.
  std::optional<Duration> judge(const ThreadUsage& now, int64_t jobs);

 private:
  int threads_;
  int64_t jobs_ = 0;
  ThreadUsage before_{};
  Duration rest_{};
  std::chrono::steady_clock::time_point rested_until_{};
};

}  // namespace farspan
