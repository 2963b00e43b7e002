#pragma once

// An output is the sum of its groups in order, each an exact integer times two steps; then the bias; then
// what `out` held.

// Rows that meet one group of a panel before the next group is read.
constexpr int64_t kPanelRows = 96;

template <class A>
struct GroupProduct {
  const PanelProduct& product;
  int64_t group;
  int64_t first_row;  // of `totals`
  float (*totals)[kPanelColumns];
  Prefetcher& next;

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    constexpr int64_t kGroupWords = kGroupChannels / A::kDepth;
    const int64_t most_words = product.group_channels / A::kDepth;
    const int64_t words = std::min(most_words, ceil_div(product.inputs, A::kDepth) - group * most_words);
    const Word* first_strip = product.panel + group * kPanelStrips * strip_size(most_words);
    const int64_t left_row = group * product.left.rows + row;
    const float* left_steps = product.left.steps + left_row;
    float* sums = totals[row - first_row];
    Prefetcher prefetcher = next;

    for (int column = 0; column < kPanelColumns; column += kTileColumns) {
      const Word* strips[kTileStrips];
      FARSPAN_UNROLL
      for (int s = 0; s < kTileStrips; ++s) {
        strips[s] = first_strip + (column / kStripColumns + s) * strip_size(words) + kStripColumns;
      }
      Tile<A, kRows> tile;
      tile.add(product.left.words + left_row * kGroupWords, kGroupWords, strips, words, prefetcher);

      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const Floats steps = load(tile.vector_in(strips, v) - kStripColumns);
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          float* total = sums + r * kPanelColumns + column + v * kLanes;
          store(total, fused(A::result(tile.sums[r][v]), steps * left_steps[r], load(total)));
        }
      }
    }
    next = prefetcher;
  }
};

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
    for (int64_t group = 0; group * product.group_channels < product.inputs; ++group) {
      // The first rows bring the panel from memory; the others find it in the second-level cache.
      const int64_t end_channel = std::min((group + 1) * product.group_channels, product.inputs);
      Prefetcher next;
      if (first == product.first_row) {
        next = Prefetcher::for_rows(
            end - first, product.panel + panel_size(end_channel, A::kDepth, product.group_channels));
      }
      for_each_row_tile(GroupProduct<A>{product, group, first, totals, next}, first, end);
    }
    for (int64_t row = first; row < end; ++row) {
      for (int64_t column = 0; column < product.columns; column += kLanes) {
        store_total(product, row, column, load(totals[row - first] + column));
      }
    }
  }
}
