#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "cache/layout.h"
#include "cache/ledger.h"
#include "cache/track_handle.h"
#include "core/batch.h"
#include "core/memory.h"

namespace farspan {

// The bytes of the cache. One page id names a page in every track, or in every track of one window. Memory is
// taken as pages are written.
class Store {
 public:
  // The layout outlives it.
  Store(const CacheLayout& layout, const LedgerOptions& size);

  // In order. Pages are copied whole, since only the back end knows where in them a row lies.
  void copy(std::span<const PageCopy> copies);
  // One for each track, valid until the next call and within the present scope of `ops`.
  std::vector<TrackHandle> handles(Ops& ops, const Batch& batch);

 private:
  const CacheLayout& layout_;
  std::vector<Reservation> memory_;  // by track
  std::vector<Pages> pages_;
  std::map<int64_t, TrackPlaces> by_ratio_;
  std::vector<TrackPlaces> by_pool_;
};

}  // namespace farspan
