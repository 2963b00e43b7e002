#pragma once

// The working memory of one block of query rows, for one tile of keys.
template <class A>
struct RowBlock {
  // Rows are a line longer than a power of two, to spread them over the cache's sets.
  static constexpr int64_t kScoreStride = kTileKeys + kStripColumns;
  static constexpr int64_t kWeightStride = kTileKeys / A::kDepth + kStripColumns;

  const TileAttention& tile;
  int64_t first = 0;  // the tile's row that is row 0 here
  int64_t rows = 0;
  KeyRange keys{};  // the smallest range that holds every key that any row sees

  // Scores before the query's scale, then probabilities times the values' scales.
  alignas(kLineBytes) float scores[kRowBlockRows][kScoreStride];
  alignas(kLineBytes) Word weights[kRowBlockRows][kWeightStride];  // the latter, rounded
  // For each row, over this tile alone:
  float max[kRowBlockRows];
  float sum[kRowBlockRows];
  float weight_sum[kRowBlockRows];
  float weight_peak[kRowBlockRows];
  float inverse_scale[kRowBlockRows];
  // values = values * kept + (weights . values of the tile * unit) * added. That is how `fold` joins a tile
  // that was computed from empty, so threads may take a segment's tiles apart.
  float unit[kRowBlockRows];
  float kept[kRowBlockRows];
  float added[kRowBlockRows];
  // Bytes have this in place of `unit`: the scale of each block's weights.
  float block_units[kMultipliesBytes<A> ? kRowBlockRows : 1][kTileBlocks];

  // How far the next tile has been prefetched.
  int64_t next_block = tile.next_blocks != nullptr ? 0 : kTileBlocks;
  uintptr_t next_offset = 0;
  uintptr_t pace;
  uintptr_t block_bytes;
  float probability_sum;  // the max with which no sum of values overflows

  explicit RowBlock(const TileAttention& of, float value_peak = Fixed16::kValuePeak)
      : tile(of),
        pace(of.rows > kTileRows ? Prefetcher::pace_for(of.rows) : streaming_pace(of)),
        block_bytes(of.layout.size * sizeof(Word)),
        probability_sum(0x1p31F / (value_peak + 1) - kTileKeys) {}

  // Where memory sets the speed, it is kept busy through the softmax too. That takes as long as a product
  // over a line for so many keys of each row.
  static constexpr int kKeysPerLine = 4;
  static FARSPAN_INLINE uintptr_t streaming_pace(const TileAttention& of) {
    const int64_t lines = kTileBlocks * of.layout.size / kStripColumns;
    const int64_t turns = lines - 2 * kTileBlocks + of.rows * kTileKeys / kKeysPerLine;  // scales take none
    return std::clamp<int64_t>(ceil_div(lines * kLineBytes, turns), BlockPrefetcher::kMinStreamingPace,
                               kLineBytes);
  }

  // Returns a prefetcher for a product of so many lines. Where it passes the end of a block, the next one
  // mostly follows.
  FARSPAN_INLINE BlockPrefetcher prefetcher_for(int64_t lines) {
    BlockPrefetcher prefetcher{{reinterpret_cast<uintptr_t>(this)}, pace};
    const int streams = prefetcher.is_streaming() ? BlockPrefetcher::kStreams : 1;
    const int64_t blocks = prefetcher.is_streaming() ? kTileBlocks / BlockPrefetcher::kStreams : kTileBlocks;
    if (next_block >= blocks) return {{reinterpret_cast<uintptr_t>(this)}, 0};
    FARSPAN_UNROLL
    for (int i = 0; i < BlockPrefetcher::kStreams; ++i)
      prefetcher.addresses[i] =
          reinterpret_cast<uintptr_t>(tile.next_blocks[next_block + (i < streams ? i * blocks : 0)]) +
          next_offset;
    const uintptr_t bytes = lines * kTileStrips * pace;
    next_offset += prefetcher.is_streaming() ? bytes / BlockPrefetcher::kStreams : bytes;
    for (; next_offset >= block_bytes; next_offset -= block_bytes) ++next_block;
    return prefetcher;
  }
};

// Sets `row_block.keys`, and returns whether any row sees a key.
template <class A>
FARSPAN_INLINE bool find_keys(RowBlock<A>& row_block) {
  row_block.keys = {kTileKeys, 0};
  for (int64_t row = 0; row < row_block.rows; ++row) {
    const KeyRange range = row_block.tile.ranges[row_block.first + row];
    if (range.begin >= range.end) continue;
    row_block.keys = {std::min(row_block.keys.begin, range.begin), std::max(row_block.keys.end, range.end)};
  }
  return row_block.keys.begin < row_block.keys.end;
}
