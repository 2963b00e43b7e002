#pragma once

#include <atomic>
#include <cstdint>

namespace farspan {

// While one of these lives, the library's calls to the file system misbehave as it says. Make it before the
// engines that it is meant for.
struct DiskFaults {
  DiskFaults();
  ~DiskFaults();
  DiskFaults(const DiskFaults&) = delete;
  DiskFaults& operator=(const DiskFaults&) = delete;

  std::atomic<bool> full = false;
  std::atomic<bool> full_until_a_removal = false;  // of a file that was there before
  std::atomic<bool> read_only = false;
  std::atomic<bool> unreadable = false;
  std::atomic<bool> refuses_direct_reads = false;  // with EINVAL
  std::atomic<int> open_error = 0;                 // an errno, for each entry of a cache that is opened
  std::atomic<int> read_error = 0;                 // an errno, for each read but of a file's start
  std::atomic<int> max_delay = 0;                  // microseconds, before one transfer in 16
  // The process gets SIGKILL at the change to the disk with this number; in a write, half way through.
  std::atomic<int64_t> killed_at = -1;

  std::atomic<int64_t> changes = 0;
  std::atomic<int64_t> reads = 0;
  std::atomic<int64_t> reads_under_way = 0;
  std::atomic<int64_t> refused_direct_reads = 0;
};

}  // namespace farspan
