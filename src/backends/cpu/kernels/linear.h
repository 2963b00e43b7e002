#pragma once

// An output is the sum of its groups in order, each an exact integer times two steps; then the bias; then
// what `out` held.

// Rows that meet one slice of a panel before the next is read. A slice is a group, or several groups of
// bytes.
constexpr int64_t kPanelRows = 192;

// kTileColumns columns of a slice.
template <class A>
struct SliceProduct {
  const LeftRows& left;
  int64_t first_group;
  int64_t groups;
  int64_t words;            // of each group
  const Word* first_strip;  // at its steps
  int64_t strip_stride;
  int64_t first_row;  // of `totals`
  float* totals;      // [rows, kPanelColumns]
  Prefetcher& next;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kLeftStride = left_stride_of(A::kBits);
    float* sums = totals + (row - first_row) * kPanelColumns;
    Prefetcher prefetcher = next;
    for (int64_t group = 0; group < (A::kBits == 8 ? groups : 1); ++group) {
      const int64_t left_row = (first_group + group) * left.rows + row;
      const float* left_steps = left.steps + left_row;
      const Word* strips[kTileStrips];
      FARSPAN_UNROLL
      for (int s = 0; s < kTileStrips; ++s)
        strips[s] = first_strip + (group * kPanelStrips + s) * strip_stride + kStripColumns;
      Tile<A, kRows> tile;
      tile.add(left.words + left_row * kLeftStride, kLeftStride, strips,
               A::kBits == 8 ? kRotatedChannels / 4 : words, prefetcher);
      if (!prefetcher.is_idle()) prefetcher.advance();  // for the steps

      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats steps = load(tile.vector_in(strips, v) - kStripColumns);
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* total = sums + r * kPanelColumns + v * kLanes;
          store(total, fused(A::result(tile.sums[r][v]), steps * left_steps[r], load(total)));
        }
      }
    }
    next = prefetcher;
  }
};

// Rows [first, end) times the slice that begins at `channel`.
template <class A>
FARSPAN_INLINE void multiply_slice(const PanelProduct& product, int64_t channel, int64_t first, int64_t end,
                                   float* totals) {
  const int64_t length = product.group_channels;
  const int64_t width = std::min(A::kBits == 8 ? kGroupChannels : length, product.inputs - channel);
  const int64_t words = words_of(std::min(width, length), A::kBits);
  const int64_t stride = strip_size(lines_of(std::min(width, length), A::kBits));
  const Word* slice = product.panel + panel_size(channel, A::kBits, length);
  // Several tiles of rows are worth expanding the lines for.
  const bool expands = A::kBundle > 1 && end - first > kTileRows;

  // The first rows bring the panel from memory; the others find it in the second-level cache.
  Prefetcher next;
  if (first == product.first_row) {
    next = Prefetcher::for_rows(end - first, product.panel + panel_size(channel + width, A::kBits, length),
                                expands ? kLineBytes * A::kStored / A::kBundle : kLineBytes);
  }
  for (int column = 0; column < kPanelColumns; column += kTileColumns, slice += kTileStrips * stride) {
    if (!expands) {
      const SliceProduct<A> direct{product.left,
                                   channel / length,
                                   ceil_div(width, length),
                                   words,
                                   slice,
                                   stride,
                                   first,
                                   totals + column,
                                   next};
      for_each_row_tile(direct, first, end);
    } else if constexpr (A::kBundle > 1) {
      constexpr int64_t kStride = strip_size(kGroupChannels / A::kDepth);
      alignas(kLineBytes) Word strips[kTileStrips][kStride];
      for (int s = 0; s < kTileStrips; ++s) {
        std::memcpy(strips[s], slice + s * stride, kLineBytes);
        expand_strip<A>(slice + s * stride + kStripColumns, words, strips[s] + kStripColumns);
      }
      const SliceProduct<typename A::Plain> plain{
          product.left, channel / length, 1, words, strips[0], kStride, first, totals + column, next};
      for_each_row_tile(plain, first, end);
    }
  }
}

FARSPAN_INLINE void store_total(const PanelProduct& product, int64_t row, int64_t column, Floats sum) {
  float* out = product.out + (row - product.first_row) * product.out_stride;
  if (product.bias != nullptr) sum += load(product.bias + column);
  if (product.add) sum += load_within(out, column, product.columns);
  store_within(out, column, product.columns, sum);
}

template <class A>
void multiply_panel(const PanelProduct& product) {
  alignas(kLineBytes) float totals[kPanelRows][kPanelColumns];
  for (int64_t first = product.first_row; first < product.end_row; first += kPanelRows) {
    const int64_t end = std::min(first + kPanelRows, product.end_row);
    std::memset(totals, 0, (end - first) * sizeof totals[0]);
    for (int64_t channel = 0; channel < product.inputs;
         channel += A::kBits == 8 ? kGroupChannels : product.group_channels)
      multiply_slice<A>(product, channel, first, end, totals[0]);
    for (int64_t row = first; row < end; ++row) {
      for (int64_t column = 0; column < product.columns; column += kLanes) {
        store_total(product, row, column, load(totals[row - first] + column));
      }
    }
  }
}
