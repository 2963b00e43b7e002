#include "support/disk_faults.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <random>
#include <string_view>
#include <thread>

namespace farspan {
namespace {

std::atomic<DiskFaults*> present_faults = nullptr;

void delay(const DiskFaults& faults) {
  static std::atomic<uint32_t> threads = 0;
  thread_local std::mt19937 random(threads++);
  if (faults.max_delay > 0 && random() % 16 == 0)
    std::this_thread::sleep_for(std::chrono::microseconds(random() % faults.max_delay));
}

int fail_with(int code) {
  errno = code;
  return -1;
}

bool is_fatal_change(DiskFaults& faults) { return faults.changes++ == faults.killed_at; }

bool refuses_change() {
  DiskFaults* faults = present_faults;
  if (faults != nullptr && is_fatal_change(*faults)) raise(SIGKILL);
  return faults != nullptr && faults->read_only;
}

}  // namespace

DiskFaults::DiskFaults() { present_faults = this; }
DiskFaults::~DiskFaults() { present_faults = nullptr; }

// The linker's --wrap gives these names their meaning.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" {

int __real_open(const char* path, int flags, mode_t mode);
int __real_unlink(const char* path);
int __real_ftruncate(int file, off_t size);
ssize_t __real_preadv(int file, const iovec* parts, int count, off_t offset);
ssize_t __real_pwritev(int file, const iovec* parts, int count, off_t offset);

int __wrap_open(const char* path, int flags, mode_t mode) {
  const DiskFaults* faults = present_faults;
  if (faults != nullptr && faults->open_error != 0 && std::string_view(path).ends_with(".run"))
    return fail_with(faults->open_error);
  return (flags & O_ACCMODE) != O_RDONLY && refuses_change() ? fail_with(EROFS)
                                                             : __real_open(path, flags, mode);
}

int __wrap_unlink(const char* path) {
  if (refuses_change()) return fail_with(EROFS);
  struct stat found {};
  DiskFaults* faults = present_faults;
  if (faults != nullptr && stat(path, &found) == 0 && found.st_blocks > 0)
    faults->full_until_a_removal = false;
  return __real_unlink(path);
}

int __wrap_ftruncate(int file, off_t size) {
  return refuses_change() ? fail_with(EROFS) : __real_ftruncate(file, size);
}

ssize_t __wrap_preadv(int file, const iovec* parts, int count, off_t offset) {
  if (DiskFaults* faults = present_faults) {
    ++faults->reads;
    ++faults->reads_under_way;
    delay(*faults);
    --faults->reads_under_way;
    if (faults->unreadable) return fail_with(EIO);
    if (faults->read_error != 0 && offset > 0) return fail_with(faults->read_error);
    if (faults->refuses_direct_reads && (fcntl(file, F_GETFL) & O_DIRECT) != 0) {
      ++faults->refused_direct_reads;
      return fail_with(EINVAL);
    }
  }
  return __real_preadv(file, parts, count, offset);
}

ssize_t __wrap_pwritev(int file, const iovec* parts, int count, off_t offset) {
  if (DiskFaults* faults = present_faults) {
    delay(*faults);
    if (is_fatal_change(*faults)) {
      const iovec half{parts->iov_base, parts->iov_len / 2};
      count > 1 ? __real_pwritev(file, parts, count / 2, offset) : __real_pwritev(file, &half, 1, offset);
      raise(SIGKILL);
    }
    if (faults->read_only) return fail_with(EROFS);
    if ((faults->full || faults->full_until_a_removal) && offset > 0)
      return fail_with(ENOSPC);  // a file's first block is there
  }
  return __real_pwritev(file, parts, count, offset);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace farspan
