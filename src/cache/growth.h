#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "core/error.h"

namespace farspan {

// Lets a cache take more memory only while the machine has it to spare. Other processes may have taken what
// was available when the cache was sized. Only the thread that plans or runs a step uses it.
class CacheGrowth {
 public:
  // `available` gives the bytes that the machine has now. `reserve` of them are never taken.
  CacheGrowth(std::function<int64_t()> available, int64_t reserve)
      : available_(std::move(available)), reserve_(reserve), allowance_(reserve / kReadingsPerReserve) {}

  bool allows(int64_t bytes) {
    if (bytes > allowance_) {
      last_reading_ = available_();
      allowance_ =
          std::clamp<int64_t>(last_reading_ - reserve_, 0, std::max(bytes, reserve_ / kReadingsPerReserve));
    }
    return bytes <= allowance_;
  }
  bool take(int64_t bytes) {
    if (!allows(bytes)) return false;
    allowance_ -= bytes;
    return true;
  }
  // Returns the cause of the latest refusal.
  std::string shortage() const {
    return text("the machine is short of memory, with {} MiB available, and the KV cache leaves it {} MiB",
                last_reading_ >> 20, reserve_ >> 20);
  }

 private:
  // Reading the available memory takes time, so one reading allows 1/16 of the reserve to be taken.
  static constexpr int64_t kReadingsPerReserve = 16;

  std::function<int64_t()> available_;
  int64_t reserve_;
  int64_t allowance_;  // bytes that may be taken before the next reading
  int64_t last_reading_ = 0;
};

}  // namespace farspan
