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
#include "engine/mailbox.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "farspan/engine.h"
#include "sampling/sampler.h"
#include "scheduler/scheduler.h"

namespace farspan {

// Runs steps for whichever threads are waiting for updates, one step at a time. A step is planned and
// recorded under the mutex and computed outside it, so no other call waits for a forward pass.
class StepLoop {
 public:
  explicit StepLoop(Runner& runner) : runner_(runner), scheduler_(runner.scheduler_options()) {}

  RequestId add(std::span<const Token> prompt, std::shared_ptr<Request> request, MailboxId mailbox);
  // Both cancel functions also drop the updates that have not been taken.
  void cancel(RequestId id);
  void cancel_all(MailboxId mailbox);
  // Runs steps, or waits for another thread's, while the mailbox is empty. Returns false if interrupted.
  bool advance(MailboxId mailbox, Until until, const Interrupt& interrupt);
  // Empties the mailbox.
  std::vector<Update> take(MailboxId mailbox);
  // Waits for the present step, and holds up the next one while `action` runs.
  void between_steps(FunctionRef<void()> action);

  // Whether no request is unfinished and kEngineMailbox is empty.
  bool idle() const;
  Stats stats() const;
  Hooks& hooks() { return hooks_; }

 private:
  struct Entry {
    std::shared_ptr<Request> request;
    MailboxId mailbox = kEngineMailbox;
    int64_t prompt_length = 0;
    int64_t prompt_tokens_done = 0;
    std::atomic<bool> cancelled = false;
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;  // There is one for each chunk of a plan.
  // A chunk yields one update, and one more for each accepted draft.
  using Updates = std::vector<Update>;
  using Lock = std::unique_lock<std::mutex>;

  bool has_unfinished(MailboxId mailbox) const;
  void cancel_entries(std::span<const RequestId> ids);
  bool step(Lock& lock, const Interrupt& interrupt);
  bool run(const StepPlan& plan, const Hooks::List& hooks, Lock& lock, const Interrupt& interrupt);
  void fail(std::span<const SequenceId> sequences, const std::string& why, Failure failure = Failure::cache);
  void finish_bookkeeping();
  bool compute(const StepPlan& plan, const Entries& entries, Watch watch, const Interrupt& interrupt,
               std::span<Updates> updates);
  void deliver(const Chunk& chunk, Entry& entry, Updates updates);

  // Only the thread that is stepping uses these three.
  Runner& runner_;
  Sampler sampler_;
  int64_t extra_drafts_ = 0;  // as the scheduler had it when the step was planned

  Hooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable step_ended_;
  std::optional<std::thread::id> stepper_;  // the thread that is computing a step
  Scheduler scheduler_;
  std::map<RequestId, std::shared_ptr<Entry>> entries_;  // the unfinished requests
  std::map<MailboxId, Updates> mailboxes_;               // An empty mailbox is not listed.
  // The requests that were cancelled during the present step, which may still use their pages.
  std::vector<RequestId> cancelled_;
  RequestId next_id_ = 0;
  Stats counters_;
};

}  // namespace farspan
