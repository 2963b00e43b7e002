#pragma once

// The weights of an int8 cache times one strip of its values, with products by lane. The sums and their order
// are those of ValueProduct<ByteValues>.

// What the tiles of one strip of values share. A group is the keys whose weights have one scale.
struct ValueStrip {
  static constexpr int kBlockWords = kBlockRows / 4;
  static constexpr int kGroupBlocks = ByteValues::kScaleKeys / kBlockRows;
  static constexpr int kGroups = kTileBlocks / kGroupBlocks;

  RowBlock<ByteValues>& row_block;
  int64_t channel;
  int64_t offset = value_strip(row_block.tile.layout, channel / kStripColumns);
  int first_group = row_block.keys.begin / ByteValues::kScaleKeys;
  int end_group = static_cast<int>(ceil_div(row_block.keys.end, ByteValues::kScaleKeys));

  FARSPAN_INLINE const Word* lines(int block) const { return row_block.tile.blocks[block] + offset; }
  FARSPAN_INLINE Ints weights(int64_t row, int block) const {
    return load<Ints>(row_block.weights[row] + block * kBlockWords);
  }
  FARSPAN_INLINE BlockPrefetcher prefetcher() const {
    return row_block.prefetcher_for((end_group - first_group) * kGroupBlocks * kBlockWords);
  }
};

// These products are signed, so the weights lose 128. Each group's sums start from 128 times the sum of its
// values, which is found once for all rows.
template <class E>
struct LaneValues {
  static constexpr int kRowsAtOnce = 3;  // half the registers hold the state
  static constexpr auto kSigns = static_cast<int32_t>(0x80808080);
  using Block = LaneProducts<ByteValues>;

  const ValueStrip& strip;
  const Floats (&starts)[ValueStrip::kGroups][kTileVectors];

  static void sum(RowBlock<ByteValues>& row_block, int64_t channel) {
    const ValueStrip strip{row_block, channel};
    Floats starts[ValueStrip::kGroups][kTileVectors];
    for (int group = strip.first_group; group < strip.end_group; ++group) {
      Ints sums[1][kTileVectors] = {};
      const Ints lost[] = {kSigns + Ints{}};
      FARSPAN_UNROLL
      for (int block = 0; block < ValueStrip::kGroupBlocks; ++block)
        add_block(sums, lost, strip.lines(group * ValueStrip::kGroupBlocks + block));
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) starts[group][v] = Floats(Ints(splat(kRounder)) - sums[0][v]);
    }
    for_each_row_tile<kRowsAtOnce>(LaneValues{strip, starts}, 0, row_block.rows);
  }

  template <int kRows>
  static FARSPAN_INLINE void add_block(Ints (&sums)[kRows][kTileVectors], const Ints (&weights)[kRows],
                                       const Word* lines) {
    Block::add_bundles<0, ValueStrip::kBlockWords>(sums, weights, &lines);
  }

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const ValueStrip own = strip;
    BlockPrefetcher prefetcher = own.prefetcher();
    constexpr int kGroupLines = ValueStrip::kGroupBlocks * ValueStrip::kBlockWords;
    if (prefetcher.is_streaming()) return add_groups<kRows, true>(own, row, prefetcher);
    prefetcher.leap<1>((own.end_group - own.first_group) * kGroupLines);
    add_groups<kRows, false>(own, row, prefetcher);
  }

  template <int kRows, bool kStreaming>
  FARSPAN_INLINE void add_groups(const ValueStrip& own, int64_t row, BlockPrefetcher& prefetcher) const {
    Floats totals[kRows][kTileVectors] = {};
#pragma GCC unroll 1
    for (int group = own.first_group; group < own.end_group; ++group) {
      const int first = group * ValueStrip::kGroupBlocks;
      Ints sums[kRows][kTileVectors];
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kTileVectors; ++i)
        sums[i / kTileVectors][i % kTileVectors] = Ints(load_again(starts[group][i % kTileVectors]));
      FARSPAN_UNROLL
      for (int block = 0; block < ValueStrip::kGroupBlocks; ++block) {
        if constexpr (kStreaming) advance_lines<ValueStrip::kBlockWords, 1, true>(prefetcher);
        Ints weights[kRows];
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) weights[r] = own.weights(row + r, first + block) ^ kSigns;
        add_block(sums, weights, own.lines(first + block));
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kTileVectors; ++i) {
        const int r = i / kTileVectors;
        Floats& total = totals[r][i % kTileVectors];
        total = in_register(fused(from_biased(sums[r][i % kTileVectors]),
                                  splat(own.row_block.block_units[row + r][first]), total));
      }
    }
    add_to_state(own.row_block, totals, row, own.channel);
  }
};
