#include "platform/contention.h"

#include <sys/resource.h>

#include <algorithm>
#include <ctime>
#include <utility>

namespace farspan {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kStretch{6};
// A busy program keeps a core for at least this long. Threads that only wake now and then take less.
constexpr milliseconds kTimeSlice{1};
// The first rest is short, in case the other program has finished. The longest makes trying again cheap.
constexpr milliseconds kFirstRest{8};
constexpr milliseconds kMaxRest{512};
constexpr milliseconds kSoonAfterRest{50};

}  // namespace

ThreadUsage ThreadUsage::of_caller() {
  rusage usage{};
  timespec running{};
  getrusage(RUSAGE_THREAD, &usage);
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &running);
  return {std::chrono::steady_clock::now(),
          std::chrono::seconds(running.tv_sec) + std::chrono::nanoseconds(running.tv_nsec), usage.ru_nivcsw,
          usage.ru_nvcsw};
}

std::optional<ContentionWatch::Duration> ContentionWatch::after_job() {
  ++jobs_;
  if (std::chrono::steady_clock::now() - before_.at < kStretch) return std::nullopt;
  return judge(ThreadUsage::of_caller(), std::exchange(jobs_, 0));
}

std::optional<ContentionWatch::Duration> ContentionWatch::judge(const ThreadUsage& now, int64_t jobs) {
  const ThreadUsage before = std::exchange(before_, now);
  const Duration running = now.running - before.running;
  const Duration lost = now.at - before.at - running;
  const int64_t preemptions = now.preemptions - before.preemptions;
  const bool is_shared =
      now.sleeps == before.sleeps && preemptions > 0 && lost > preemptions * kTimeSlice && 2 * lost > running;
  // Part of a core is worth having where jobs are so long that all threads seldom wait for it.
  if (!is_shared || now.at < rested_until_ || running > jobs * threads_ * kTimeSlice) return std::nullopt;
  rest_ = now.at - rested_until_ < kSoonAfterRest ? std::min<Duration>(4 * rest_, kMaxRest) : kFirstRest;
  rested_until_ = now.at + rest_;
  return rest_;
}

}  // namespace farspan
