#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cache/layout.h"
#include "cache/ledger.h"
#include "cache/tiers/tiers.h"
#include "cache/track_handle.h"
#include "core/batch.h"
#include "core/memory.h"

namespace farspan {

// The bytes of the cache. One page id names a page in every track, or in every track of one window. Memory is
// taken as pages are written.
class Store {
 public:
  // The layout outlives it, and so does the disk, if there is one. Without it, `tiers` is not read.
  Store(const CacheLayout& layout, const LedgerOptions& size, const TierSizes& tiers, DiskTier* disk);

  // In order. Pages are copied whole, since only the back end knows where in them a row lies.
  void copy(std::span<const PageCopy> copies);
  // Gives `body` a handle for each track, within the present scope of `ops`. May throw PagesLost or NoRoom.
  void run_step(Ops& ops, const Batch& batch, FunctionRef<void(std::span<TrackHandle>)> body);

  // Null without a disk.
  Residency* residency() { return tiers_ ? &tiers_->residency() : nullptr; }
  int64_t bytes_in_memory(const Ledger& ledger) const;

 private:
  std::vector<TrackHandle> handles(Ops& ops, const Batch& batch) const;

  const CacheLayout& layout_;
  std::vector<Reservation> memory_;  // by track
  std::vector<Pages> pages_;
  std::unique_ptr<Tiers> tiers_;
};

}  // namespace farspan
