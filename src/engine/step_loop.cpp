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

RequestId StepLoop::add(std::span<const Token> prompt, std::shared_ptr<Request> request, MailboxId mailbox) {
  auto entry = std::make_shared<Entry>();
  entry->request = std::move(request);
  entry->mailbox = mailbox;
  entry->prompt_length = std::ssize(prompt);

  const Lock lock(mutex_);
  const RequestId id = next_id_++;
  scheduler_.add(id, prompt, entry->request->first_output(), entry->request->salt());
  entries_.emplace(id, std::move(entry));
  return id;
}

void StepLoop::cancel(RequestId id) {
  const Lock lock(mutex_);
  for (auto& [mailbox, updates] : mailboxes_)
    std::erase_if(updates, [&](const Update& update) { return update.request == id; });
  std::erase_if(mailboxes_, [](const auto& mailbox) { return mailbox.second.empty(); });
  if (entries_.contains(id)) cancel_entries({&id, 1});
}

void StepLoop::cancel_all(MailboxId mailbox) {
  const Lock lock(mutex_);
  mailboxes_.erase(mailbox);
  std::vector<RequestId> ids;
  for (const auto& [id, entry] : entries_) {
    if (entry->mailbox == mailbox) ids.push_back(id);
  }
  if (!ids.empty()) cancel_entries(ids);
}

void StepLoop::cancel_entries(std::span<const RequestId> ids) {
  for (const RequestId id : ids) {
    entries_.extract(id).mapped()->cancelled = true;
    cancelled_.push_back(id);
  }
  if (!stepper_) finish_bookkeeping();
}

bool StepLoop::advance(MailboxId mailbox, Until until, const Interrupt& interrupt) {
  Lock lock(mutex_);
  require(stepper_ != std::this_thread::get_id(),
          "a hook or an interrupt must not step the engine that called it");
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
    if (!step(lock, interrupt)) return false;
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
  require(stepper_ != std::this_thread::get_id(), "a hook must not wait for the step that called it");
  step_ended_.wait(lock, [&] { return !stepper_; });
  action();
}

bool StepLoop::has_unfinished(MailboxId mailbox) const {
  return std::ranges::any_of(entries_, [&](const auto& entry) { return entry.second->mailbox == mailbox; });
}

bool StepLoop::idle() const {
  const Lock lock(mutex_);
  return entries_.empty() && !mailboxes_.contains(kEngineMailbox);
}

Stats StepLoop::stats() const {
  const Lock lock(mutex_);
  const PageManager& page_manager = scheduler_.page_manager();
  Stats stats = counters_;
  const auto [disk, folder_bytes] = runner_.disk_report();
  stats.kv_bytes_disk = folder_bytes;
  stats.disk_bytes_read = disk.bytes_read;
  stats.disk_bytes_written = disk.bytes_written;
  stats.disk_damaged_entries = disk.damaged;
  stats.disk_failed_writes = disk.failed_writes;
  stats.pages_live = page_manager.pages_held();
  stats.pages_total = page_manager.options().pages;
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.preemptions = scheduler_.preemptions();
  stats.kernels = runner_.kernels();
  return stats;
}

// Returns false if interrupted.
bool StepLoop::step(Lock& lock, const Interrupt& interrupt) {
  const Hooks::List hooks = hooks_.list();
  scheduler_.set_watched(!hooks.empty());
  StepPlan plan = scheduler_.plan();
  if (plan.chunks.empty()) return true;
  extra_drafts_ = scheduler_.extra_drafts();
  const auto goes_on = [&](const Chunk& chunk) { return entries_.at(chunk.sequence)->request->goes_on(); };
  if (runner_.runs_ahead() && hooks.empty() && std::ranges::any_of(plan.chunks, goes_on))
    scheduler_.plan_ahead(plan);
  bool uninterrupted = true;
  try {
    uninterrupted = run(plan, hooks, lock, interrupt);
  } catch (const PagesLost& loss) {
    fail(scheduler_.recover(loss),
         "a page of its KV cache was lost each time that it was computed; check the disk of kv_dir");
  } catch (const NoRoom& shortage) {
    fail(scheduler_.recover(shortage), text("its KV cache fits nowhere: {}", shortage.what()));
  } catch (...) {
    finish_bookkeeping();
    throw;
  }
  finish_bookkeeping();
  return uninterrupted;
}

void StepLoop::fail(std::span<const SequenceId> sequences, const std::string& why, Failure failure) {
  for (const SequenceId id : sequences) {
    const auto node = entries_.extract(id);
    if (!node) continue;  // It was cancelled during the step.
    const Entry& entry = *node.mapped();
    Update& update = mailboxes_[entry.mailbox].emplace_back();
    update.request = id;
    update.prompt_tokens_done = entry.prompt_tokens_done;
    update.finish_reason = FinishReason::error;
    update.failure = failure;
    update.error = text("the request failed with {} of its prompt's {} tokens read, because {}",
                        entry.prompt_tokens_done, entry.prompt_length, why);
    scheduler_.remove(id);
  }
}

// This runs between steps. Once a caller has heard that the last request is done, its tokens are on the disk.
void StepLoop::finish_bookkeeping() {
  for (const RequestId id : std::exchange(cancelled_, {})) scheduler_.remove(id);
  runner_.write_pages(entries_.empty());
  const PageStore& store = runner_.store();
  counters_.kv_bytes_memory = store.bytes_in_memory(scheduler_.page_manager());
  counters_.kv_bytes_device = store.bytes_on_device(scheduler_.page_manager());
}

// No update is delivered until the forward pass has ended, so an abandoned step leaves no trace. Returns
// false if interrupted.
bool StepLoop::run(const StepPlan& plan, const Hooks::List& hooks, Lock& lock, const Interrupt& interrupt) {
  Entries entries;
  for (const Chunk& chunk : plan.chunks) entries.push_back(entries_.at(chunk.sequence));

  std::vector<Updates> updates(entries.size(), Updates(1));
  bool patched_a_layer = false;
  NonFiniteRows non_finite;
  const auto start = std::chrono::steady_clock::now();
  try {
    stepper_ = std::this_thread::get_id();
    lock.unlock();
    const Finally relock([&] {
      lock.lock();
      stepper_.reset();
      step_ended_.notify_all();
    });
    patched_a_layer = compute(plan, entries, {.hooks = hooks, .non_finite = &non_finite}, interrupt, updates);
  } catch (const Interrupted&) {
    return false;
  } catch (const AllCancelled&) {
    return true;
  }

  std::vector<std::string> faults(entries.size());
  for (size_t i = 0; i < entries.size(); ++i) {
    const Chunk& chunk = plan.chunks[i];
    const int32_t first = plan.batch.query_starts[i];
    faults[i] = non_finite.describe_first(first, plan.batch.query_starts[i + 1] - chunk.drafts, chunk.begin);
    if (patched_a_layer || !faults[i].empty() || entries[i]->request->is_private())
      scheduler_.keep_private(chunk);
  }
  scheduler_.complete(plan, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  ++counters_.steps;
  for (size_t i = 0; i < entries.size(); ++i) {
    if (entries[i]->cancelled) continue;
    if (!faults[i].empty() && entries[i]->request->needs_finite()) {
      fail({&plan.chunks[i].sequence, 1}, faults[i], Failure::non_finite);
    } else {
      deliver(plan.chunks[i], *entries[i], std::move(updates[i]));
    }
  }
  return true;
}

// Returns whether a hook patched a layer.
bool StepLoop::compute(const StepPlan& plan, const Entries& entries, Watch watch, const Interrupt& interrupt,
                       std::span<Updates> updates) {
  const std::vector<int32_t>& starts = plan.batch.query_starts;
  for (size_t i = 0; i < entries.size(); ++i)
    entries[i]->request->prepare(watch, plan.batch, starts[i], starts[i + 1]);
  // Returns the drafts among the chunk's tokens up to `position`.
  const auto drafts_through = [&](size_t chunk, int64_t position) {
    const Chunk& planned = plan.chunks[chunk];
    const int64_t count = std::max<int64_t>(position + 1 - (planned.end - planned.drafts), 0);
    return std::span(plan.batch.tokens).subspan(starts[chunk + 1] - planned.drafts, count);
  };
  // Returns the update that the output at `position` goes into, or null if it does not count.
  const auto update_at = [&](size_t chunk, int64_t position) -> Update* {
    Updates& own = updates[chunk];
    const int64_t token = starts[chunk] + position - plan.chunks[chunk].begin;
    // A draft that is not finite counts as wrong. If the request then draws it, the next step fails.
    if (watch.non_finite->has(token) && entries[chunk]->request->needs_finite()) return nullptr;
    if (const std::span drafts = drafts_through(chunk, position); !drafts.empty()) {
      // These logits count only if the tokens drawn so far are the drafts.
      const bool right = own.size() == drafts.size() && own.back().token == drafts.back();
      if (!right || own.back().finish_reason != FinishReason::none) return nullptr;
      own.emplace_back();
    }
    return &own.back();
  };
  const auto will_decode = [&](size_t chunk) {
    return updates[chunk].back().token && updates[chunk].back().finish_reason == FinishReason::none;
  };
  const auto read = [&](size_t chunk, int64_t position, std::span<const float> logits) {
    if (Update* update = update_at(chunk, position))
      entries[chunk]->request->read(position, logits, sampler_, *update);
  };
  const auto draw_at = [&](size_t chunk, int64_t position) {
    return entries[chunk]->request->draw_at(position, drafts_through(chunk, position));
  };
  const auto take = [&](size_t chunk, int64_t position, Drawn drawn) {
    if (Update* update = update_at(chunk, position))
      entries[chunk]->request->take_drawn(position, std::move(drawn), *update);
  };
  const auto outcome = [&](size_t chunk) {
    ChunkOutcome made{.accepted = std::ssize(updates[chunk]) - 1, .drawn = updates[chunk].back().token};
    if (will_decode(chunk))
      made.drafts = entries[chunk]->request->begin_drafts(extra_drafts_, draft_costs(runner_.model().spec()));
    return made;
  };
  const auto may_stop = [&] {
    if (interrupt && interrupt()) throw Interrupted();
    if (std::ranges::all_of(entries, [](const auto& entry) { return entry->cancelled.load(); })) {
      throw AllCancelled();
    }
  };
  const auto finished = [&] {
    for (size_t chunk = 0; chunk < entries.size(); ++chunk) {
      if (will_decode(chunk)) entries[chunk]->request->predict();
    }
  };
  return runner_.run(plan, {read, draw_at, take, outcome, finished}, may_stop, watch);
}

void StepLoop::deliver(const Chunk& chunk, Entry& entry, Updates updates) {
  const int64_t done = std::clamp(chunk.end, entry.prompt_tokens_done, entry.prompt_length);
  if (entry.prompt_tokens_done == 0) counters_.cached_tokens += chunk.reused;
  counters_.prompt_tokens += done - std::exchange(entry.prompt_tokens_done, done);
  counters_.drafted_tokens += chunk.drafts;
  counters_.accepted_drafts += std::ssize(updates) - 1;

  if (chunk.drafts > 0) scheduler_.keep_drafts(chunk.sequence, std::ssize(updates) - 1);
  if (const Update& last = updates.back(); last.finish_reason != FinishReason::none) {
    scheduler_.remove(chunk.sequence);
    entries_.erase(chunk.sequence);
  } else if (last.token) {
    scheduler_.append(chunk.sequence, *last.token);
    const auto extra = runner_.speculates() ? std::optional(scheduler_.extra_drafts()) : std::nullopt;
    scheduler_.propose(chunk.sequence, entry.request->draft(extra));
  }
  for (Update& update : updates) {
    update.request = chunk.sequence;
    update.cached_tokens = chunk.reused;
    update.prompt_tokens_done = done;
    if (update.token) ++counters_.generated_tokens;
    mailboxes_[entry.mailbox].push_back(std::move(update));
  }
}

}  // namespace farspan
