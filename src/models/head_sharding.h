#pragma once

#include <cstdint>
#include <vector>

#include "core/sharding.h"

namespace farspan {

// The heads of attention that one rank computes.
struct HeadSharding {
  // Refuses a number of ranks that does not divide the heads, or that neither divides `groups` nor is a
  // multiple of it.
  static HeadSharding of(const Sharding& sharding, int64_t heads, int64_t kv_heads = 1, int64_t groups = 1);

  // The channels of `kv`, with neighbours joined.
  std::vector<Interval> kv_channels(int64_t head_width) const;

  Interval queries;
  // The KV head of each equal group of `queries`. So several ranks may hold one, and a rank whose heads lie
  // unevenly across two groups holds one twice.
  std::vector<int64_t> kv;
};

}  // namespace farspan
