#include "platform/fault_guard.h"

#include <sys/mman.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <forward_list>
#include <mutex>

namespace farspan {

// The handler can take no lock, so ranges form a list that only grows, and whose nodes are used again.
struct FaultGuard::Range {
  std::atomic<bool> taken = true;
  std::atomic<const char*> data = nullptr;
  std::atomic<size_t> size = 0;
  std::atomic<bool> faulted = false;
  Range* next = nullptr;
};

namespace {

std::atomic<FaultGuard::Range*> guarded_ranges = nullptr;
std::atomic<const struct sigaction*> displaced_action = nullptr;
std::atomic<bool> passing_on = false;

bool absorb_fault(const void* address) {
  for (FaultGuard::Range* range = guarded_ranges; range != nullptr; range = range->next) {
    const size_t size = range->size;
    const char* data = range->data;
    if (reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(data) >= size) continue;
    range->faulted = true;
    return mmap(const_cast<char*>(data), size, PROT_READ,
                MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) != MAP_FAILED;
  }
  return false;
}

void on_bus_error(int number, siginfo_t* info, void* context) {
  const int saved_errno = errno;
  const bool is_fault = info->si_code > 0;  // A signal sent by a process has no positive code.
  const bool absorbed = is_fault && absorb_fault(info->si_addr);
  errno = saved_errno;
  if (absorbed) return;

  const struct sigaction* other = displaced_action;
  if (other != nullptr && other->sa_handler == SIG_IGN && !is_fault) return;
  // A handler that once displaced ours hands the signal back by raising it again.
  const bool came_back = passing_on.exchange(true) && !is_fault;
  if (came_back || other == nullptr || other->sa_handler == SIG_DFL || other->sa_handler == SIG_IGN) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  } else if ((other->sa_flags & SA_SIGINFO) != 0) {
    other->sa_sigaction(number, info, context);
  } else {
    other->sa_handler(number);
  }
  passing_on = false;
}

FaultGuard::Range* take_range() {
  for (FaultGuard::Range* range = guarded_ranges; range != nullptr; range = range->next) {
    if (!range->taken.exchange(true)) return range;
  }
  auto* range = new FaultGuard::Range{.next = guarded_ranges};
  while (!guarded_ranges.compare_exchange_weak(range->next, range)) {
  }
  return range;
}

}  // namespace

FaultGuard::FaultGuard(std::string_view mapping) : range_(take_range()) {
  range_->faulted = false;
  range_->data = mapping.data();
  range_->size = mapping.size();
  take_signal();
}

FaultGuard::~FaultGuard() {
  range_->size = 0;
  range_->taken = false;
}

void FaultGuard::take_signal() {
  struct sigaction present {};
  sigaction(SIGBUS, nullptr, &present);
  if (present.sa_sigaction == on_bus_error) return;
  // The handler may be reading an earlier one, so none is freed.
  static auto* const displaced = new std::forward_list<struct sigaction>;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  displaced_action = &displaced->emplace_front(present);
  struct sigaction own {};
  own.sa_sigaction = on_bus_error;
  own.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;
  sigaction(SIGBUS, &own, nullptr);
}

bool FaultGuard::has_faulted() const { return range_->faulted; }

}  // namespace farspan
