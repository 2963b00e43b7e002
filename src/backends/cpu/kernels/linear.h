#pragma once

// An output is the sum of its groups in order, each an exact integer times two steps; then the bias; then
// what `out` held.

// Rows that meet one slice of a panel before the next is read. A slice is a group, or several groups of
// bytes.
constexpr int64_t kPanelRows = 192;

// So few rows take all the strips of a panel at once, and prefetch only so far ahead.
constexpr int kMostWideRows = kTileStrips == kPanelStrips ? kTileRows : 2;
constexpr int64_t kStreamingDistance = 512;

FARSPAN_INLINE void store_total(const PanelProduct& product, int64_t row, int64_t column, Floats sum) {
  float* out = product.out + (row - product.first_row) * product.out_stride;
  if (product.bias != nullptr) sum += load(product.bias + column);
  if (product.add) sum += load_within(out, column, product.columns);
  store_within(out, column, product.columns, sum);
}

// Its row and column count within the panel's product, and `totals` is [rows, kPanelColumns] from there.
__attribute__((noinline)) inline void store_totals(const PanelProduct& product, int64_t row, int64_t rows,
                                                   int64_t column, int64_t columns, const float* totals) {
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t i = 0; i < std::min(columns, product.columns - column); i += kLanes)
      store_total(product, row + r, column + i, load(totals + r * kPanelColumns + i));
  }
}

// What all the strips of a slice have in common.
struct Slice {
  const PanelProduct& product;
  int64_t first_group;
  int64_t groups;
  int64_t words;  // of each group
  bool is_last;
  int64_t first_row;  // of `totals`
  float (*totals)[kPanelColumns];
};

// Some strips of a slice.
template <class A, int kStrips = kTileStrips>
struct SliceProduct {
  const Slice& slice;
  int64_t column;
  const Word* first_strip;  // at its steps
  int64_t plane_stride;
  Prefetcher& next;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kLeftStride = left_stride_of(A::kBits);
    constexpr int64_t kByteWords = words_of(kRotatedChannels, 8);
    const PanelProduct& product = slice.product;
    const LeftRows left = product.left;
    float* sums = slice.totals[row - slice.first_row] + column;
    // The output's lines are far apart, and arrive while the last slice is computed.
    for (int i = 0; slice.is_last && i < kRows * kStrips; ++i)
      __builtin_prefetch(product.out + (row - product.first_row + i / kStrips) * product.out_stride + column +
                             i % kStrips * kStripColumns,
                         1);
    Prefetcher prefetcher = next;
    for (int64_t group = 0; group < (A::kBits == 8 ? slice.groups : 1); ++group) {
      const int64_t left_row = (slice.first_group + group) * left.rows + row;
      const float* left_steps = left.steps + left_row;
      const Word* strips[kStrips];
      FARSPAN_UNROLL
      for (int s = 0; s < kStrips; ++s)
        strips[s] = first_strip + s * plane_stride + group * strip_size(kByteWords) + kStripColumns;
      Tile<A, kRows, kStrips> tile;
      tile.add(left.words + left_row * kLeftStride, kLeftStride, strips,
               A::kBits == 8 ? kByteWords : slice.words, prefetcher);
      if (!prefetcher.is_idle()) prefetcher.advance<kStrips>();  // for the steps

      FARSPAN_UNROLL
      for (int v = 0; v < tile.kVectors; ++v) {
        const Floats steps = load(tile.vector_in(strips, v) - kStripColumns);
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* total = sums + r * kPanelColumns + v * kLanes;
          store(total, fused(A::result(tile.sums[r][v]), steps * left_steps[r], load(total)));
        }
      }
    }
    next = prefetcher;
    if (slice.is_last) store_totals(product, row, kRows, column, kStrips * kStripColumns, sums);
  }
};

// Rows [first, end) times the slice that begins at `channel`.
template <class A>
FARSPAN_INLINE void multiply_slice(const PanelProduct& product, int64_t channel, int64_t first, int64_t end,
                                   float (*totals)[kPanelColumns]) {
  const int64_t length = product.group_channels;
  const int64_t width = std::min(A::kBits == 8 ? kGroupChannels : length, product.inputs - channel);
  const Slice slice{product,
                    channel / length,
                    ceil_div(width, length),
                    words_of(std::min(width, length), A::kBits),
                    channel + width == product.inputs,
                    first,
                    totals};
  const int64_t stride = product.plane_stride;
  const Word* strips = product.panel + strips_size(channel, A::kBits, length);
  const auto ahead = [&](int64_t bytes, uintptr_t pace) {
    return Prefetcher{reinterpret_cast<uintptr_t>(strips) + bytes, pace, stride * sizeof(Word)};
  };
  if (end - first <= kMostWideRows) {
    Prefetcher next = ahead(kStreamingDistance, kLineBytes);
    return for_each_row_tile<kMostWideRows>(SliceProduct<A, kPanelStrips>{slice, 0, strips, stride, next},
                                            first, end);
  }

  // Several tiles of rows are worth expanding the lines for.
  const bool expands = A::kBundle > 1 && end - first > kTileRows;
  // The first rows bring the panel from memory; the others find it in the second-level cache.
  const uintptr_t pace =
      first > product.first_row
          ? 0
          : Prefetcher::pace_for(end - first, expands ? kLineBytes * A::kStored / A::kBundle : kLineBytes);
  for (int column = 0; column < product.columns; column += kTileColumns, strips += kTileStrips * stride) {
    Prefetcher next = ahead(strips_size(width, A::kBits, length) * int64_t{sizeof(Word)}, pace);
    if (!expands) {
      for_each_row_tile(SliceProduct<A>{slice, column, strips, stride, next}, first, end);
    } else if constexpr (A::kBundle > 1) {
      constexpr int64_t kStride = strip_size(kGroupChannels / A::kDepth);
      alignas(kLineBytes) Word expanded[kTileStrips][kStride];
      for (int s = 0; s < kTileStrips; ++s) {
        std::memcpy(expanded[s], strips + s * stride, kLineBytes);
        expand_strip<A>(strips + s * stride + kStripColumns, slice.words, expanded[s] + kStripColumns);
      }
      for_each_row_tile(SliceProduct<typename A::Plain>{slice, column, expanded[0], kStride, next}, first,
                        end);
    }
  }
}

template <class A>
void multiply_panel(const PanelProduct& product) {
  alignas(kLineBytes) float totals[kPanelRows][kPanelColumns];
  for (int64_t first = product.first_row; first < product.end_row; first += kPanelRows) {
    const int64_t end = std::min(first + kPanelRows, product.end_row);
    std::memset(totals, 0, (end - first) * sizeof totals[0]);
    for (int64_t channel = 0; channel < product.inputs;
         channel += A::kBits == 8 ? kGroupChannels : product.group_channels)
      multiply_slice<A>(product, channel, first, end, totals);
  }
}
