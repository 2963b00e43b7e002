#pragma once

// The order in which decode reads a tile of row pages. The heads of a row lie side by side, and a core reads
// four long streams faster than one. So the tile's quarters are read at once, each in the order of memory.

constexpr int kRowStreams = 4;

// kLanes heads of rows: a few neighbours from each stream. Lane i is of stream i % kRowStreams.
struct HeadBatch {
  static constexpr int kNeighbours = kLanes / kRowStreams;
  const std::byte* codes[kLanes];
  int first_keys[kNeighbours];  // those of the first stream
  int heads[kNeighbours];
  int quarter;

  FARSPAN_INLINE int key(int lane) const {
    return first_keys[lane / kRowStreams] + lane % kRowStreams * quarter;
  }
  FARSPAN_INLINE int head(int lane) const { return heads[lane / kRowStreams]; }
};

class HeadWalker {
 public:
  static constexpr int kLead = 3;  // the batches from the one that is read to the one that is prefetched

  struct Rows {
    const std::byte* const* rows;  // [kTileKeys]
    int64_t head_bytes;
  };

  // The span is a multiple of kLanes long. Past its last batch come those of `following`, to be prefetched.
  FARSPAN_INLINE HeadWalker(KeyRange span, int64_t heads, Rows rows, Rows following)
      : begin_(span.begin),
        quarter_((span.end - span.begin) / kRowStreams),
        heads_(heads),
        rows_(rows),
        following_(following) {
    for (int i = 0; i <= kLead; ++i) fill(ring_[i]);
  }

  FARSPAN_INLINE int64_t batches() const { return quarter_ * heads_ / HeadBatch::kNeighbours; }
  // Returns the present batch, or one up to kLead after it.
  FARSPAN_INLINE const HeadBatch& batch(int later = 0) const { return ring_[(index_ + later) % (kLead + 1)]; }
  FARSPAN_INLINE void advance() { fill(ring_[index_++ % (kLead + 1)]); }

 private:
  FARSPAN_INLINE void fill(HeadBatch& batch) {
    batch.quarter = quarter_;
    FARSPAN_UNROLL
    for (int i = 0; i < HeadBatch::kNeighbours; ++i) {
      batch.first_keys[i] = begin_ + row_;
      batch.heads[i] = head_;
      FARSPAN_UNROLL
      for (int stream = 0; stream < kRowStreams; ++stream)
        batch.codes[i * kRowStreams + stream] =
            rows_.rows[begin_ + row_ + stream * quarter_] + head_ * rows_.head_bytes;
      if (++head_ < heads_) continue;
      head_ = 0;
      if (++row_ < quarter_) continue;
      row_ = 0;
      rows_ = following_;
    }
  }

  int begin_;
  int quarter_;
  int64_t heads_;
  Rows rows_;
  Rows following_;
  int row_ = 0;  // where the next batch to be filled begins
  int head_ = 0;
  uint32_t index_ = 0;
  HeadBatch ring_[kLead + 1];
};
