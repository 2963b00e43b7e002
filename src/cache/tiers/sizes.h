#pragma once

#include <cstdint>
#include <vector>

#include "cache/layout.h"

namespace farspan {

// How the memory of a KV cache with a disk under it is divided, apart from its windows. Each step reads all
// of a scanned track, but only the top-k rows of a gathered one.
struct TierSizes {
  // A slot holds one page in memory. These are the slots of each track of either kind.
  int64_t scanned_slots = 0;
  int64_t gathered_slots = 0;
  int64_t hot_pages = 0;  // Each gathered track caches single rows from the disk in so many pages.
  // Scans are read through a ring of these buffers.
  int64_t buffers = 0;
  int64_t buffer_bytes = 0;

  int64_t slots_of(const TrackLayout& track) const {
    return track.spec.top_k > 0 ? gathered_slots : scanned_slots;
  }
  int64_t hot_pages_of(const TrackLayout& track) const { return track.spec.top_k > 0 ? hot_pages : 0; }
  int64_t bytes(const CacheLayout& layout) const;
};

// Returns the smallest sizes that work, with `open_pages` being written at once and a context of at most
// `context_pages`.
TierSizes min_tier_sizes(const CacheLayout& layout, int64_t open_pages, int64_t context_pages);
// Returns `minimum`, enlarged to fill a budget in bytes.
TierSizes spread_budget(const TierSizes& minimum, const CacheLayout& layout, int64_t budget,
                        int64_t context_pages);

}  // namespace farspan
