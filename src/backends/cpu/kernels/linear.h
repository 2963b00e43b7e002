#pragma once

// An output is the sum of its groups in order, each an exact integer times two scales; then the bias; then
// what `out` held.

// Rows that meet one slice of a panel before the next is read. A slice is a group, or several groups of
// bytes.
constexpr int64_t kPanelRows = 600;

// So few rows take all the strips of a panel at once, and prefetch only so far ahead.
constexpr int kMaxWideRows = kTileStrips == kPanelStrips ? kTileRows : kLanes / 4;
constexpr int64_t kStreamingDistance = 512;

// Adds the bias and writes the output. `row` and `column` count within the panel's product, and `totals` is
// [rows, kPanelColumns] from there.
__attribute__((noinline)) inline void store_totals(const PanelProduct& product, int64_t row, int64_t rows,
                                                   int64_t column, int64_t columns, const float* totals) {
  const int64_t stride = product.out_stride;
  float* out = product.out + (row - product.first_row) * stride + column;
  const float* bias = product.bias != nullptr ? product.bias + column : nullptr;
  const bool adds = product.add;
  const int64_t width = std::min(columns, product.columns - column);
  for (int64_t r = 0; r < rows; ++r, out += stride, totals += kPanelColumns) {
    for (int64_t i = 0; i < width; i += kLanes) {
      Floats sum = load(totals + i);
      if (bias != nullptr) sum += load(bias + i);
      if (adds) sum += load_within(out, i, width);
      store_within(out, i, width, sum);
    }
  }
}

// The output's lines are far apart, and arrive while the last slice is computed.
template <int kRows, int kStrips>
FARSPAN_INLINE void prefetch_output(const PanelProduct& product, int64_t row, int64_t column) {
  const float* out = product.out + (row - product.first_row) * product.out_stride + column;
  FARSPAN_UNROLL
  for (int i = 0; i < kRows * kStrips; ++i)
    __builtin_prefetch(out + i / kStrips * product.out_stride + i % kStrips * kStripColumns, 1);
}

// What all the strips of a slice have in common.
struct Slice {
  const PanelProduct& product;
  int64_t first_group;
  int64_t groups;
  int64_t words;  // words in one group
  bool is_last;
  int64_t first_row;  // the product's row that totals[0] holds
  float (*totals)[kPanelColumns];
};

// Some strips of a slice.
template <class A, int kStrips = kTileStrips, class Stored = A>
struct SliceProduct {
  static constexpr int64_t kLeftStride = Stored::kGeometry.left_stride();
  static constexpr int64_t kByteWords = kInt8Geometry.words(kRotatedChannels);

  const Slice& slice;
  int64_t column;
  const Word* first_strip;  // points at the strip's scales, which precede its codes
  int64_t plane_stride;
  Prefetcher& next;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const PanelProduct& product = slice.product;
    float* sums = slice.totals[row - slice.first_row] + column;
    if (slice.is_last) prefetch_output<kRows, kStrips>(product, row, column);
    Prefetcher prefetcher = next;
    if (!kCrosses<A> && prefetcher.is_streaming()) {
      add_groups<kRows, true>(row, sums, prefetcher);
    } else if (kRows == kRowsOf<A> && prefetcher.is_slow()) {
      prefetcher.leap<kStrips>(slice.groups * (1 + slice.words));
      LeftPrefetcher left{};
      add_groups<kRows, false>(row, sums, left);
    } else {
      add_groups<kRows, false>(row, sums, prefetcher);
    }
    next = prefetcher;
    if (slice.is_last) store_totals(product, row, kRows, column, kStrips * kStripColumns, sums);
  }

  template <int kRows, bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_groups(int64_t row, float* sums, Ahead& prefetcher) const {
    const LeftRows left = slice.product.left;
    const int64_t groups = kMultipliesBytes<A> ? slice.groups : 1;
    int64_t left_row = slice.first_group * left.rows + row;
    const Word* strips[kStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kStrips; ++s) strips[s] = first_strip + s * plane_stride + kStripColumns;
    for (int64_t group = 0; group < groups; ++group, left_row += left.rows) {
      const Word* words = left.words + left_row * kLeftStride;
      if constexpr (std::is_same_v<Ahead, LeftPrefetcher>) prefetcher = {words + kRows * kLeftStride, kRows};
      Tile<A, kRows, kStrips> tile;
      tile.template add_words<kStreaming>(words, kLeftStride, strips,
                                          kMultipliesBytes<A> ? kByteWords : slice.words, prefetcher);
      prefetcher.template advance<kStrips, kStreaming>();  // the strips' scales take cache lines too

      asm("" : "+r"(sums));  // or GCC keeps the totals of bytes in registers that the tile needs
      FARSPAN_UNROLL
      for (int v = 0; v < tile.kVectors; ++v) {
        const Floats scales = load(tile.vector_in(strips, v) - kStripColumns);
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* total = sums + r * kPanelColumns + v * kLanes;
          store(total, fused(A::result(tile.sums[r][v]), scales * left.scales[left_row + r], load(total)));
        }
      }
      FARSPAN_UNROLL
      for (int s = 0; s < kStrips; ++s) strips[s] += strip_size(kByteWords);
    }
  }
};

// A group of bytes is so short that with VNNI it pays to give half the registers to the totals. This
// multiplies the whole tiles among rows [row, end), and returns where they stop.
template <int kRows = kTileRows / 2>
__attribute__((noinline)) int64_t multiply_bytes(const Slice& slice, const Word* first_strip, Prefetcher next,
                                                 int64_t row, int64_t end) {
  constexpr int64_t kStride = kInt8Geometry.left_stride();
  constexpr int64_t kWords = kInt8Geometry.words(kRotatedChannels);
  const LeftRows left = slice.product.left;
  const int64_t plane_stride = slice.product.plane_stride;
  const int64_t groups = slice.groups;
  for (; row + kRows <= end; row += kRows) {
    float* totals = slice.totals[row - slice.first_row];
    if (slice.is_last) prefetch_output<kRows, kPanelStrips>(slice.product, row, 0);
    next.leap<kPanelStrips>(groups * (1 + kWords) / 2);
    Floats held[kRows][kPanelStrips];
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kPanelStrips; ++i)
      held[i / kPanelStrips][i % kPanelStrips] = load(totals + i * kLanes);
    const Word* strip = first_strip;
    int64_t slot = slice.first_group * left.rows + row;
    for (int64_t group = 0; group < groups; ++group, slot += left.rows, strip += strip_size(kWords)) {
      const Word* words = left.words + slot * kStride;
      FARSPAN_UNROLL
      for (int64_t word = 0; word < kRows * kStride; word += kStripColumns)
        __builtin_prefetch(words + 4 * kRows * kStride + word);
      const Word* strips[kPanelStrips];
      FARSPAN_UNROLL
      for (int s = 0; s < kPanelStrips; ++s) strips[s] = strip + s * plane_stride + kStripColumns;
      NoPrefetcher none;
      Tile<Fixed8, kRows, kPanelStrips> tile;
      tile.template add_words<false>(words, kStride, strips, kWords, none);
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kPanelStrips; ++i) {
        const int r = i / kPanelStrips;
        const int s = i % kPanelStrips;
        held[r][s] = fused(Fixed8::result(tile.sums[r][s]),
                           load(strip + s * plane_stride) * left.scales[slot + r], held[r][s]);
      }
    }
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kPanelStrips; ++i)
      store(totals + i * kLanes, held[i / kPanelStrips][i % kPanelStrips]);
    if (slice.is_last) store_totals(slice.product, row, kRows, 0, kPanelColumns, totals);
  }
  return row;
}

// Rows [first, end) times the slice that begins at `channel`.
template <class A, class E>
FARSPAN_INLINE void multiply_slice(const PanelProduct& product, int64_t channel, int64_t first, int64_t end,
                                   float (*totals)[kPanelColumns]) {
  const int64_t length = product.group_channels;
  const int64_t width = std::min(kMultipliesBytes<A> ? kGroupChannels : length, product.inputs - channel);
  const Slice slice{product,
                    channel / length,
                    ceil_div(width, length),
                    A::kGeometry.words(std::min(width, length)),
                    channel + width == product.inputs,
                    first,
                    totals};
  const int64_t stride = product.plane_stride;
  const Word* strips = product.panel + A::kGeometry.strips_size(channel, length);
  const auto ahead = [&](int64_t bytes, uintptr_t pace) {
    return Prefetcher{reinterpret_cast<uintptr_t>(strips) + bytes, pace, stride * sizeof(Word)};
  };
  if (end - first <= kMaxWideRows && product.columns > kPanelColumns - kStripColumns) {
    Prefetcher next = ahead(kStreamingDistance, kLineBytes);
    return for_each_row_tile<kMaxWideRows>(SliceProduct<A, kPanelStrips>{slice, 0, strips, stride, next},
                                           first, end);
  }
  if (end - first <= kMaxWideRows) {
    // The strips of a part of a panel take turns, each with as many lines on their way as a whole panel has.
    for (int column = 0; column < product.columns; column += kStripColumns, strips += stride) {
      Prefetcher next = ahead(kPanelStrips * kStreamingDistance, kLineBytes);
      for_each_row_tile<kMaxWideRows>(SliceProduct<A, 1>{slice, column, strips, stride, next}, first, end);
    }
    return;
  }

  // Several tiles of rows are worth expanding the lines for.
  const bool expands = kExpands<A, E> && end - first > kTileRows;
  // The first rows bring the panel from memory; the others find it in the second-level cache.
  const uintptr_t pace =
      first > product.first_row
          ? 0
          : Prefetcher::pace_for(end - first, kRowsOf<E>,
                                 expands ? kLineBytes * A::kStored / A::kBundle : kLineBytes);
  for (int column = 0; column < product.columns; column += kTileColumns, strips += kTileStrips * stride) {
    Prefetcher next = ahead(A::kGeometry.strips_size(width, length) * int64_t{sizeof(Word)}, pace);
    if (!expands) {
      int64_t row = first;
      if constexpr (kMultipliesBytes<A> && !kQuadsInShorts && kTileStrips == kPanelStrips) {
        if (next.is_slow()) row = multiply_bytes(slice, strips, next, first, end);
      }
      for_each_row_tile(SliceProduct<A>{slice, column, strips, stride, next}, row, end);
    } else if constexpr (kExpands<A, E>) {
      constexpr int64_t kStride =
          strip_size(kGroupChannels / A::kDepth + kGroupChannels / A::kGeometry.group_channels);
      alignas(kLineBytes) Word expanded[kTileStrips][kStride];
      for (int s = 0; s < kTileStrips; ++s) {
        for (int64_t group = 0; group < (kMultipliesBytes<A> ? slice.groups : 1); ++group) {
          const Word* stored = strips + s * stride + group * strip_size(slice.words);
          Word* out = expanded[s] + group * strip_size(slice.words);
          std::memcpy(out, stored, kLineBytes);
          StripExpander<A, E>{out + kStripColumns}.add(stored + kStripColumns, slice.words);
        }
      }
      for_each_row_tile<kRowsOf<E>>(
          SliceProduct<E, kTileStrips, A>{slice, column, expanded[0], kStride, next}, first, end);
    }
  }
}

template <class A, class E = A>
void multiply_panel(const PanelProduct& product) {
  alignas(kLineBytes) float totals[kPanelRows][kPanelColumns];
  for (int64_t first = product.first_row; first < product.end_row; first += kPanelRows) {
    const int64_t end = std::min(first + kPanelRows, product.end_row);
    std::memset(totals, 0, (end - first) * sizeof totals[0]);
    for (int64_t channel = 0; channel < product.inputs;
         channel += kMultipliesBytes<A> ? kGroupChannels : product.group_channels)
      multiply_slice<A, E>(product, channel, first, end, totals);
  }
}
