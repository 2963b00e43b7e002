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
#include <utility>
#include <vector>

#include "engine/hooks/hooks.h"
#include "engine/mailbox.h"
#include "engine/request.h"
#include "engine/runner.h"
#include "engine/step_outputs.h"
#include "farspan/engine.h"
#include "scheduler/scheduler.h"

namespace farspan {

// Runs steps for whichever threads are waiting for updates, one step at a time. The thread whose turn it is,
// the stepper, has the scheduler and the runner to itself. The mutex guards only what passes between it and
// the other threads, so none of them waits for its forward pass, its walks along prefixes or its writes.
class StepLoop {
 public:
  explicit StepLoop(Runner& runner);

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
    RequestId id = 0;
    std::shared_ptr<Request> request;
    MailboxId mailbox = kEngineMailbox;
    std::vector<Token> prompt;  // until the scheduler has it
    int64_t prompt_length = 0;
    int64_t prompt_tokens_done = 0;
    std::atomic<bool> cancelled = false;
  };
  using Entries = std::vector<std::shared_ptr<Entry>>;
  using Updates = StepOutputs::Updates;
  using Lock = std::unique_lock<std::mutex>;

  // These are called with the lock.
  bool is_within_step() const;
  bool has_unfinished(MailboxId mailbox) const;
  void cancel_entries(std::span<const RequestId> ids, Lock& lock);
  void take_turn(Lock& lock, FunctionRef<void()> work);
  void take_changes(Lock& lock);
  void settle(Lock& lock);
  void publish_stats();
  void post_updates();

  // The stepper calls these without it.
  bool step(const Interrupt& interrupt);
  void run(const StepPlan& plan, const Hooks::List& hooks, const Interrupt& interrupt);
  void fail(std::span<const SequenceId> sequences, const std::string& why, Failure failure = Failure::cache);
  bool deliver(const Chunk& chunk, const std::shared_ptr<Entry>& entry, Updates updates);
  void propose_drafts(const Entries& decoding);

  // Only the stepper uses these.
  Runner& runner_;
  Scheduler scheduler_;
  RequestWorkers workers_;
  std::map<RequestId, std::shared_ptr<Entry>> scheduled_;
  std::vector<std::pair<std::shared_ptr<Entry>, Update>> outbox_;  // It is posted when the turn ends.
  Stats counters_;

  Hooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable step_ended_;
  std::optional<std::thread::id> stepper_;
  std::map<RequestId, std::shared_ptr<Entry>> entries_;  // the unfinished requests
  std::map<MailboxId, Updates> mailboxes_;               // An empty mailbox is not listed.
  // The scheduler has yet to hear of these.
  Entries added_;
  std::vector<RequestId> cancelled_;
  RequestId next_id_ = 0;
  Stats published_;
};

}  // namespace farspan
