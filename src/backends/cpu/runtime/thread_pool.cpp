#include "backends/cpu/runtime/thread_pool.h"

#include <chrono>

namespace farspan::cpu {
namespace {

constexpr uint32_t kOpen = 1U << 31;
// Long enough to span sampling and the caller's own work between two decode steps.
constexpr auto kSpinTime = std::chrono::milliseconds(1);

// Returns false if `done` has not come true within kSpinTime.
template <class Done>
bool spin_until(const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int i = 0; i < 256; ++i) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    std::this_thread::yield();  // there may be more threads than cores
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : ranges_(threads) {
  try {
    for (int worker = 1; worker < threads; ++worker) workers_.emplace_back([this, worker] { serve(worker); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++job_;
  job_.notify_all();
  for (std::thread& worker : workers_) process_.is_current() ? worker.join() : worker.detach();
}

void ThreadPool::run_erased(int64_t tasks, Schedule schedule, Call call, const void* body) {
  if (tasks <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  call_ = call;
  body_ = body;
  ranges_used_ = schedule == Schedule::in_ranges ? threads() : 1;
  for (int i = 0; i < ranges_used_; ++i) {
    ranges_[i].next.store(tasks * i / ranges_used_, std::memory_order_relaxed);
    ranges_[i].end = tasks * (i + 1) / ranges_used_;
  }
  door_ = kOpen;
  ++job_;
  job_.notify_all();

  take_tasks(0);
  door_ -= kOpen;
  while (!spin_until([this] { return door_ == 0; })) {
  }
}

void ThreadPool::take_tasks(int worker) {
  for (int i = 0; i < ranges_used_; ++i) {
    Range& range = ranges_[(worker + i) % ranges_used_];
    while (range.next.load(std::memory_order_relaxed) < range.end) {
      const int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
      if (task < range.end) call_(body_, task, worker);
    }
  }
}

void ThreadPool::serve(int worker) {
  for (uint32_t seen = 0;;) {
    if (!spin_until([&] { return job_ != seen; })) job_.wait(seen);
    seen = job_;
    if (stopping_) return;
    for (uint32_t door = door_; (door & kOpen) != 0;) {
      if (!door_.compare_exchange_weak(door, door + 1)) continue;
      take_tasks(worker);
      --door_;
      break;
    }
  }
}

}  // namespace farspan::cpu
