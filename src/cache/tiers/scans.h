#pragma once

#include <cstdint>
#include <future>
#include <vector>

#include "cache/tiers/residency.h"
#include "cache/track_handle.h"
#include "platform/memory.h"

namespace farspan {

// Serves the tracks that a step reads whole, piece by piece. What is not in memory comes through a ring of
// buffers, which threads fill ahead of the step, from one layer into the next. A piece is whole segments, so
// cutting changes no bit.
class Scans {
 public:
  Scans(const CacheLayout& layout, const TierSizes& sizes, Residency& residency, DiskTier& disk);

  // The batch outlives the step.
  void begin_step(const Batch& batch);
  // Waits for any reads that are under way.
  void end_step();
  // The pages of `whole` are the track's slots. Throws DamagedRun.
  void scan(size_t track, const Source& whole, FunctionRef<void(const Source&)> visit);
  int64_t bytes_in_use() const;

 private:
  // Pages [first, end) of one track. All of the sequences have the same ones there.
  struct Piece {
    size_t track = 0;
    int64_t first = 0;
    int64_t end = 0;
    std::vector<int64_t> sequences;
  };
  struct Buffer {
    Reservation memory;
    std::vector<bool> from_disk{};  // whether each of the buffer's pages is read from disk
    std::future<void> filled{};
  };

  std::span<const PageId> pages_of(int64_t sequence) const;
  void list_pieces(size_t track);
  void read_ahead();
  const Buffer& take_next();

  const CacheLayout& layout_;
  int64_t buffer_bytes_;
  Residency& residency_;
  DiskTier& disk_;
  std::vector<Buffer> ring_;

  const Batch* batch_ = nullptr;
  std::vector<Piece> pieces_;  // ordered by track, and for each sequence by position
  size_t next_ = 0;            // the piece that the step reads next
  size_t started_ = 0;         // the first piece whose read has not started
};

}  // namespace farspan
