#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "cache/tiers/residency.h"
#include "cache/track_handle.h"

namespace farspan {

// Reads the top-k rows of one gathered track from the disk, and caches those that are selected often. The
// cached rows lie in pages after the track's slots, so one index list can name rows of both kinds, in any
// order.
class HotRows {
 public:
  HotRows(size_t track, const TrackLayout& layout, const TierSizes& sizes, Residency& residency,
          DiskTier& disk);

  // The pages of `whole` are the track's slots. Throws DamagedRun.
  void gather(const Batch& batch, const Source& whole, TrackReader::VisitTokens visit);
  int64_t bytes_in_use() const { return std::ssize(rows_) * row_bytes_; }

 private:
  struct Row {
    int64_t key = 0;
    int64_t round = 0;   // the last round that selected it
    bool again = false;  // It was selected again since the clock's hand last passed.
  };

  void grow(int64_t min_rows, int64_t wanted_rows);
  int32_t index_of(PageId page, int64_t row);
  int32_t make_room();
  void fetch();

  size_t track_;
  int64_t page_rows_;
  int64_t row_bytes_;
  int64_t first_index_;
  int64_t capacity_;
  int64_t granted_ = 0;  // the part of the capacity that the machine has had memory for
  Residency& residency_;
  DiskTier& disk_;

  std::vector<Row> rows_;
  std::unordered_map<int64_t, int32_t> by_key_;
  size_t hand_ = 0;
  // A round is one call of the kernel, all of whose rows must be there at once.
  int64_t round_ = 0;
  int64_t rows_in_round_ = 0;
  std::vector<DiskTier::Read> reads_;
  std::vector<int32_t> identity_table_;  // the identity block table
};

}  // namespace farspan
