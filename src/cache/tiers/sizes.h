#pragma once

#include <cstdint>
#include <vector>

#include "cache/layout.h"

namespace farspan {

// How the memory of a cache with a disk under it is divided, apart from its windows.
struct TierSizes {
  // Pages in memory, of each track that is scanned and of each that is gathered.
  int64_t scanned_slots = 0;
  int64_t gathered_slots = 0;
  int64_t hot_pages = 0;  // of each gathered track: room for single rows from the disk
  // The ring that scans are read through.
  int64_t buffers = 0;
  int64_t buffer_bytes = 0;

  int64_t slots_of(const TrackLayout& track) const {
    return track.spec.top_k > 0 ? gathered_slots : scanned_slots;
  }
  int64_t hot_pages_of(const TrackLayout& track) const { return track.spec.top_k > 0 ? hot_pages : 0; }
  int64_t bytes(const CacheLayout& layout) const;
};

// The least that works, with so many pages being written at once and a context of at most so many.
TierSizes min_tier_sizes(const CacheLayout& layout, int64_t open_pages, int64_t context_pages);
// Adds to `minimum` what a budget leaves.
TierSizes spread_budget(const TierSizes& minimum, const CacheLayout& layout, int64_t budget,
                        int64_t context_pages);

}  // namespace farspan
