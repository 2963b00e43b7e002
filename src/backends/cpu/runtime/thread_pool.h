#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "platform/process.h"

namespace farspan::cpu {

// How tasks are assigned to workers.
enum class Schedule : uint8_t {
  in_ranges,  // each worker goes through a range of tasks, then helps the others: for streaming memory
  in_order,   // the next task goes to the next free worker: for tasks sorted by falling cost
};

// Workers that spin briefly between jobs and then sleep. The caller is worker 0, and a job never waits for a
// worker that has not joined it, so one that lost its core, or did not survive a fork, delays nothing.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(ranges_.size()); }

  // Calls body(task, worker) for each task in [0, tasks). The body must not throw.
  template <class Body>
  void run(int64_t tasks, Schedule schedule, const Body& body) {
    const Call call = [](const void* erased, int64_t task, int worker) {
      (*static_cast<const Body*>(erased))(task, worker);
    };
    run_erased(tasks, schedule, call, &body);
  }

  // Calls body(item) for each item in [0, items), in tasks worth waking a worker for. `item_values` is about
  // how many values an item touches.
  template <class Body>
  void for_each(int64_t items, int64_t item_values, const Body& body) {
    const int64_t grain = 1 + kValuesPerTask / (item_values + 1);
    run((items + grain - 1) / grain, Schedule::in_ranges, [&](int64_t task, int) {
      for (int64_t item = task * grain; item < items && item < (task + 1) * grain; ++item) body(item);
    });
  }

 private:
  using Call = void (*)(const void* body, int64_t task, int worker);
  static constexpr int64_t kValuesPerTask = 16384;

  struct alignas(64) Range {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  void run_erased(int64_t tasks, Schedule schedule, Call call, const void* body);
  void take_tasks(int worker);
  void serve(int worker);
  void stop();

  std::vector<Range> ranges_;
  Call call_ = nullptr;
  const void* body_ = nullptr;
  int ranges_used_ = 0;
  alignas(64) std::atomic<uint32_t> job_ = 0;   // counts jobs; workers sleep on it
  alignas(64) std::atomic<uint32_t> door_ = 0;  // kOpen, plus the number of workers inside the job
  std::atomic<bool> stopping_ = false;
  OwnerProcess process_;
  std::vector<std::thread> workers_;
};

}  // namespace farspan::cpu
