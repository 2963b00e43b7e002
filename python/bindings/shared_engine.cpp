#include "shared_engine.h"

#include <utility>

#include "core/error.h"
#include "engine/engine_access.h"
#include "engine/service.h"

namespace farspan::python {

std::shared_ptr<Engine> SharedEngine::engine_if_open() const {
  const std::scoped_lock lock(mutex_);
  return engine_;
}

std::shared_ptr<Engine> SharedEngine::engine() const {
  std::shared_ptr<Engine> engine = engine_if_open();
  require(engine != nullptr, "this LLM has been closed");
  return engine;
}

void SharedEngine::close() {
  std::shared_ptr<Engine> engine;  // This is freed after the mutex is unlocked.
  const std::scoped_lock lock(mutex_);
  engine.swap(engine_);
}

Interrupt SharedEngine::or_closed(const Interrupt& interrupt) const {
  return [this, &interrupt] {
    engine();
    return interrupt && interrupt();
  };
}

RequestId Inbox::submit(std::span<const Token> prompt, const SamplingParams& params) {
  in_use_ = true;
  return EngineAccess::service_of(*shared_.engine()).submit(prompt, params, mailbox_);
}

void Inbox::cancel(RequestId request) {
  if (const std::shared_ptr<Engine> engine = shared_.engine_if_open()) engine->cancel(request);
}

void Inbox::cancel_all() {
  if (!std::exchange(in_use_, false)) return;
  if (const std::shared_ptr<Engine> engine = shared_.engine_if_open())
    EngineAccess::service_of(*engine).cancel_all(mailbox_);
}

std::vector<Update> Inbox::collect(const Interrupt& interrupt) {
  return EngineAccess::service_of(*shared_.engine())
      .collect(mailbox_, Until::update, shared_.or_closed(interrupt));
}

}  // namespace farspan::python
