#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <utility>

#include "engine/service.h"
#include "engine/step_loop.h"

namespace farspan {

// A request that has a mailbox and a caller to itself, and that ends when that caller leaves.
class OwnRequest {
 public:
  OwnRequest(StepLoop& loop, std::span<const Token> prompt, std::shared_ptr<Request> request) : loop_(loop) {
    loop.add(prompt, std::move(request), mailbox_);
  }
  ~OwnRequest() { loop_.cancel_all(mailbox_); }
  OwnRequest(const OwnRequest&) = delete;
  OwnRequest& operator=(const OwnRequest&) = delete;

  // Steps until the request ends, `on_update` returns false or `interrupt` true, and says how it ended.
  FinishReason follow(const OnUpdate& on_update, const Interrupt& interrupt) {
    while (loop_.advance(mailbox_, Until::update, interrupt)) {
      std::vector<Update> updates = loop_.take(mailbox_);
      if (updates.empty()) break;
      for (Update& update : updates) {
        if (update.failure == Failure::cache) throw FileError(update.error);
        if (update.failure != Failure::none) throw std::invalid_argument(update.error);
        const bool go_on = on_update(update);
        if (update.finish_reason != FinishReason::none) return update.finish_reason;
        if (!go_on) return FinishReason::cancelled;
      }
    }
    return FinishReason::cancelled;
  }
  // Returns false if interrupted.
  bool finish(const Interrupt& interrupt) {
    return follow([](Update&) { return true; }, interrupt) != FinishReason::cancelled;
  }

 private:
  StepLoop& loop_;
  MailboxId mailbox_ = -new_mailbox();
};

}  // namespace farspan
