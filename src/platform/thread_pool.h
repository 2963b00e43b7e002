#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "core/function_ref.h"
#include "platform/topology.h"

namespace farspan {

// How tasks are assigned to workers.
enum class Schedule : uint8_t {
  in_ranges,  // each worker goes through a range of tasks, then helps the others: for streaming memory
  in_order,   // the next task goes to the next free worker: for tasks sorted by falling cost
};

using TaskBody = FunctionRef<void(int64_t task, int worker)>;

// While it lives, it runs the jobs of its thread in place of any pool. The scaling benchmark times them so.
class JobInterceptor {
 public:
  JobInterceptor();
  virtual ~JobInterceptor();
  JobInterceptor(const JobInterceptor&) = delete;
  JobInterceptor& operator=(const JobInterceptor&) = delete;

  virtual void run(int64_t tasks, Schedule schedule, TaskBody body, const char* caller) = 0;
};

// Workers that spin briefly between jobs and then sleep. The caller is worker 0. A job waits only for tasks
// that have begun, so a worker that lost its core, or did not survive a fork, delays nothing.
class ThreadPool {
 public:
  // The tasks [begin, end) of a job in ranges go to the workers of this NUMA node, unless they fall behind.
  struct NodeRange {
    int node;
    int64_t begin;
    int64_t end;
  };

  explicit ThreadPool(int threads) : ThreadPool(place_workers(allowed_cores(), threads)) {}
  explicit ThreadPool(std::span<const WorkerPlace> places);
  // Returns a pool without workers, which any number of threads may use at once.
  static ThreadPool& alone();
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }
  int nodes() const { return nodes_; }
  std::vector<NodeRange> node_ranges(int64_t tasks) const;

  // Calls body(task, worker) for each task in [0, tasks). The body must not throw. A job that a task starts
  // runs on that task's worker alone.
  void run(int64_t tasks, Schedule schedule, TaskBody body, const char* caller = __builtin_FUNCTION());

  // Calls body(item) or body(item, worker) for each item in [0, items), in tasks worth waking a worker for.
  // `item_values` is about how many values an item touches.
  template <class Body>
  void for_each(int64_t items, int64_t item_values, const Body& body,
                const char* caller = __builtin_FUNCTION()) {
    const int64_t grain = grain_of(items, item_values);
    const auto run_task = [&](int64_t task, [[maybe_unused]] int worker) {
      for (int64_t item = task * grain; item < std::min(items, (task + 1) * grain); ++item) {
        if constexpr (requires { body(item, worker); }) {
          body(item, worker);
        } else {
          body(item);
        }
      }
    };
    run((items + grain - 1) / grain, Schedule::in_ranges, run_task, caller);
  }

 private:
  class Workers;

  // Returns the items of one of for_each's tasks.
  int64_t grain_of(int64_t items, int64_t item_values) const;

  int threads_;
  int nodes_ = 1;
  std::unique_ptr<Workers> workers_;
};

}  // namespace farspan
