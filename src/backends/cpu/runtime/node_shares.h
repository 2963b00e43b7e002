#pragma once

#include <vector>

#include "core/sharding.h"
#include "platform/thread_pool.h"

namespace farspan::cpu {

// Divides anything among a pool's NUMA nodes, as the pool divides the tasks of a job in ranges.
class NodeShares {
 public:
  explicit NodeShares(const ThreadPool& pool) : ranges_(pool.node_ranges(kWhole)) {}

  int count() const { return static_cast<int>(ranges_.size()); }
  // `index` counts the pool's nodes from 0.
  Interval share(int index, int64_t items) const {
    const auto edge = [&](int64_t part) { return (part * items + kWhole / 2) / kWhole; };
    return {edge(ranges_[index].begin), edge(ranges_[index].end)};
  }
  // Returns the kernel's number for the node whose share holds an item.
  int node_of(int64_t item, int64_t items) const {
    int index = 0;
    while (share(index, items).end <= item) ++index;
    return ranges_[index].node;
  }

 private:
  static constexpr int64_t kWhole = int64_t{1} << 20;

  std::vector<ThreadPool::NodeRange> ranges_;
};

}  // namespace farspan::cpu
