#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "engine/hooks/hooks.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "farspan/engine.h"
#include "sampling/sampler.h"
#include "scheduler/scheduler.h"

namespace farspan {

// Where updates wait to be collected. It belongs to the loop's mutex while any request delivers to it.
using Mailbox = std::vector<Update>;

// Runs steps for whichever threads are waiting for updates, one step at a time. A step is planned and
// recorded under the mutex and computed outside it, so no other call waits for a forward pass.
class StepLoop {
 public:
  explicit StepLoop(Runner& runner) : runner_(runner), scheduler_(runner.scheduler_options()) {}

  // The mailbox must live until the request has finished or is cancelled.
  RequestId add(std::span<const Token> prompt, std::shared_ptr<Request> request, Mailbox& mailbox);
  // Also drops the request's updates from `mailbox`.
  void cancel(RequestId id, Mailbox& mailbox);
  // Empties the mailbox. If there is nothing in it yet, first runs a step, or waits for another thread's to
  // deliver. Nothing if interrupted.
  std::optional<std::vector<Update>> collect(Mailbox& mailbox, const Interrupt& interrupt);

  // Whether the request has neither finished nor been cancelled, or `mailbox` has updates.
  bool has_more(RequestId id, const Mailbox& mailbox) const;
  bool idle(const Mailbox& mailbox) const;
  Stats stats() const;
  Hooks& hooks() { return hooks_; }

 private:
  struct Entry {
    std::shared_ptr<Request> request;
    Mailbox* mailbox = nullptr;
    int64_t prompt_length = 0;
    int64_t prompt_tokens_done = 0;
    std::atomic<bool> cancelled = false;
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;  // one for each chunk of a plan
  using Updates = std::vector<Update>;  // of one chunk: one, and one more for each draft that was right
  using Lock = std::unique_lock<std::mutex>;

  bool step(Lock& lock, const Interrupt& interrupt);
  bool run(const StepPlan& plan, const Hooks::List& hooks, Lock& lock, const Interrupt& interrupt);
  void fail(std::span<const SequenceId> sequences, const std::string& why, bool non_finite = false);
  void settle();
  bool compute(const StepPlan& plan, const Entries& entries, Watch watch, const Interrupt& interrupt,
               std::span<Updates> updates);
  void deliver(const Chunk& chunk, Entry& entry, Updates updates);

  // These belong to the thread that is stepping.
  Runner& runner_;
  Sampler sampler_;

  Hooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable step_ended_;
  std::optional<std::thread::id> stepper_;
  Scheduler scheduler_;
  std::map<RequestId, std::shared_ptr<Entry>> entries_;  // the unfinished
  std::vector<RequestId> cancelled_;  // during the present step, which may still use their pages
  RequestId next_id_ = 0;
  Stats counters_;
};

}  // namespace farspan
