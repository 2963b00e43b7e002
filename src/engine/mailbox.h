#pragma once

// A mailbox is where the updates of one caller's requests wait until that caller takes them. StepLoop keeps
// all mailboxes, so callers know them only by id, whether the loop is in their process or on rank 0. A
// mailbox needs no opening, and takes no memory once its requests have ended and it is empty.

#include <atomic>
#include <cstdint>

namespace farspan {

using MailboxId = int64_t;

// The mailbox of Engine::submit and Engine::step.
constexpr MailboxId kEngineMailbox = 0;

// Returns a positive id that is new to this process. OwnRequest negates it, so that rank 0's ids differ from
// those of its caller.
inline MailboxId new_mailbox() {
  static std::atomic<MailboxId> last = kEngineMailbox;
  return ++last;
}

// How long a caller steps the engine while its mailbox is empty.
enum class Until : uint8_t {
  one_step,  // It runs one step at most.
  update,    // It goes on while the mailbox has unfinished requests.
};

}  // namespace farspan
