#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cache/ledger.h"
#include "cache/track_handle.h"
#include "core/batch.h"
#include "core/memory.h"

namespace farspan {

// The bytes of the cache. One page id names a page in every track. Memory is taken as pages are written.
class Store {
 public:
  // Of one page, all tracks together.
  static int64_t page_bytes(const Backend& backend, std::span<const TrackSpec> tracks, int64_t page_tokens);

  Store(const Backend& backend, std::span<const TrackSpec> tracks, const LedgerOptions& size);

  // In order. Pages are copied whole, since only the back end knows where in them a row lies.
  void copy(std::span<const PageCopy> copies);
  // One for each track, valid within the present scope of `ops`.
  std::vector<TrackHandle> handles(Ops& ops, const Batch& batch) const;

 private:
  std::vector<Reservation> memory_;
  std::vector<PackedPages> tracks_;
};

}  // namespace farspan
