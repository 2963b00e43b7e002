#include "shared_engine.h"

#include <chrono>
#include <exception>
#include <utility>

#include "core/error.h"

namespace farspan::python {
namespace {

// How often a caller that waits for another's step asks its own interrupt.
constexpr std::chrono::milliseconds kPollInterval{50};

}  // namespace

std::shared_ptr<Engine> SharedEngine::engine() const {
  const Lock lock(mutex_);
  require_open();
  return engine_;
}

void SharedEngine::close() {
  std::shared_ptr<Engine> engine;  // freed after the lock
  const Lock lock(mutex_);
  closed_ = true;
  engine.swap(engine_);
}

void SharedEngine::require_open() const { require(!closed_, "this LLM has been closed"); }

Interrupt SharedEngine::or_closed(const Interrupt& interrupt) const {
  return [this, &interrupt] {
    require_open();
    return interrupt && interrupt();
  };
}

void SharedEngine::step(Engine& engine, Lock& lock, const Interrupt& interrupt) {
  std::vector<Update> updates;
  std::exception_ptr thrown;
  stepper_ = std::this_thread::get_id();
  lock.unlock();
  try {
    updates = engine.step(interrupt);
  } catch (...) {
    thrown = std::current_exception();
  }
  lock.lock();
  stepper_.reset();
  step_ended_.notify_all();
  if (thrown) std::rethrow_exception(thrown);

  for (Update& update : updates) {
    const auto owner = owners_.find(update.request);
    if (owner == owners_.end()) continue;  // cancelled as the step ended
    Inbox& inbox = *owner->second;
    if (update.finish_reason != FinishReason::none) {
      inbox.unfinished_.erase(update.request);
      owners_.erase(owner);
    }
    inbox.updates_.push_back(std::move(update));
  }
}

RequestId Inbox::submit(std::span<const Token> prompt, const SamplingParams& params) {
  const SharedEngine::Lock lock(shared_.mutex_);
  shared_.require_open();
  const RequestId request = shared_.engine_->submit(prompt, params);
  shared_.owners_.emplace(request, this);
  unfinished_.insert(request);
  return request;
}

void Inbox::cancel(RequestId request) {
  const SharedEngine::Lock lock(shared_.mutex_);
  if (unfinished_.erase(request) > 0) drop(request);
  std::erase_if(updates_, [&](const Update& update) { return update.request == request; });
}

void Inbox::cancel_all() {
  const SharedEngine::Lock lock(shared_.mutex_);
  for (const RequestId request : unfinished_) drop(request);
  unfinished_.clear();
  updates_.clear();
}

std::vector<Update> Inbox::collect(const Interrupt& interrupt) {
  const std::shared_ptr<Engine> engine = shared_.engine();
  const Interrupt check = shared_.or_closed(interrupt);
  SharedEngine::Lock lock(shared_.mutex_);
  require(shared_.stepper_ != std::this_thread::get_id() && shared_.hooking != std::this_thread::get_id(),
          "a hook or a signal handler must not generate during a step");
  while (updates_.empty() && !unfinished_.empty()) {
    if (!shared_.stepper_) {
      shared_.step(*engine, lock, check);
      continue;
    }
    shared_.step_ended_.wait_for(lock, kPollInterval);
    lock.unlock();
    check();
    lock.lock();
  }
  return std::exchange(updates_, {});
}

void Inbox::drop(RequestId request) {
  shared_.owners_.erase(request);
  if (shared_.engine_) shared_.engine_->cancel(request);
}

}  // namespace farspan::python
