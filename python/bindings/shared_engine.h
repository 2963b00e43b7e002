#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "farspan/engine.h"

namespace farspan::python {

class Inbox;

// An engine with many callers, any of which may close it. Updates are sorted to their owners here and not in
// Python, where a KeyboardInterrupt in one caller could drop those of another.
class SharedEngine {
 public:
  explicit SharedEngine(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}

  // Throws once closed. Calls in flight throw at their next layer, and the last to leave frees the model.
  std::shared_ptr<Engine> engine() const;
  void close();

  // Also throws once closed. `interrupt` outlives it.
  Interrupt or_closed(const Interrupt& interrupt) const;

  // Set while a hook runs. That step may be one of `logits`, which no Inbox knows of.
  std::atomic<std::thread::id> hooking;

 private:
  friend class Inbox;
  using Lock = std::unique_lock<std::mutex>;

  void require_open() const;
  void step(Engine& engine, Lock& lock, const Interrupt& interrupt);

  std::atomic<bool> closed_ = false;
  // Guards what follows, and every Inbox. Never held during a step or an interrupt.
  mutable std::mutex mutex_;
  std::condition_variable step_ended_;
  std::shared_ptr<Engine> engine_;
  std::optional<std::thread::id> stepper_;  // one at a time, so that updates are delivered in order
  std::unordered_map<RequestId, Inbox*> owners_;
};

// The requests of one caller, which end when it does.
class Inbox {
 public:
  explicit Inbox(SharedEngine& shared) : shared_(shared) {}
  ~Inbox() { cancel_all(); }
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;

  RequestId submit(std::span<const Token> prompt, const SamplingParams& params);
  void cancel(RequestId request);
  void cancel_all();
  // Steps, or waits for another's step, until there are updates. Empty once all its requests have ended.
  // `interrupt` stops it by throwing.
  std::vector<Update> collect(const Interrupt& interrupt);

 private:
  friend class SharedEngine;

  void drop(RequestId request);

  SharedEngine& shared_;
  std::unordered_set<RequestId> unfinished_;
  std::vector<Update> updates_;
};

}  // namespace farspan::python
