#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace farspan {

// What different threads write lies so far apart, since processors fetch cache lines in pairs.
constexpr size_t kUnsharedBytes = 128;

// The tasks that nobody has taken yet. Its owner takes the first, and others the last, so that the owner goes
// on reading memory in order. Whoever gets a task gets one of the present job, however late it came.
class alignas(kUnsharedBytes) TaskRange {
 public:
  static constexpr int64_t kNone = -1;

  void fill(int64_t begin, int64_t end) { bounds_.store(end * kEndUnit + begin, std::memory_order_release); }
  bool has_tasks() const { return is_open(bounds_.load(std::memory_order_relaxed)); }

  int64_t take_first() {
    const int64_t before = has_tasks() ? bounds_.fetch_add(1, std::memory_order_acquire) : 0;
    return is_open(before) ? before % kEndUnit : kNone;
  }
  int64_t take_last() {
    const int64_t before = has_tasks() ? bounds_.fetch_sub(kEndUnit, std::memory_order_acquire) : 0;
    return is_open(before) ? before / kEndUnit - 1 : kNone;
  }

 private:
  static constexpr int64_t kEndUnit = int64_t{1} << 32;
  static bool is_open(int64_t bounds) { return (bounds & (kEndUnit - 1)) < bounds >> 32; }

  std::atomic<int64_t> bounds_ = 0;
};

}  // namespace farspan
