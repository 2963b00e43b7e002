#pragma once

// A tile of attention straight from rows of 16-bit floats, for queries too few to pay for packing it. Rows
// are rounded as gathering.h rounds them, and sums of integers are exact, so the bits are those of a packed
// tile. Reading the keys prefetches the values, and reading the values prefetches the next tile's keys.

// Goes through a tile's rows in the order of memory, with the heads of each side by side.
struct RowWalker {
  const std::byte* const* rows;  // [kTileKeys]
  int64_t head_bytes;
  int64_t heads;
  int64_t row = 0;
  int64_t head = 0;

  FARSPAN_INLINE const std::byte* next() {
    const std::byte* start = rows[row & (kTileKeys - 1)] + head * head_bytes;
    if (++head == heads) {
      head = 0;
      ++row;
    }
    return start;
  }
};

FARSPAN_INLINE void prefetch_far(const std::byte* line) { __builtin_prefetch(line, 0, 2); }

template <DType kType>
struct StreamedScores {
  RowBlock<Fixed16>& row_block;
  const std::byte* const* keys;  // kLanes of them
  int64_t offset;                // bytes from each key's address to this head
  int64_t column;                // the column of the scores that the first key fills
  Floats scales;
  RowWalker& upcoming;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const int64_t stride = row_block.tile.query_stride;
    const Word* queries = row_block.tile.queries + row * stride;
    const int64_t words = row_block.tile.layout.key_words;
    float inverse_scale[kLanes];
    store(inverse_scale, 1 / scales);
    RowWalker walker = upcoming;
    Ints products[kRows][kLanes];
    for (int k = 0; k < kLanes; ++k) {
      const std::byte* codes = keys[k] + offset;
      const std::byte* ahead = walker.next();
      const Floats factor = splat(inverse_scale[k]);
      PairSums sums[kRows] = {};
      for (int64_t first = 0; first < words; first += kPanelColumns / 2) {
        FARSPAN_UNROLL
        for (int64_t word = first; word < first + kPanelColumns / 2; word += kLanes) {
          prefetch_far(ahead + word * sizeof(Word));
          const Ints rounded = ChannelChunk<kType>(codes + word * sizeof(Word)).words(factor);
          FARSPAN_UNROLL
          for (int r = 0; r < kRows; ++r)
            sums[r] = add_pair_products(sums[r], rounded, load<Ints>(queries + r * stride + word));
        }
      }
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r) products[r][k] = total(sums[r]);
    }
    upcoming = walker;
    for (int r = 0; r < kRows; ++r)
      store(row_block.scores[row + r] + column, to_floats(sum_each(products[r])) * scales);
  }
};

template <DType kType>
struct StreamedValues {
  RowBlock<Fixed16>& row_block;
  const std::byte* const* values;
  int64_t offset;   // bytes from each value's address to this head
  int64_t channel;  // the first of kTileColumns
  const float* inverse_scale;
  RowWalker& upcoming;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kChunkBytes = 2 * kLanes * size_of(kType);
    const int64_t start = offset + channel * size_of(kType);
    const int64_t end = row_block.keys.end;
    const int64_t ahead_bytes = row_block.tile.layout.key_width * size_of(kType);
    RowWalker walker = upcoming;
    const std::byte* ahead = nullptr;
    const std::byte* ahead_end = nullptr;
    Tile<Fixed16, kRows> product;
    for (int64_t key = row_block.keys.begin / 2 * 2; key < end; key += 2) {
      const Floats upper_factor = splat(inverse_scale[key]);
      const Floats lower_factor = splat(inverse_scale[key + 1]);
      if (ahead >= ahead_end) {
        ahead = walker.next();
        ahead_end = ahead + ahead_bytes;
      }
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; v += 2, ahead += 2 * kChunkBytes) {
        prefetch_far(ahead);
        prefetch_far(ahead + kChunkBytes);
        __builtin_prefetch(values[(key + 8) & (kTileKeys - 1)] + start + v / 2 * kChunkBytes);
        __builtin_prefetch(values[(key + 9) & (kTileKeys - 1)] + start + v / 2 * kChunkBytes);
        const ChannelChunk<kType> upper(values[key] + start + v / 2 * kChunkBytes);
        const ChannelChunk<kType> lower(values[key + 1] + start + v / 2 * kChunkBytes);
        const Ints a = pairs_of(Fixed16::round(upper.a, upper_factor), Fixed16::round(lower.a, lower_factor));
        const Ints b = pairs_of(Fixed16::round(upper.b, upper_factor), Fixed16::round(lower.b, lower_factor));
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints weights = load<int32_t>(row_block.weights[row + r] + (key >> 1)) + Ints{};
          product.sums[r][v] = add_pair_products(product.sums[r][v], weights, a);
          product.sums[r][v + 1] = add_pair_products(product.sums[r][v + 1], weights, b);
        }
      }
    }
    upcoming = walker;
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* sums = row_block.tile.state.values + (row + r) * row_block.tile.state.stride + channel;
      const Floats kept = splat(row_block.kept[row + r]);
      const Floats added = splat(row_block.added[row + r]);
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; v += 2) {
        const auto [first, second] = ChannelChunk<kType>::in_order(Fixed16::result(product.sums[r][v]),
                                                                   Fixed16::result(product.sums[r][v + 1]));
        add_values(sums + v * kLanes, kept, first, added);
        add_values(sums + (v + 1) * kLanes, kept, second, added);
      }
    }
  }
};

template <DType kType>
void stream_tile_of(const TileAttention& tile, const StreamedRows& stored) {
  RowBlock<Fixed16> row_block(tile);
  row_block.rows = tile.rows;
  if (!find_keys(row_block)) return;
  const KeyRange span = widened(row_block.keys, kWeightChunk);
  const int64_t group = tile.rows / stored.heads;

  RowWalker values{stored.values, stored.value_head_bytes, stored.heads, span.begin};
  for (int key = span.begin; key < span.end; key += kLanes) {
    for (int64_t head = 0; head < stored.heads; ++head) {
      const int64_t offset = head * stored.key_head_bytes;
      Floats squares[kLanes];
      for (int k = 0; k < kLanes; ++k)
        squares[k] = squares_of<kType>(stored.keys[key + k] + offset, tile.layout.key_width);
      const Floats scales = right_scale<Fixed16>(sum_each(squares));
      for_each_row_tile(StreamedScores<kType>{row_block, stored.keys + key, offset, key, scales, values},
                        head * group, (head + 1) * group);
    }
  }

  alignas(kLineBytes) float scales[kMaxStreamedHeads][kTileKeys];
  alignas(kLineBytes) float inverse_scale[kMaxStreamedHeads][kTileKeys];
  for (int key = span.begin; key < span.end; key += kLanes) {
    for (int64_t head = 0; head < stored.heads; ++head) {
      Ints peaks[kLanes];
      for (int k = 0; k < kLanes; ++k)
        peaks[k] =
            peaks_of<kType>(stored.values[key + k] + head * stored.value_head_bytes, tile.layout.value_width);
      const Floats scale = value_scale<Fixed16>(Floats(max_each(peaks)));
      store(scales[head] + key, scale);
      store(inverse_scale[head] + key, 1 / scale);
    }
  }
  weigh_keys(row_block, scales, group);

  RowWalker keys{stored.next_keys, stored.key_head_bytes, stored.heads};
  for (int64_t head = 0; head < stored.heads; ++head) {
    for (int64_t channel = 0; channel < tile.layout.value_width; channel += kTileColumns) {
      for_each_row_tile(StreamedValues<kType>{row_block, stored.values, head * stored.value_head_bytes,
                                              channel, inverse_scale[head], keys},
                        head * group, (head + 1) * group);
    }
  }
}

inline void stream_tile(const TileAttention& tile, const StreamedRows& stored) {
  stored.dtype == DType::bf16 ? stream_tile_of<DType::bf16>(tile, stored)
                              : stream_tile_of<DType::f16>(tile, stored);
}
