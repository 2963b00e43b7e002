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
  RowBlock<Fixed16>& band;
  const std::byte* const* keys;  // kLanes of them
  int64_t offset;                // of their head
  int64_t column;                // of the scores
  Floats steps;
  RowWalker& upcoming;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const int64_t stride = band.tile.query_stride;
    const Word* queries = band.tile.queries + row * stride;
    const int64_t words = band.tile.layout.key_words();
    float per_step[kLanes];
    store(per_step, 1 / steps);
    RowWalker walker = upcoming;
    Ints products[kRows][kLanes];
    for (int k = 0; k < kLanes; ++k) {
      const std::byte* codes = keys[k] + offset;
      const std::byte* ahead = walker.next();
      const Floats factor = splat(per_step[k]);
      PairSums sums[kRows] = {};
      for (int64_t first = 0; first < words; first += kPanelColumns / 2) {
        FARSPAN_UNROLL
        for (int64_t word = first; word < first + kPanelColumns / 2; word += kLanes) {
          prefetch_far(ahead + word * sizeof(Word));
          const Ints rounded = ChannelRun<kType>(codes + word * sizeof(Word)).words(factor);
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
      store(band.scores[row + r] + column, to_floats(sum_each(products[r])) * steps);
  }
};

template <DType kType>
struct StreamedValues {
  RowBlock<Fixed16>& band;
  const std::byte* const* values;
  int64_t offset;   // of their head
  int64_t channel;  // the first of kTileColumns
  const float* per_step;
  RowWalker& upcoming;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kRunBytes = 2 * kLanes * size_of(kType);
    const int64_t start = offset + channel * size_of(kType);
    const int64_t end = band.keys.end;
    const int64_t ahead_bytes = band.tile.layout.key_width * size_of(kType);
    RowWalker walker = upcoming;
    const std::byte* ahead = nullptr;
    const std::byte* ahead_end = nullptr;
    Tile<Fixed16, kRows> product;
    for (int64_t key = band.keys.begin / 2 * 2; key < end; key += 2) {
      const Floats upper_factor = splat(per_step[key]);
      const Floats lower_factor = splat(per_step[key + 1]);
      if (ahead >= ahead_end) {
        ahead = walker.next();
        ahead_end = ahead + ahead_bytes;
      }
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; v += 2, ahead += 2 * kRunBytes) {
        prefetch_far(ahead);
        prefetch_far(ahead + kRunBytes);
        __builtin_prefetch(values[(key + 8) & (kTileKeys - 1)] + start + v / 2 * kRunBytes);
        __builtin_prefetch(values[(key + 9) & (kTileKeys - 1)] + start + v / 2 * kRunBytes);
        const ChannelRun<kType> upper(values[key] + start + v / 2 * kRunBytes);
        const ChannelRun<kType> lower(values[key + 1] + start + v / 2 * kRunBytes);
        const Ints a = pairs_of(Fixed16::round(upper.a, upper_factor), Fixed16::round(lower.a, lower_factor));
        const Ints b = pairs_of(Fixed16::round(upper.b, upper_factor), Fixed16::round(lower.b, lower_factor));
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Ints weights = load<int32_t>(band.weights[row + r] + (key >> 1)) + Ints{};
          product.sums[r][v] = add_pair_products(product.sums[r][v], weights, a);
          product.sums[r][v + 1] = add_pair_products(product.sums[r][v + 1], weights, b);
        }
      }
    }
    upcoming = walker;
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      float* sums = band.tile.state.values + (row + r) * band.tile.state.stride + channel;
      const Floats kept = splat(band.kept[row + r]);
      const Floats added = splat(band.added[row + r]);
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; v += 2) {
        const auto [first, second] = ChannelRun<kType>::in_order(Fixed16::result(product.sums[r][v]),
                                                                 Fixed16::result(product.sums[r][v + 1]));
        add_values(sums + v * kLanes, kept, first, added);
        add_values(sums + (v + 1) * kLanes, kept, second, added);
      }
    }
  }
};

template <DType kType>
void stream_tile_of(const TileAttention& tile, const StreamedRows& stored) {
  RowBlock<Fixed16> band(tile);
  band.rows = tile.rows;
  if (!find_keys(band)) return;
  const KeyRange span = widened(band.keys, kWeightRun);
  const int64_t group = tile.rows / stored.heads;

  RowWalker values{stored.values, stored.value_head_bytes, stored.heads, span.begin};
  for (int key = span.begin; key < span.end; key += kLanes) {
    for (int64_t head = 0; head < stored.heads; ++head) {
      const int64_t offset = head * stored.key_head_bytes;
      Floats squares[kLanes];
      for (int k = 0; k < kLanes; ++k)
        squares[k] = squares_of<kType>(stored.keys[key + k] + offset, tile.layout.key_width);
      const Floats steps = right_step<Fixed16>(sum_each(squares));
      for_each_row_tile(StreamedScores<kType>{band, stored.keys + key, offset, key, steps, values},
                        head * group, (head + 1) * group);
    }
  }

  alignas(kLineBytes) float steps[kMaxStreamedHeads][kTileKeys];
  alignas(kLineBytes) float per_step[kMaxStreamedHeads][kTileKeys];
  for (int key = span.begin; key < span.end; key += kLanes) {
    for (int64_t head = 0; head < stored.heads; ++head) {
      Ints peaks[kLanes];
      for (int k = 0; k < kLanes; ++k)
        peaks[k] =
            peaks_of<kType>(stored.values[key + k] + head * stored.value_head_bytes, tile.layout.value_width);
      const Floats step = value_step<Fixed16>(Floats(max_each(peaks)));
      store(steps[head] + key, step);
      store(per_step[head] + key, 1 / step);
    }
  }
  weigh_keys(band, steps, group);

  RowWalker keys{stored.next_keys, stored.key_head_bytes, stored.heads};
  for (int64_t head = 0; head < stored.heads; ++head) {
    for (int64_t channel = 0; channel < tile.layout.value_width; channel += kTileColumns) {
      for_each_row_tile(StreamedValues<kType>{band, stored.values, head * stored.value_head_bytes, channel,
                                              per_step[head], keys},
                        head * group, (head + 1) * group);
    }
  }
}

inline void stream_tile(const TileAttention& tile, const StreamedRows& stored) {
  stored.dtype == DType::bf16 ? stream_tile_of<DType::bf16>(tile, stored)
                              : stream_tile_of<DType::f16>(tile, stored);
}
