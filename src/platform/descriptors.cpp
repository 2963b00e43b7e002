#include "platform/descriptors.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

namespace farspan {
namespace {

// A borrower may be the waiting thread itself.
constexpr std::chrono::seconds kMaxDescriptorWait{2};

struct Spares {
  std::mutex mutex;
  std::condition_variable returned;
  int users = 0;
  int original = -1;  // Each spare is a duplicate of this.
  std::vector<int> held;
  int borrowed = 0;
  std::atomic<bool> is_short = false;

  void update() {
    is_short = users > 0 && std::ssize(held) < DescriptorReserve::kSize;
    borrowed = std::clamp(borrowed, 0, DescriptorReserve::kSize - static_cast<int>(held.size()));
  }
};

// It is never freed, since an engine may outlive the statics.
Spares& spares() {
  static auto* const spares = new Spares;
  return *spares;
}

bool lacks_descriptor(int result) { return result < 0 && (errno == EMFILE || errno == ENFILE); }

}  // namespace

DescriptorReserve::DescriptorReserve() {
  Spares& pool = spares();
  const std::scoped_lock lock(pool.mutex);
  ++pool.users;
  if (pool.original < 0) pool.original = eventfd(0, EFD_CLOEXEC);
  while (std::ssize(pool.held) < kSize) {
    const int spare = fcntl(pool.original, F_DUPFD_CLOEXEC, 0);
    if (spare < 0) break;
    pool.held.push_back(spare);
  }
  pool.update();
}

DescriptorReserve::~DescriptorReserve() {
  Spares& pool = spares();
  const std::scoped_lock lock(pool.mutex);
  if (--pool.users > 0) return;
  for (const int spare : pool.held) ::close(spare);
  ::close(pool.original);
  pool.held.clear();
  pool.original = -1;
  pool.update();
}

int DescriptorReserve::open(FunctionRef<int()> call) {
  Spares& pool = spares();
  if (!pool.is_short) {
    const int descriptor = call();
    if (!lacks_descriptor(descriptor)) return descriptor;
  }
  std::unique_lock lock(pool.mutex);
  int descriptor = call();
  while (lacks_descriptor(descriptor)) {
    const int cause = errno;
    pool.returned.wait_for(lock, kMaxDescriptorWait,
                           [&] { return !pool.held.empty() || pool.borrowed == 0; });
    errno = cause;
    if (pool.held.empty()) break;
    pool.is_short = true;
    ::close(pool.held.back());
    pool.held.pop_back();
    descriptor = call();
    if (descriptor >= 0) {
      ++pool.borrowed;
    } else if (!lacks_descriptor(descriptor)) {
      const int other_cause = errno;  // A missing file, say, must not cost a spare.
      if (const int spare = fcntl(pool.original, F_DUPFD_CLOEXEC, 0); spare >= 0) pool.held.push_back(spare);
      errno = other_cause;
    }
    pool.update();
  }
  return descriptor;
}

// dup3 closes the file and keeps its number in one call, so no other thread can take the number.
void DescriptorReserve::close(int descriptor) {
  Spares& pool = spares();
  if (pool.is_short) {
    const std::scoped_lock lock(pool.mutex);
    if (pool.is_short && dup3(pool.original, descriptor, O_CLOEXEC) >= 0) {
      pool.held.push_back(descriptor);
      --pool.borrowed;
      pool.update();
      pool.returned.notify_all();
      return;
    }
  }
  ::close(descriptor);
}

}  // namespace farspan
