#pragma once

#include <algorithm>
#include <cstdint>

#include "core/integers.h"

namespace farspan {

// [begin, end)
struct Interval {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool contains(int64_t index) const { return begin <= index && index < end; }
  Interval operator*(int64_t width) const { return {begin * width, end * width}; }
  bool operator==(const Interval&) const = default;
};

// How work is divided under tensor parallelism: this process's rank, out of `ranks`.
struct Sharding {
  int64_t rank = 0;
  int64_t ranks = 1;

  // Returns this rank's part of `count` things, cut at multiples of `unit`. No part is larger than rank 0's.
  Interval of(int64_t count, int64_t unit = 1) const {
    const int64_t units = ceil_div(count, unit);
    const auto start = [&](int64_t index) {
      return std::min(count, (index * (units / ranks) + std::min(index, units % ranks)) * unit);
    };
    return {start(rank), start(rank + 1)};
  }
};

}  // namespace farspan
