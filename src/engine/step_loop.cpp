#include "engine/step_loop.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <utility>

#include "core/error.h"
#include "core/finally.h"

namespace farspan {
namespace {

// How often a thread that waits for another's step asks its own interrupt.
constexpr std::chrono::milliseconds kPollInterval{50};

// These exceptions unwind a forward pass.
struct Interrupted : std::exception {};
struct AllCancelled : std::exception {};

}  // namespace

StepLoop::StepLoop(Runner& runner)
    : runner_(runner), scheduler_(runner.scheduler_options()), workers_(runner) {
  counters_.kernels = runner.kernels();
  counters_.pages_total = scheduler_.page_manager().options().pages;
  published_ = counters_;
}

RequestId StepLoop::add(std::span<const Token> prompt, std::shared_ptr<Request> request, MailboxId mailbox) {
  auto entry = std::make_shared<Entry>();
  entry->request = std::move(request);
  entry->mailbox = mailbox;
  entry->prompt.assign(prompt.begin(), prompt.end());
  entry->prompt_length = std::ssize(prompt);

  const Lock lock(mutex_);
  entry->id = next_id_++;
  entries_.emplace(entry->id, entry);
  added_.push_back(entry);
  ++published_.waiting;
  return entry->id;
}

void StepLoop::cancel(RequestId id) {
  Lock lock(mutex_);
  for (auto& [mailbox, updates] : mailboxes_)
    std::erase_if(updates, [&](const Update& update) { return update.request == id; });
  std::erase_if(mailboxes_, [](const auto& mailbox) { return mailbox.second.empty(); });
  if (entries_.contains(id)) cancel_entries({&id, 1}, lock);
}

void StepLoop::cancel_all(MailboxId mailbox) {
  Lock lock(mutex_);
  mailboxes_.erase(mailbox);
  std::vector<RequestId> ids;
  for (const auto& [id, entry] : entries_) {
    if (entry->mailbox == mailbox) ids.push_back(id);
  }
  if (!ids.empty()) cancel_entries(ids, lock);
}

// A step that is under way may still use their pages, so its stepper frees those.
void StepLoop::cancel_entries(std::span<const RequestId> ids, Lock& lock) {
  for (const RequestId id : ids) {
    entries_.extract(id).mapped()->cancelled = true;
    cancelled_.push_back(id);
  }
  if (!stepper_) take_turn(lock, [] {});
}

bool StepLoop::advance(MailboxId mailbox, Until until, const Interrupt& interrupt) {
  Lock lock(mutex_);
  require(!is_within_step(), "a hook or an interrupt must not step the engine that called it");
  const auto is_done = [&] {
    return mailboxes_.contains(mailbox) || (until == Until::update && !has_unfinished(mailbox));
  };
  while (true) {
    while (!step_ended_.wait_for(lock, kPollInterval, [&] { return !stepper_ || is_done(); })) {
      lock.unlock();
      if (interrupt && interrupt()) return false;
      lock.lock();
    }
    if (is_done()) return true;
    bool uninterrupted = true;
    take_turn(lock, [&] { uninterrupted = step(interrupt); });
    if (!uninterrupted) return false;
    if (until == Until::one_step) return true;
  }
}

std::vector<Update> StepLoop::take(MailboxId mailbox) {
  const Lock lock(mutex_);
  const auto node = mailboxes_.extract(mailbox);
  return node ? std::move(node.mapped()) : Updates();
}

void StepLoop::between_steps(FunctionRef<void()> action) {
  Lock lock(mutex_);
  require(!is_within_step(), "a hook must not wait for the step that called it");
  step_ended_.wait(lock, [&] { return !stepper_; });
  take_turn(lock, action);
}

bool StepLoop::is_within_step() const {
  return stepper_ == std::this_thread::get_id() || workers_.is_calling_thread();
}

bool StepLoop::has_unfinished(MailboxId mailbox) const {
  return std::ranges::any_of(entries_, [&](const auto& entry) { return entry.second->mailbox == mailbox; });
}

bool StepLoop::idle() const {
  const Lock lock(mutex_);
  return entries_.empty() && !mailboxes_.contains(kEngineMailbox);
}

Stats StepLoop::stats() const {
  const auto [disk, folder_bytes] = runner_.disk_report();
  const Lock lock(mutex_);
  Stats stats = published_;
  stats.kv_bytes_disk = folder_bytes;
  stats.disk_bytes_read = disk.bytes_read;
  stats.disk_bytes_written = disk.bytes_written;
  stats.disk_damaged_entries = disk.damaged;
  stats.disk_failed_writes = disk.failed_writes;
  return stats;
}

// Makes this thread the stepper, and calls `work` without the lock.
void StepLoop::take_turn(Lock& lock, FunctionRef<void()> work) {
  stepper_ = std::this_thread::get_id();
  const Finally end_turn([&] {
    if (!lock) lock.lock();
    post_updates();
    stepper_.reset();
    step_ended_.notify_all();
  });
  take_changes(lock);
  try {
    work();
  } catch (...) {
    lock.lock();
    settle(lock);
    throw;
  }
  lock.lock();
  settle(lock);
}

// Tells the scheduler what other threads have added and cancelled. It releases the lock.
void StepLoop::take_changes(Lock& lock) {
  const Entries added = std::exchange(added_, {});
  const std::vector<RequestId> cancelled = std::exchange(cancelled_, {});
  lock.unlock();
  for (const std::shared_ptr<Entry>& entry : added) {
    scheduler_.add(entry->id, std::exchange(entry->prompt, {}), entry->request->first_output(),
                   entry->request->salt());
    scheduled_.emplace(entry->id, entry);
  }
  for (const RequestId id : cancelled) {
    scheduler_.remove(id);
    scheduled_.erase(id);
  }
}

// This ends each turn. Once a caller has heard that the last request is done, its tokens are on the disk.
void StepLoop::settle(Lock& lock) {
  do {
    take_changes(lock);
    runner_.write_pages(scheduled_.empty());
    const PageStore& store = runner_.store();
    counters_.kv_bytes_memory = store.bytes_in_memory(scheduler_.page_manager());
    counters_.kv_bytes_device = store.bytes_on_device(scheduler_.page_manager());
    lock.lock();
    publish_stats();
  } while (!cancelled_.empty());
}

void StepLoop::publish_stats() {
  published_ = counters_;
  published_.pages_live = scheduler_.page_manager().pages_held();
  published_.running = scheduler_.running();
  published_.waiting = scheduler_.waiting() + std::ssize(added_);
  published_.preemptions = scheduler_.preemptions();
}

void StepLoop::post_updates() {
  for (auto& [entry, update] : std::exchange(outbox_, {})) {
    if (entry->cancelled) continue;
    if (update.finish_reason != FinishReason::none) entries_.erase(entry->id);
    mailboxes_[entry->mailbox].push_back(std::move(update));
  }
}

// Returns false if interrupted.
bool StepLoop::step(const Interrupt& interrupt) {
  const Hooks::List hooks = hooks_.list();
  scheduler_.set_watched(!hooks.empty());
  StepPlan plan = scheduler_.plan();
  if (plan.chunks.empty()) return true;
  const auto goes_on = [&](const Chunk& chunk) { return scheduled_.at(chunk.sequence)->request->goes_on(); };
  if (runner_.runs_ahead() && hooks.empty() && std::ranges::any_of(plan.chunks, goes_on))
    scheduler_.plan_ahead(plan);
  {
    const Lock lock(mutex_);
    publish_stats();
  }
  try {
    run(plan, hooks, interrupt);
  } catch (const Interrupted&) {
    return false;
  } catch (const AllCancelled&) {
    return true;
  } catch (const PagesLost& loss) {
    fail(scheduler_.recover(loss),
         "a page of its KV cache was lost each time that it was computed; check the disk of kv_dir");
  } catch (const NoRoom& shortage) {
    fail(scheduler_.recover(shortage), text("its KV cache fits nowhere: {}", shortage.what()));
  }
  return true;
}

void StepLoop::fail(std::span<const SequenceId> sequences, const std::string& why, Failure failure) {
  for (const SequenceId id : sequences) {
    const std::shared_ptr<Entry> entry = scheduled_.extract(id).mapped();
    Update& update = outbox_.emplace_back(entry, Update{}).second;
    update.request = id;
    update.prompt_tokens_done = entry->prompt_tokens_done;
    update.finish_reason = FinishReason::error;
    update.failure = failure;
    update.error = text("the request failed with {} of its prompt's {} tokens read, because {}",
                        entry->prompt_tokens_done, entry->prompt_length, why);
    scheduler_.remove(id);
  }
}

// No update is delivered until the forward pass has ended, so an abandoned step leaves no trace.
void StepLoop::run(const StepPlan& plan, const Hooks::List& hooks, const Interrupt& interrupt) {
  Entries entries;
  std::vector<Request*> requests;
  for (const Chunk& chunk : plan.chunks)
    requests.push_back(entries.emplace_back(scheduled_.at(chunk.sequence))->request.get());
  const std::vector<int32_t>& starts = plan.batch.query_starts;

  const auto start = std::chrono::steady_clock::now();
  StepOutputs outputs(plan, requests, runner_.model().spec(), scheduler_.extra_drafts(), workers_);
  Watch watch{.hooks = hooks, .non_finite = &outputs.non_finite()};
  for (size_t i = 0; i < requests.size(); ++i)
    requests[i]->prepare(watch, plan.batch, starts[i], starts[i + 1]);
  const auto may_stop = [&] {
    if (interrupt && interrupt()) throw Interrupted();
    if (std::ranges::all_of(entries, [](const auto& entry) { return entry->cancelled.load(); }))
      throw AllCancelled();
  };
  const bool patched_a_layer = runner_.run(plan, outputs.readers(), may_stop, watch);

  std::vector<std::string> faults(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    const Chunk& chunk = plan.chunks[i];
    faults[i] = outputs.non_finite().describe_first(starts[i], starts[i + 1] - chunk.drafts, chunk.begin);
    if (patched_a_layer || !faults[i].empty() || requests[i]->is_private()) scheduler_.keep_private(chunk);
  }
  scheduler_.complete(plan, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  ++counters_.steps;
  Entries decoding;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i]->cancelled) continue;
    if (!faults[i].empty() && requests[i]->needs_finite()) {
      fail({&plan.chunks[i].sequence, 1}, faults[i], Failure::non_finite);
    } else if (deliver(plan.chunks[i], entries[i], std::move(outputs.updates(i)))) {
      decoding.push_back(entries[i]);
    }
  }
  propose_drafts(decoding);
}

// Returns whether the request has drawn a token, and goes on.
bool StepLoop::deliver(const Chunk& chunk, const std::shared_ptr<Entry>& entry, Updates updates) {
  const int64_t done = std::clamp(chunk.end, entry->prompt_tokens_done, entry->prompt_length);
  if (entry->prompt_tokens_done == 0) counters_.cached_tokens += chunk.reused;
  counters_.prompt_tokens += done - std::exchange(entry->prompt_tokens_done, done);
  counters_.drafted_tokens += chunk.drafts;
  counters_.accepted_drafts += std::ssize(updates) - 1;

  if (chunk.drafts > 0) scheduler_.keep_drafts(chunk.sequence, std::ssize(updates) - 1);
  const bool is_finished = updates.back().finish_reason != FinishReason::none;
  const bool decodes = !is_finished && updates.back().token;
  if (decodes) scheduler_.append(chunk.sequence, *updates.back().token);
  if (is_finished) {
    scheduler_.remove(chunk.sequence);
    scheduled_.erase(chunk.sequence);
  }
  for (Update& update : updates) {
    update.request = chunk.sequence;
    update.cached_tokens = chunk.reused;
    update.prompt_tokens_done = done;
    if (update.token) ++counters_.generated_tokens;
    outbox_.emplace_back(entry, std::move(update));
  }
  return decodes;
}

void StepLoop::propose_drafts(const Entries& decoding) {
  const auto extra = runner_.speculates() ? std::optional(scheduler_.extra_drafts()) : std::nullopt;
  std::vector<Request*> requests(decoding.size());
  std::ranges::transform(decoding, requests.begin(), [](const auto& entry) { return entry->request.get(); });
  std::vector<std::vector<Token>> drafts(decoding.size());
  if (extra || std::ranges::any_of(requests, &Request::constraint))
    workers_.run(requests, [&](size_t i, Sampler&) { drafts[i] = requests[i]->draft(extra); });
  for (size_t i = 0; i < decoding.size(); ++i) scheduler_.propose(decoding[i]->id, drafts[i]);
}

}  // namespace farspan
