#pragma once

// One tile of flash attention. All that happens to a row depends on that row's query and range alone: keys
// outside the range may be computed beside it, but reach it only as exact zeros.

// Like for_each_row_tile, for a product whose run<n>(row) takes all the whole tiles from that row on.
template <int kRows = kTileRows, class Product>
FARSPAN_INLINE void sweep_rows(const Product& product) {
  const int64_t rows = product.row_block.rows;
  if (rows >= kRows) product.template run<kRows>(0);
  for_each_row_tile<kRows - 1>(product, rows / kRows * kRows, rows);
}

template <class A, class Rows>
struct ScoreProduct {
  Rows& row_block;
  int64_t key;                // the first of kTileColumns
  const Word* const* blocks;  // the blocks that hold those keys

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const TileAttention& tile = row_block.tile;
    const Word* strips[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) strips[s] = blocks[s] + kStripColumns;
    const int64_t words = tile.layout.key_words;
    const int64_t stride = tile.query_stride;
    const Word* queries = tile.queries + (row_block.first + row) * stride;
    float* scores = row_block.scores[row] + key;
    int64_t tiles = (row_block.rows - row) / kRows;
    BlockPrefetcher prefetcher = row_block.prefetcher_for(tiles * (words / A::kBundle * A::kStored));
    for (; tiles > 0; --tiles, queries += kRows * stride, scores += kRows * row_block.kScoreStride) {
      Tile<A, kRows> product;
      product.add(queries, stride, strips, words, prefetcher);
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats scales = load(product.vector_in(strips, v) - kStripColumns);
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r)
          store(scores + r * row_block.kScoreStride + v * kLanes, A::result(product.sums[r][v]) * scales);
      }
    }
  }
};

FARSPAN_INLINE void add_values(float* values, Floats kept, Floats sums, Floats added) {
  store(values, fused(sums, added, load(values) * kept));
}

// Returns the offset of a strip of values in a block. Where the width ends inside a tile, the last strip is
// read again, into padding.
FARSPAN_INLINE int64_t value_strip(const BlockLayout& layout, int64_t strip) {
  return layout.values + std::min(strip, layout.value_strips - 1) * layout.value_strip_size;
}

template <class A, int kRows>
FARSPAN_INLINE void add_to_state(const RowBlock<typename A::Plain>& row_block, const Tile<A, kRows>& product,
                                 int64_t row, int64_t channel) {
  const int64_t stride = row_block.tile.state.stride;
  float* values = row_block.tile.state.values + (row_block.first + row) * stride + channel;
  FARSPAN_UNROLL
  for (int r = 0; r < kRows; ++r, values += stride) {
    const Floats added = splat(row_block.added[row + r]);
    const Floats kept = splat(row_block.kept[row + r]);
    const Floats unit = splat(kRounds<A> ? row_block.unit[row + r] : 1);
    FARSPAN_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      add_values(values + v * kLanes, kept, A::result(product.sums[r][v]) * unit, added);
  }
}

// The same for sums of bytes, which have their units.
template <int kRows>
FARSPAN_INLINE void add_to_state(const RowBlock<ByteValues>& row_block,
                                 const Floats (&sums)[kRows][kTileVectors], int64_t row, int64_t channel) {
  const int64_t stride = row_block.tile.state.stride;
  float* values = row_block.tile.state.values + (row_block.first + row) * stride + channel;
  FARSPAN_UNROLL
  for (int i = 0; i < kRows * kTileVectors; ++i) {
    const int r = i / kTileVectors;
    add_values(values + r * stride + i % kTileVectors * kLanes, splat(row_block.kept[row + r]),
               sums[r][i % kTileVectors], splat(row_block.added[row + r]));
  }
}

template <class A>
struct ValueProduct {
  RowBlock<typename A::Plain>& row_block;
  int64_t channel;  // the first of kTileColumns

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kBlockWords = kBlockRows / A::kDepth;
    const TileAttention& tile = row_block.tile;
    int64_t offsets[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) offsets[s] = value_strip(tile.layout, channel / kStripColumns + s);

    Tile<A, kRows> product;
    const uint32_t end = ceil_div(row_block.keys.end, kBlockRows);
    BlockPrefetcher prefetcher = row_block.prefetcher_for((end - row_block.keys.begin / kBlockRows) *
                                                          (kBlockWords / A::kBundle * A::kStored));
    for (uint32_t index = row_block.keys.begin / kBlockRows; index < end; ++index) {
      // An integer that was never written is harmless times 0, but a float may be NaN.
      int64_t first = 0;
      int64_t words = kBlockWords;
      if constexpr (!kRounds<A>) {
        first = std::max<int64_t>(0, row_block.keys.begin - index * kBlockRows);
        words = std::min<int64_t>(kBlockRows, row_block.keys.end - index * kBlockRows) - first;
      }
      const Word* strips[kTileStrips];
      FARSPAN_UNROLL
      for (int s = 0; s < kTileStrips; ++s)
        strips[s] = tile.blocks[index] + offsets[s] + first * kStripColumns;
      product.add(row_block.weights[row] + index * kBlockWords + first, row_block.kWeightStride, strips,
                  words, prefetcher);
    }

    add_to_state(row_block, product, row, channel);
  }
};

// The values are the signed operand of the products of bytes, and the weights the unsigned one.
template <>
struct ValueProduct<ByteValues> {
  static constexpr int kBlockWords = kBlockRows / 4;
  RowBlock<ByteValues>& row_block;
  int64_t channel;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const KeyRange keys = widened(row_block.keys, ByteValues::kScaleKeys);
    BlockPrefetcher prefetcher = row_block.prefetcher_for((keys.end - keys.begin) / 4);
    if (prefetcher.is_streaming()) return add_blocks<kRows, true>(row, keys, prefetcher);
    prefetcher.leap<kTileStrips>((keys.end - keys.begin) / 4);
    add_blocks<kRows, false>(row, keys, prefetcher);
  }

  static FARSPAN_INLINE Ints accumulate(Ints sums, Ints weights, Ints values) {
    return add_quad_products(sums, values, weights);
  }

  template <int kRows, bool kStreaming>
  FARSPAN_INLINE void add_blocks(int64_t row, KeyRange keys, BlockPrefetcher& prefetcher) const {
    using Product = Tile<ByteValues, kRows>;
    const TileAttention& tile = row_block.tile;
    int64_t offsets[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) offsets[s] = value_strip(tile.layout, channel / kStripColumns + s);
    Floats sums[kRows][kTileVectors] = {};

#pragma GCC unroll 1
    for (int64_t first = keys.begin / kBlockRows; first < keys.end / kBlockRows; first += 2) {
      Ints products[kRows][kTileVectors] = {};
      Ints wide[kRows][kTileVectors];
      FARSPAN_UNROLL
      for (int block = 0; block < 2; ++block) {
        const Word* strips[kTileStrips];
        FARSPAN_UNROLL
        for (int s = 0; s < kTileStrips; ++s) strips[s] = tile.blocks[first + block] + offsets[s];
        FARSPAN_UNROLL
        for (int line = 0; line < kBlockWords; ++line) {
          if constexpr (kStreaming) prefetcher.advance<kTileStrips, true>();
          Product::template add_line<accumulate>(
              products, row_block.weights[row] + (first + block) * kBlockWords + line,
              row_block.kWeightStride, strips, line);
        }
        FARSPAN_UNROLL
        for (int i = 0; kQuadsInShorts && i < kRows * kTileVectors; ++i) {
          Ints& product = products[i / kTileVectors][i % kTileVectors];
          Ints& sum = wide[i / kTileVectors][i % kTileVectors];
          sum = (block == 0 ? Ints{} : sum) + total(add_pair_products(PairSums{}, product, Ints{} + 0x10001));
          product = Ints{};
        }
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kTileVectors; ++i) {
        const int r = i / kTileVectors;
        const int v = i % kTileVectors;
        sums[r][v] = fused(to_floats(kQuadsInShorts ? wide[r][v] : products[r][v]),
                           splat(row_block.block_units[row + r][first]), sums[r][v]);
      }
    }
    add_to_state(row_block, sums, row, channel);
  }
};

// The strips of one column of tiles, in int16. They are the keys of some blocks, or some channels of all.
constexpr int64_t kExpandedWords = kTileKeys / 2;
using ExpandedStrips = Word[kTileStrips][strip_size(kExpandedWords + 1)];

template <class E>
struct ExpandedValueProduct {
  RowBlock<Fixed16>& row_block;
  int64_t channel;
  const ExpandedStrips& expanded;  // from the row block's first block on

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const KeyRange keys = widened(row_block.keys, kBlockRows);
    const int64_t words = (keys.end - keys.begin) / 2;
    const Word* strips[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) strips[s] = expanded[s];
    const int64_t tiles = (row_block.rows - row) / kRows;
    BlockPrefetcher prefetcher = row_block.prefetcher_for(tiles * words);
    for (const int64_t end = row + tiles * kRows; row < end; row += kRows) {
      Tile<E, kRows> product;
      product.add(row_block.weights[row] + keys.begin / 2, row_block.kWeightStride, strips, words,
                  prefetcher);
      add_to_state(row_block, product, row, channel);
    }
  }
};

// Several tiles of rows are worth expanding the lines for.
template <class K, class E, class Rows>
FARSPAN_INLINE void score_keys(Rows& row_block, int key, ExpandedStrips& expanded) {
  const Word* const* blocks = row_block.tile.blocks + key / kBlockRows;
  const int64_t words = row_block.tile.layout.key_words;
  if (!kExpands<K, E> || row_block.rows <= kTileRows || words > kExpandedWords)
    return sweep_rows(ScoreProduct<K, Rows>{row_block, key, blocks});
  if constexpr (kExpands<K, E>) {
    const Word* strips[kTileStrips];
    for (int s = 0; s < kTileStrips; ++s) {
      std::memcpy(expanded[s], blocks[s], kLineBytes);
      StripExpander<K, E>{expanded[s] + kStripColumns}.add(blocks[s] + kStripColumns, words);
      strips[s] = expanded[s];
    }
    sweep_rows<kRowsOf<E>>(ScoreProduct<E, Rows>{row_block, key, strips});
  }
}

template <class V, class E>
FARSPAN_INLINE void sum_values(RowBlock<typename V::Plain>& row_block, int64_t channel,
                               ExpandedStrips& expanded) {
  if (!kExpands<V, E> || row_block.rows <= kTileRows)
    return for_each_row_tile(ValueProduct<V>{row_block, channel}, 0, row_block.rows);
  if constexpr (kExpands<V, E>) {
    const KeyRange keys = widened(row_block.keys, kBlockRows);
    for (int s = 0; s < kTileStrips; ++s) {
      const int64_t offset = value_strip(row_block.tile.layout, channel / kStripColumns + s);
      StripExpander<V, E> expander{expanded[s]};
      for (int key = keys.begin; key < keys.end; key += kBlockRows)
        expander.add(row_block.tile.blocks[key / kBlockRows] + offset, kBlockRows / 2);
    }
    sweep_rows<kRowsOf<E>>(ExpandedValueProduct<E>{row_block, channel, expanded});
  }
}

template <class E>
struct LaneValues;  // see lane_values.h

// K and V are the arithmetics of the keys and of the values.
template <class K, class V, class E>
void attend_row_block(RowBlock<typename V::Plain>& row_block) {
  const TileAttention& tile = row_block.tile;
  if (!find_keys(row_block)) return;
  alignas(kLineBytes) ExpandedStrips expanded;
  const KeyRange span = widened(row_block.keys, std::max(kTileColumns, kWeightChunk));
  for (int key = span.begin; key < span.end; key += kTileColumns) score_keys<K, E>(row_block, key, expanded);
  alignas(kLineBytes) float value_scales[kTileKeys];
  for (int key = span.begin; key < span.end; key += kBlockRows) {
    std::memcpy(value_scales + key, tile.blocks[key / kBlockRows] + tile.layout.value_scales, kLineBytes);
  }
  if (row_block.pace >= BlockPrefetcher::kMinStreamingPace) {
    const int64_t lines = row_block.rows * (span.end - span.begin) / row_block.kKeysPerLine;
    weigh_keys(row_block, &value_scales, kRowBlockRows, row_block.prefetcher_for(lines / kTileStrips));
  } else {
    weigh_keys<E>(row_block, &value_scales, kRowBlockRows);
  }
  for (int64_t channel = 0; channel < tile.layout.value_width; channel += kTileColumns) {
    if constexpr (kMultipliesByLane && kMultipliesBytes<V>) {
      LaneValues<E>::sum(row_block, channel);
    } else {
      sum_values<V, E>(row_block, channel, expanded);
    }
  }
}

template <class K, class V, class E = Fixed16>
void attend_tile(const TileAttention& tile) {
  RowBlock<typename V::Plain> row_block(tile, V::kValuePeak);
  // Crossed products are so fast that expanding their operand counts, and so are given more rows.
  constexpr int64_t kRowsAtOnce = kCrosses<E> ? kRowBlockRows : 48;
  for (; row_block.first < tile.rows; row_block.first += row_block.rows) {
    row_block.rows = std::min(kRowsAtOnce, tile.rows - row_block.first);
    attend_row_block<K, V, E>(row_block);
  }
}
