#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "cache/tiers/hot_rows.h"
#include "cache/tiers/residency.h"
#include "cache/tiers/scans.h"
#include "cache/track_handle.h"

namespace farspan {

// Lets a step read a KV cache that lies partly in memory and partly on a disk.
class Tiers final : public TrackReader {
 public:
  // `memory` is by track: its slots, then its hot pages. That of the states comes last. `growth` may be null.
  // The arguments must outlive this object.
  Tiers(const CacheLayout& layout, const TierSizes& sizes, std::span<std::byte* const> memory, DiskTier& disk,
        CacheGrowth* growth);

  // The next three may throw PagesLost, and `begin_step` also NoRoom. The batch must outlive the step.
  void begin_step(const Batch& batch);
  void scan(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit) override;
  void gather(size_t track, const Source& whole, VisitTokens visit) override;
  void abandon_step();

  // Returns the step's block table in slots, with -1 for a page that is not in memory. Padding holds
  // anything.
  Tensor table_of(size_t track) const;
  Residency& residency() { return residency_; }
  int64_t bytes_in_use() const;

 private:
  const CacheLayout& layout_;
  Residency residency_;
  Scans scans_;
  std::map<size_t, HotRows> hot_rows_;
  const Batch* batch_ = nullptr;
  std::vector<std::vector<int32_t>> tables_;
};

}  // namespace farspan
