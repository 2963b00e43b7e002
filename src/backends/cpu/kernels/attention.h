#pragma once

// One tile of flash attention. All that happens to a row depends on that row's query and range alone: keys
// outside the range may be computed beside it, but reach it only as exact zeros.

// The working memory of one band of rows.
template <class A>
struct Band {
  // Rows are a line longer than a power of two, to spread them over the cache's sets.
  static constexpr int64_t kScoreStride = kTileKeys + kStripColumns;
  static constexpr int64_t kWeightStride = kTileKeys / A::kDepth + kStripColumns;

  const TileAttention& tile;
  int64_t first = 0;  // the tile's row that is row 0 here
  int64_t rows = 0;
  KeyRange keys{};  // that any row sees

  // Scores before the query's step, then probabilities times the values' steps.
  alignas(kLineBytes) float scores[kBandRows][kScoreStride];
  alignas(kLineBytes) Word weights[kBandRows][kWeightStride];  // the latter, rounded
  // For each row, over this tile alone:
  float max[kBandRows];
  float sum[kBandRows];
  float weight_sum[kBandRows];
  float weight_peak[kBandRows];
  float per_step[kBandRows];
  // values = values * kept + (weights . values of the tile) * added
  float kept[kBandRows];
  float added[kBandRows];

  // How far the next tile has been prefetched.
  int64_t next_block = tile.next_blocks != nullptr ? 0 : kTileBlocks;
  uintptr_t next_offset = 0;
  uintptr_t pace;
  uintptr_t block_bytes;
  float probability_sum;  // that no sum of values overflows with

  explicit Band(const TileAttention& of, float value_peak = Fixed16::kValuePeak)
      : tile(of),
        pace(Prefetcher::pace_for(of.rows)),
        block_bytes(of.layout.size() * sizeof(Word)),
        probability_sum(0x1p31F / (value_peak + 1) - kTileKeys) {}

  // For a product of so many lines. Where it passes the end of a block, the next one mostly follows.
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
    next_offset +=
        lines * kTileStrips * (prefetcher.is_streaming() ? kLineBytes / BlockPrefetcher::kStreams : pace);
    for (; next_offset >= block_bytes; next_offset -= block_bytes) ++next_block;
    return prefetcher;
  }
};

template <class A>
struct ScoreProduct {
  Band<typename A::Plain>& band;
  int64_t key;                // the first of kTileColumns
  const Word* const* blocks;  // of those keys

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const TileAttention& tile = band.tile;
    const Word* strips[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) strips[s] = blocks[s] + kStripColumns;
    const int64_t words = tile.layout.key_words();
    float* scores = band.scores[row] + key;
    BlockPrefetcher prefetcher = band.prefetcher_for(words / A::kBundle * A::kStored +
                                                     BlockPrefetcher::kStreams);  // with the lines of steps
    Tile<A, kRows> product;
    product.add(tile.queries + (band.first + row) * tile.query_stride, tile.query_stride, strips, words,
                prefetcher);
    for (int line = 0; line < BlockPrefetcher::kStreams; ++line) {
      prefetcher.is_streaming() ? prefetcher.advance<kTileStrips, true>()
                                : prefetcher.advance<kTileStrips, false>();
    }
    FARSPAN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const Floats steps = load(product.vector_in(strips, v) - kStripColumns);
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        store(scores + r * band.kScoreStride + v * kLanes, A::result(product.sums[r][v]) * steps);
      }
    }
  }
};

// Hides the keys of one vector that lie outside `range`.
FARSPAN_INLINE void hide_outside(KeyRange range, int key, float* scores, float* value_steps) {
  const Ints keys = counting(kLaneIndices) + key;
  const Ints seen = (keys >= range.begin) & (keys < range.end);
  store(scores + key, seen ? load(scores + key) : splat(-kInfinity));
  store(value_steps + key, seen ? load(value_steps + key) : Floats{});
}

constexpr int kWeightRun = 2 * kLanes;  // keys in a vector of pairs

FARSPAN_INLINE KeyRange widened(KeyRange range, int unit) {
  return {range.begin / unit * unit, (range.end + unit - 1) / unit * unit};
}

template <class A>
FARSPAN_INLINE void exponentiate_row(Band<A>& band, int64_t row, const float* value_steps) {
  const KeyRange range = band.tile.ranges[band.first + row];
  if (range.begin >= range.end) return;
  const KeyRange span = widened(range, kWeightRun);
  float* scores = band.scores[row];
  alignas(kLineBytes) float seen_steps[kTileKeys];
  if (span.begin != range.begin || span.end != range.end) {
    std::memcpy(seen_steps, value_steps, sizeof seen_steps);
    for (const int key : {span.begin, span.begin + kLanes, span.end - kWeightRun, span.end - kLanes}) {
      hide_outside(range, key, scores, seen_steps);
    }
    value_steps = seen_steps;
  }

  Floats even = splat(-kInfinity);
  Floats odd = even;
  for (int key = span.begin; key < span.end; key += kWeightRun) {
    even = larger(even, load(scores + key));
    odd = larger(odd, load(scores + key + kLanes));
  }
  const Floats max = max_lanes(larger(even, odd));
  const float query_step = band.tile.query_steps[band.first + row];

  Floats sum{};
  Floats weight_sum{};
  Floats weight_peak{};
  for (int key = span.begin; key < span.end; key += kLanes) {
    const Floats probability = decay<A::kExpDegree>((load(scores + key) - max) * query_step);
    const Floats weight = probability * load(value_steps + key);
    store(scores + key, weight);
    sum += probability;
    weight_sum += weight;
    weight_peak = larger(weight_peak, weight);
  }
  band.max[row] = max[0] * query_step;
  band.sum[row] = sum_lanes(sum)[0];
  if constexpr (kRounds<A>) {
    band.weight_sum[row] = sum_lanes(weight_sum)[0];
    band.weight_peak[row] = max_lanes(weight_peak)[0];
  }
}

// Joins the tile's softmax to the running one, and chooses the step of its weights, for kLanes rows at once.
template <class A>
FARSPAN_INLINE void join_rows(Band<A>& band, int64_t row) {
  float* running_max = band.tile.state.max + band.first + row;
  float* running_sum = band.tile.state.sum + band.first + row;
  const Floats sum = load(band.sum + row);
  const Ints idle = sum == 0;
  const Floats max = idle ? load(running_max) : larger(load(running_max), load(band.max + row));
  const Floats kept = idle ? splat(1) : decay(load(running_max) - max);
  Floats added = idle ? Floats{} : decay(load(band.max + row) - max);
  store(running_max, max);
  store(running_sum, fused(sum, added, load(running_sum) * kept));

  if constexpr (kRounds<A>) {
    // The largest weight becomes a whole number, so equal weights are exact.
    const Floats peak = load(band.weight_peak + row);
    const Floats room = smaller(splat(A::kPeak), peak / load(band.weight_sum + row) * band.probability_sum);
    const Floats top = (room - 0.5F + kRounder) - kRounder;
    store(band.per_step + row, top / peak);
    added = idle ? Floats{} : added * (peak / top);
  }
  store(band.kept + row, kept);
  store(band.added + row, added);
}

template <class A>
FARSPAN_INLINE void round_weights(Band<A>& band, int64_t row) {
  const KeyRange range = band.tile.ranges[band.first + row];
  const KeyRange span = range.begin < range.end ? widened(range, kWeightRun) : KeyRange{};
  const KeyRange read = widened(band.keys, kBlockRows);
  if (span.begin > read.begin || span.end < read.end) {
    std::memset(band.weights[row], 0, sizeof band.weights[row]);
  }
  const float* weights = band.scores[row];
  if constexpr (kRounds<A>) {
    const Floats per_step = splat(band.per_step[row]);
    for (int key = span.begin; key < span.end; key += kWeightRun) {
      store(band.weights[row] + key / 2, low_halves(A::round(load(weights + key), per_step),
                                                    A::round(load(weights + key + kLanes), per_step)));
    }
  } else {
    std::memcpy(band.weights[row] + span.begin, weights + span.begin,
                (span.end - span.begin) * sizeof(float));
  }
}

FARSPAN_INLINE void add_values(float* values, Floats kept, Floats sums, Floats added) {
  store(values, fused(sums, added, load(values) * kept));
}

// Its offset in a block. Where the width ends inside a tile, the last strip is read again, into padding.
FARSPAN_INLINE int64_t value_strip(const BlockLayout& layout, int64_t strip) {
  return layout.values() + std::min(strip, layout.value_strips() - 1) * layout.value_strip_size();
}

template <class A, int kRows>
FARSPAN_INLINE void add_to_state(const Band<typename A::Plain>& band, const Tile<A, kRows>& product,
                                 int64_t row, int64_t channel) {
  const int64_t stride = band.tile.state.stride;
  float* values = band.tile.state.values + (band.first + row) * stride + channel;
  FARSPAN_UNROLL
  for (int r = 0; r < kRows; ++r, values += stride) {
    const Floats added = splat(band.added[row + r]);
    const Floats kept = splat(band.kept[row + r]);
    FARSPAN_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      add_values(values + v * kLanes, kept, A::result(product.sums[r][v]), added);
  }
}

template <class A>
struct ValueProduct {
  Band<typename A::Plain>& band;
  int64_t channel;  // the first of kTileColumns

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kBlockWords = kBlockRows / A::kDepth;
    const TileAttention& tile = band.tile;
    int64_t offsets[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) offsets[s] = value_strip(tile.layout, channel / kStripColumns + s);

    Tile<A, kRows> product;
    const uint32_t end = ceil_div(band.keys.end, kBlockRows);
    BlockPrefetcher prefetcher =
        band.prefetcher_for((end - band.keys.begin / kBlockRows) * (kBlockWords / A::kBundle * A::kStored));
    for (uint32_t index = band.keys.begin / kBlockRows; index < end; ++index) {
      // An integer that was never written is harmless times 0, but a float may be NaN.
      int64_t first = 0;
      int64_t words = kBlockWords;
      if constexpr (!kRounds<A>) {
        first = std::max<int64_t>(0, band.keys.begin - index * kBlockRows);
        words = std::min<int64_t>(kBlockRows, band.keys.end - index * kBlockRows) - first;
      }
      const Word* strips[kTileStrips];
      FARSPAN_UNROLL
      for (int s = 0; s < kTileStrips; ++s)
        strips[s] = tile.blocks[index] + offsets[s] + first * kStripColumns;
      product.add(band.weights[row] + index * kBlockWords + first, band.kWeightStride, strips, words,
                  prefetcher);
    }

    add_to_state(band, product, row, channel);
  }
};

// The strips of one column of tiles, in int16. They are the keys of some blocks, or some channels of all.
constexpr int64_t kExpandedWords = kTileKeys / 2;
using ExpandedStrips = Word[kTileStrips][strip_size(kExpandedWords)];

struct ExpandedValueProduct {
  Band<Fixed16>& band;
  int64_t channel;
  const ExpandedStrips& expanded;  // from the band's first block on

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const KeyRange keys = widened(band.keys, kBlockRows);
    const int64_t words = (keys.end - keys.begin) / 2;
    const Word* strips[kTileStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kTileStrips; ++s) strips[s] = expanded[s];
    BlockPrefetcher prefetcher = band.prefetcher_for(words);
    Tile<Fixed16, kRows> product;
    product.add(band.weights[row] + keys.begin / 2, band.kWeightStride, strips, words, prefetcher);
    add_to_state(band, product, row, channel);
  }
};

// Returns whether the band sees any.
template <class A>
FARSPAN_INLINE bool find_keys(Band<A>& band) {
  band.keys = {kTileKeys, 0};
  for (int64_t row = 0; row < band.rows; ++row) {
    const KeyRange range = band.tile.ranges[band.first + row];
    if (range.begin >= range.end) continue;
    band.keys = {std::min(band.keys.begin, range.begin), std::max(band.keys.end, range.end)};
  }
  return band.keys.begin < band.keys.end;
}

// From scores to weights. Each `group` of rows has steps of its own.
template <class A>
void weigh_keys(Band<A>& band, const float (*value_steps)[kTileKeys], int64_t group) {
  for (int64_t row = 0; row < band.rows; row += kLanes) {
    for (float* statistic : {band.max, band.sum, band.weight_sum, band.weight_peak})
      store(statistic + row, Floats{});
    const int64_t end = std::min(row + kLanes, band.rows);
    for (int64_t r = row; r < end; ++r) exponentiate_row(band, r, value_steps[r < group ? 0 : r / group]);
    join_rows(band, row);
    for (int64_t r = row; r < end; ++r) round_weights(band, r);
  }
}

// Several tiles of rows are worth expanding the lines for.
template <class K>
FARSPAN_INLINE void score_keys(Band<typename K::Plain>& band, int key, ExpandedStrips& expanded) {
  const Word* const* blocks = band.tile.blocks + key / kBlockRows;
  const int64_t words = band.tile.layout.key_words();
  if (K::kBundle == 1 || band.rows <= kTileRows || words > kExpandedWords)
    return for_each_row_tile(ScoreProduct<K>{band, key, blocks}, 0, band.rows);
  const Word* strips[kTileStrips];
  for (int s = 0; s < kTileStrips; ++s) {
    std::memcpy(expanded[s], blocks[s], kLineBytes);
    expand_strip<K>(blocks[s] + kStripColumns, words, expanded[s] + kStripColumns);
    strips[s] = expanded[s];
  }
  for_each_row_tile(ScoreProduct<typename K::Plain>{band, key, strips}, 0, band.rows);
}

template <class V>
FARSPAN_INLINE void sum_values(Band<typename V::Plain>& band, int64_t channel, ExpandedStrips& expanded) {
  if (V::kBundle == 1 || band.rows <= kTileRows)
    return for_each_row_tile(ValueProduct<V>{band, channel}, 0, band.rows);
  if constexpr (V::kBundle > 1) {
    const KeyRange keys = widened(band.keys, kBlockRows);
    for (int s = 0; s < kTileStrips; ++s) {
      const int64_t offset = value_strip(band.tile.layout, channel / kStripColumns + s);
      for (int key = keys.begin; key < keys.end; key += kBlockRows)
        expand_strip<V>(band.tile.blocks[key / kBlockRows] + offset, kBlockRows / 2,
                        expanded[s] + (key - keys.begin) / 2 * kStripColumns);
    }
    for_each_row_tile(ExpandedValueProduct{band, channel, expanded}, 0, band.rows);
  }
}

// K and V are the arithmetics of the keys and of the values.
template <class K, class V>
void attend_band(Band<typename V::Plain>& band) {
  const TileAttention& tile = band.tile;
  if (!find_keys(band)) return;
  alignas(kLineBytes) ExpandedStrips expanded;
  const KeyRange span = widened(band.keys, std::max(kTileColumns, kWeightRun));
  for (int key = span.begin; key < span.end; key += kTileColumns) score_keys<K>(band, key, expanded);
  alignas(kLineBytes) float value_steps[kTileKeys];
  for (int key = span.begin; key < span.end; key += kBlockRows) {
    std::memcpy(value_steps + key, tile.blocks[key / kBlockRows] + tile.layout.value_steps(), kLineBytes);
  }
  weigh_keys(band, &value_steps, kBandRows);
  for (int64_t channel = 0; channel < tile.layout.value_width; channel += kTileColumns)
    sum_values<V>(band, channel, expanded);
}

template <class K, class V>
void attend_tile(const TileAttention& tile) {
  Band<typename V::Plain> band(tile, V::kValuePeak);
  for (; band.first < tile.rows; band.first += kBandRows) {
    band.rows = std::min(kBandRows, tile.rows - band.first);
    attend_band<K, V>(band);
  }
}

inline void fold(const SoftmaxRow& into, const SoftmaxRow& later, int64_t width) {
  if (*later.sum == 0) return;
  if (*into.sum == 0) {
    *into.max = *later.max;
    *into.sum = *later.sum;
    std::memcpy(into.values, later.values, width * sizeof(float));
    return;
  }
  const Floats max = larger(splat(*into.max), splat(*later.max));
  const Floats kept = decay(*into.max - max);
  const Floats added = decay(*later.max - max);
  *into.max = max[0];
  *into.sum = fused(splat(*later.sum), added, *into.sum * kept)[0];
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats values =
        fused(load_within(later.values, i, width), added, load_within(into.values, i, width) * kept);
    store_within(into.values, i, width, values);
  }
}
