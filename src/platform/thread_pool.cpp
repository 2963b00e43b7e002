#include "platform/thread_pool.h"

#include <atomic>
#include <chrono>
#include <cmath>
#include <thread>
#include <utility>

#include "platform/contention.h"
#include "platform/process.h"
#include "platform/task_range.h"

namespace farspan {
namespace {

// Long enough to span sampling and the caller's own work between two decode steps.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr auto kRestSlice = std::chrono::milliseconds(4);  // A pool that ends waits no longer.
// So many values take about as long as a job's start and end.
constexpr int64_t kValuesPerJob = 16384;
constexpr int64_t kMinTaskValues = 2048;
constexpr int64_t kTasksPerThread = 4;

thread_local JobInterceptor* interceptor = nullptr;
// The pool whose task this thread is running, and as which worker.
struct RunningTask {
  const void* pool = nullptr;
  int worker = 0;
};
thread_local RunningTask running;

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

JobInterceptor::JobInterceptor() { interceptor = this; }
JobInterceptor::~JobInterceptor() { interceptor = nullptr; }

// No word is written by all workers: each waits on its own range, and counts its own tasks. So a job's start
// and end cost the caller one cache line for each worker, and those transfers overlap.
class ThreadPool::Workers {
 public:
  explicit Workers(std::span<const WorkerPlace> places) : workers_(places.size()) {
    double total = 0;
    for (const WorkerPlace& place : places) total += place.speed;
    double before = 0;
    for (int i = 0; i < count(); ++i) {
      workers_[i].node = places[i].node;
      workers_[i].start = before / total;
      before += places[i].speed;
      for (int distance = 1; distance < count(); ++distance)
        workers_[i].others.push_back((i + distance) % count());
      std::ranges::stable_sort(workers_[i].others, {},
                               [&](int other) { return places[other].node != places[i].node; });
    }
    try {
      for (int i = 1; i < count(); ++i) {
        threads_.emplace_back([this, i, processors = places[i].processors] {
          bind_to(processors);
          serve(i);
        });
      }
    } catch (...) {
      stop();
      throw;
    }
  }
  ~Workers() { stop(); }

  int count() const { return static_cast<int>(workers_.size()); }
  int node_of(int worker) const { return workers_[worker].node; }
  // Rounding up gives the caller a task even where there are few.
  int64_t first_task(int worker, int64_t tasks) const {
    if (worker == count()) return tasks;
    return static_cast<int64_t>(std::ceil(workers_[worker].start * static_cast<double>(tasks) - 1e-6));
  }

  void run(int64_t tasks, Schedule schedule, TaskBody body) {
    body_ = &body;
    schedule == Schedule::in_ranges ? deal_ranges(tasks) : deal_in_order(tasks);
    // This is a write, so that a worker that falls asleep after it has seen its range.
    if (sleepers_.fetch_add(0) > 0) wake();

    started_ += tasks;
    take_tasks(0);
    while (!spin_until([this] { return finished() == started_; })) {
    }
    // The caller cannot rest, but the kernel moves it to the core that a worker leaves.
    if (const auto rest = callers_watch_.after_job()) wanted_rest_ = rest->count();
  }

 private:
  struct Worker {
    TaskRange range;
    alignas(kUnsharedBytes) std::atomic<int64_t> finished = 0;  // tasks, of all jobs
    alignas(kUnsharedBytes) double start = 0;  // where its range begins, as a fraction of a job
    int node = 0;
    std::atomic<bool> is_resting = false;
    std::vector<int> others;  // whom it helps, those of its own node first
  };

  void deal_ranges(int64_t tasks) {
    for (int i = 0; i < count(); ++i) {
      const int64_t begin = first_task(i, tasks);
      if (const int64_t end = first_task(i + 1, tasks); begin < end) workers_[i].range.fill(begin, end);
    }
  }

  // The first tasks are the longest, so none of them waits for a resting worker.
  void deal_in_order(int64_t tasks) {
    takers_.clear();
    for (int i = 0; i < count() && std::ssize(takers_) < tasks; ++i) {
      if (!workers_[i].is_resting.load(std::memory_order_relaxed)) takers_.push_back(i);
    }
    if (std::ssize(takers_) < tasks) queue_.fill(std::ssize(takers_), tasks);
    for (int64_t task = 0; task < std::ssize(takers_); ++task)
      workers_[takers_[task]].range.fill(task, task + 1);
  }

  int64_t finished() const {
    int64_t sum = 0;
    for (const Worker& worker : workers_) sum += worker.finished.load(std::memory_order_acquire);
    return sum;
  }

  void take_tasks(int index) {
    Worker& own = workers_[index];
    const RunningTask outer = std::exchange(running, {this, index});
    const auto try_run = [&](int64_t task) {
      if (task == TaskRange::kNone) return false;
      (*body_)(task, index);
      own.finished.store(own.finished.load(std::memory_order_relaxed) + 1, std::memory_order_release);
      return true;
    };
    while (try_run(own.range.take_first()) || try_run(queue_.take_first())) {
    }
    // Tasks in its own range mean that the next job has begun.
    for (const int other : own.others) {
      while (!own.range.has_tasks() && try_run(workers_[other].range.take_last())) {
      }
    }
    running = outer;
  }

  void serve(int index) {
    const auto is_called = [&] {
      return workers_[index].range.has_tasks() || queue_.has_tasks() || stopping_;
    };
    ContentionWatch watch(count());
    while (!stopping_) {
      if (!spin_until(is_called)) {
        const uint32_t seen = wakes_;
        ++sleepers_;
        if (!is_called()) wakes_.wait(seen);
        --sleepers_;
      }
      take_tasks(index);
      if (const auto own = watch.after_job()) {
        rest(index, *own);
      } else if (wanted_rest_.load(std::memory_order_relaxed) > 0) {
        rest(index, ContentionWatch::Duration(wanted_rest_.exchange(0)));
      }
    }
  }

  // The others take this worker's tasks meanwhile.
  void rest(int index, ContentionWatch::Duration time) {
    const auto end = std::chrono::steady_clock::now() + time;
    workers_[index].is_resting = true;
    while (!stopping_ && std::chrono::steady_clock::now() < end) std::this_thread::sleep_for(kRestSlice);
    workers_[index].is_resting = false;
    wanted_rest_ = 0;  // This rest has served for that too.
  }

  void wake() {
    ++wakes_;
    wakes_.notify_all();
  }

  void stop() {
    stopping_ = true;
    wake();
    for (std::thread& thread : threads_) process_.is_current() ? thread.join() : thread.detach();
  }

  std::vector<Worker> workers_;
  std::vector<std::thread> threads_;
  OwnerProcess process_;
  std::atomic<bool> stopping_ = false;
  std::atomic<int64_t> wanted_rest_ = 0;  // nanoseconds, for any one worker
  TaskRange queue_;                       // of a job in order, the tasks after each worker's first
  alignas(kUnsharedBytes) const TaskBody* body_ = nullptr;
  int64_t started_ = 0;  // tasks, of all jobs
  alignas(kUnsharedBytes) ContentionWatch callers_watch_{count()};
  std::vector<int> takers_;  // It is a member so that its memory is reused.
  alignas(kUnsharedBytes) std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> wakes_ = 0;
};

ThreadPool::ThreadPool(std::span<const WorkerPlace> places)
    : threads_(static_cast<int>(places.size())), workers_(std::make_unique<Workers>(places)) {
  nodes_ = static_cast<int>(node_ranges(0).size());
}

ThreadPool& ThreadPool::alone() {
  // It is never destroyed, since a thread may outlive the program's statics.
  static auto* const pool = new ThreadPool(std::vector<WorkerPlace>(1));
  return *pool;
}

ThreadPool::~ThreadPool() = default;

std::vector<ThreadPool::NodeRange> ThreadPool::node_ranges(int64_t tasks) const {
  std::vector<NodeRange> ranges;
  for (int worker = 0; worker < threads_; ++worker) {
    const int node = workers_->node_of(worker);
    if (ranges.empty() || ranges.back().node != node)
      ranges.push_back({node, workers_->first_task(worker, tasks), 0});
    ranges.back().end = workers_->first_task(worker + 1, tasks);
  }
  return ranges;
}

void ThreadPool::run(int64_t tasks, Schedule schedule, TaskBody body, const char* caller) {
  if (interceptor != nullptr && threads_ > 1) return interceptor->run(tasks, schedule, body, caller);
  const bool is_nested = running.pool == workers_.get();
  if (tasks > 1 && threads_ > 1 && !is_nested) return workers_->run(tasks, schedule, body);
  for (int64_t task = 0; task < tasks; ++task) body(task, is_nested ? running.worker : 0);
}

// Once there is a job at all, it may as well feed every worker.
int64_t ThreadPool::grain_of(int64_t items, int64_t item_values) const {
  const int64_t values = items * item_values;
  if (values <= kValuesPerJob) return std::max<int64_t>(items, 1);
  const int64_t per_task = std::clamp(values / (kTasksPerThread * threads_), kMinTaskValues, kValuesPerJob);
  return std::max<int64_t>(per_task / item_values, 1);
}

}  // namespace farspan
