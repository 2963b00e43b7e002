#pragma once

// How a model's tracks lie in pages.

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "cache/page_manager.h"
#include "ops/pages.h"

namespace farspan {

struct TrackLayout {
  // Returns a view of `count` pages that begin at `data`.
  Pages pages(std::byte* data, int64_t count) const;
  static const std::byte* data_of(const Pages& pages);

  TrackSpec spec;
  CacheFormat format = CacheFormat::bits16;
  bool packed = false;           // whether the rows are in PackedPages, and not in RowPages
  std::optional<size_t> pool{};  // set for a window: the pool that its pages come from
  int64_t page_rows = 0;
  int64_t page_bytes = 0;
  bool key_scales_last = false;  // see PageRules
};

// Returns a format for each track: `wanted` where the track can hold it, float32 for a pooled window, else 16
// bits.
std::vector<CacheFormat> track_formats(std::span<const TrackSpec> specs, CacheFormat wanted);

struct StateLayout {
  StateSpec spec;
  int64_t offset = 0;  // in bytes, within a slot
};

struct CacheLayout {
  // `formats` has one for each track, which that track can hold.
  CacheLayout(const PageRules& rules, std::span<const TrackSpec> specs, std::span<const CacheFormat> formats,
              int64_t block_size, std::span<const StateSpec> state_specs = {}, int64_t max_drafts = 0);

  // Returns the bytes that a page manager of this size needs for windows, and for its reserved slots.
  int64_t bounded_bytes(const PageManagerOptions& size) const;
  // Returns a budget from which on there are at least `pages` pages. `size` is what another budget led to.
  int64_t budget_for(int64_t pages, const PageManagerOptions& size) const;

  std::vector<TrackLayout> tracks;
  int64_t page_tokens = 0;      // the block size, or more, so that a page holds a row of each track
  int64_t page_bytes = 0;       // one page's size, over all tracks but the windows
  std::vector<Window> windows;  // the window of each pool of pages
  std::vector<int64_t> window_page_bytes;  // the size of a page in each pool, over all the pool's tracks
  std::vector<StateLayout> states;
  int64_t slot_bytes = 0;   // one slot's size, over all states
  int64_t slot_drafts = 0;  // how many drafts a slot has room for
};

}  // namespace farspan
