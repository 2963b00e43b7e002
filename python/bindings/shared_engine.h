#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "engine/mailbox.h"
#include "farspan/engine.h"

namespace farspan::python {

// An engine with many callers, any of which may close it.
class SharedEngine {
 public:
  explicit SharedEngine(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  // Throws once the engine is closed.
  std::shared_ptr<Engine> engine() const;
  // Returns null once the engine is closed.
  std::shared_ptr<Engine> engine_if_open() const;
  // Calls in flight throw at their next layer, and the last of them to leave frees the model.
  void close();

  // Returns an interrupt that also throws once the engine is closed. `interrupt` must outlive it.
  Interrupt or_closed(const Interrupt& interrupt) const;

 private:
  mutable std::mutex mutex_;
  std::shared_ptr<Engine> engine_;
};

// A Python caller's mailbox, whose requests end when it does. The engine sorts updates to their owners
// because in Python a KeyboardInterrupt in one caller could drop those of another.
class Inbox {
 public:
  explicit Inbox(const SharedEngine& shared) : shared_(shared) {}
  ~Inbox() { cancel_all(); }
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;

  RequestId submit(std::span<const Token> prompt, const SamplingParams& params);
  void cancel(RequestId request);
  void cancel_all();
  // Steps, or waits for another thread's step, until there are updates. Returns none once all its requests
  // have ended. `interrupt` stops it by throwing.
  std::vector<Update> collect(const Interrupt& interrupt);

 private:
  const SharedEngine& shared_;
  MailboxId mailbox_ = new_mailbox();
  // This is false while there can be nothing to cancel, so that dropping an Inbox then calls no rank. The GIL
  // guards it.
  bool in_use_ = false;
};

}  // namespace farspan::python
