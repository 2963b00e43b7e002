#pragma once

// Products with blocks, which are read where the checkpoint has them. A slice of kLanes rows is transposed,
// and a codec expands it with each lane on a row of its own. One left row meets its groups in registers, and
// more meet them in the first-level cache. Both take the same steps, and so get the same bits.

template <class C>
constexpr bool kIsTuned = requires {
  C::kType;
};
template <class C>
constexpr int kSliceBytes = block_bytes(C::kType, kSliceColumns);

// Gives the sink up to `columns` of kLanes rows, which are whole blocks of a codec C, from block kBlock on.
template <class C, int kBlock = 0>
FARSPAN_INLINE void expand_slice(const std::byte* first, int64_t stride, int64_t columns,
                                 LaneRows<kSliceBytes<C>>& rows, auto& sink) {
  constexpr int kColumns = block_info(C::kType).columns;
  constexpr int kBytes = block_info(C::kType).bytes;
  rows.template read<kBlock * kBytes, (kBlock + 1) * kBytes>(first, stride);
  C::expand(LaneBytes{rows.words, kBlock * kBytes}, sink);
  if constexpr ((kBlock + 1) * kColumns < kSliceColumns) {
    if ((kBlock + 1) * kColumns < columns) [[likely]] {
      expand_slice<C, kBlock + 1>(first, stride, columns, rows, sink);
    }
  }
}

// Stores the groups for BlockTiles.
template <class C, class S>
struct StoringSink {
  ExpandedGroup<S>* group;
  RangePrefetcher next;

  FARSPAN_INLINE void add(const Bits (&codes)[S::kGroup / 4], Floats scale, Floats min = Floats{}) {
    next.advance(1);
    group->template set<C::kZero>(codes, scale, min);
    group += kTileVectors;
  }
};

template <class C, class S>
void expand_blocks(const BlockRows& weights, const std::byte* first, int64_t columns, ExpandedGroup<S>* out,
                   RangePrefetcher& next) {
  StoringSink<C, S> sink{out, next};
  if constexpr (kIsTuned<C>) {
    LaneRows<kSliceBytes<C>> rows;
    expand_slice<C>(first, weights.stride, columns, rows, sink);
  } else {
    DecodedSlice rows[kLanes];
    for (int r = 0; r < kLanes; ++r) {
      if (columns < kSliceColumns) rows[r] = {};
      decode_blocks(weights.type, first + r * weights.stride, std::min(columns, kSliceColumns), rows[r]);
    }
    Bits words[sizeof(DecodedSlice) / 4];
    transpose_rows<sizeof(DecodedSlice)>(rows, words);
    C::expand(words, sink);
  }
  next = sink.next;
}

template <class S>
using Expander = void (*)(const BlockRows&, const std::byte*, int64_t, ExpandedGroup<S>*, RangePrefetcher&);

template <class S>
__attribute__((noinline)) void multiply_blocks(Expander<S> expand, const BlockRows& weights,
                                               const PanelProduct& product) {
  const int64_t slice_bytes = block_bytes(weights.type, kSliceColumns);
  Floats totals[kPanelRows][kTileVectors];
  for (int64_t first = product.first_row; first < product.end_row; first += kPanelRows) {
    const int64_t end = std::min(first + kPanelRows, product.end_row);
    for (int64_t column = 0; column < product.columns; column += kTileColumns) {
      const std::byte* rows = weights.first + column * weights.stride;
      // The next rows of weights arrive at an even pace. Expanding a vector takes about as long as a left
      // row.
      const int64_t spread = kTileColumns * weights.stride / RangePrefetcher::kStreams;
      const int64_t calls = (kTileVectors + end - first) * (product.inputs / S::kGroup);
      const std::byte* next =
          column + kTileColumns < product.columns ? rows + kTileColumns * weights.stride : product.next;
      BlockTiles<S> tiles(weights, product, column, first, totals, {next, spread, ceil_div(spread, calls)});
      std::memset(totals, 0, (end - first) * sizeof totals[0]);
      for (int64_t rest = product.inputs; rest > 0;
           rest -= kSliceColumns, rows += slice_bytes, ++tiles.slice) {
        for (int v = 0; v < kTileVectors; ++v) {
          // Vectors past the last row repeat the first, and are never stored.
          const int64_t row = column + v * kLanes < product.columns ? v * kLanes : 0;
          expand(weights, rows + row * weights.stride, rest, tiles.groups[0] + v, tiles.next);
        }
        tiles.multiply(first, end);
      }
    }
  }
}

// Multiplies each group with one left row as it is expanded.
template <class C, class S>
struct MultiplyingSink {
  using Left = LeftSlice<S::Dot::kUnitWords>;
  static constexpr int kStreams = 8;  // On Ice Lake, 4 read a tenth slower, and more than 9 are no faster.
  static constexpr int kStreamBytes = kLanes * kSliceBytes<C> / kStreams;

  const Left* left;
  const Left* residuals;
  uint32_t refined;
  const std::byte* ahead;
  int64_t spread;
  Floats total[1];
  Floats of_residuals[1] = {};
  int unit = 0;

  FARSPAN_INLINE void add(const Bits (&codes)[S::kGroup / 4], Floats scale, Floats min = Floats{}) {
    constexpr int kLines = kStreams * ceil_div(kStreamBytes, kLineBytes);
    const int end = kLines * (unit + S::kGroupUnits) / kSliceUnits;
    FARSPAN_UNROLL
    for (int line = kLines * unit / kSliceUnits; line < end; ++line)
      __builtin_prefetch(ahead + line / kStreams * kLineBytes + line % kStreams * spread);

    ExpandedGroup<S> group;
    group.template set<C::kZero>(codes, scale, min);
    add_group<S, 1, 1>(left, unit, &group, &total);
    if ((refined >> unit & 1) != 0) [[unlikely]] {
      add_group<S, 1, 1, false>(residuals, unit, &group, &of_residuals);
    }
    unit += S::kGroupUnits;
  }
};

// The processor helps only with long streams, so the rows that are prefetched together take up to so much.
constexpr int64_t kMaxPrefetchedBytes = 100'000;

// One left row times a panel, which is read in the order of memory.
template <class C, class S>
__attribute__((noinline)) void stream_blocks(const BlockRows& weights, const PanelProduct& product) {
  using Sink = MultiplyingSink<C, S>;
  const LeftRows left = product.left;
  const int64_t stride = weights.stride;
  int64_t window = kPanelColumns;
  while (window > kLanes && window * stride > kMaxPrefetchedBytes) window /= 2;
  Floats totals[kPanelColumns / kLanes];
  for (int64_t column = 0; column < product.columns; column += kLanes) {
    const std::byte* first = weights.first + column * stride;
    const int64_t done = column & (window - 1);
    const int64_t next = column - done + window;
    const std::byte* ahead = next < product.columns ? weights.first + next * stride : product.next;
    ahead += done * stride / Sink::kStreams;
    Floats total{};
    for (int64_t rest = product.inputs, slot = product.first_row; rest > 0;
         rest -= kSliceColumns, slot += left.rows) {
      Sink sink{.left = Sink::Left::at(left.words, slot),
                .residuals = S::kRefines ? Sink::Left::at(left.residuals, slot) : nullptr,
                .refined = S::kRefines ? left.refined[slot] : 0U,
                .ahead = ahead,
                .spread = window * stride / Sink::kStreams,
                .total = {total}};
      LaneRows<kSliceBytes<C>> rows;
      asm("" : "+r"(first));  // or GCC keeps a pointer for each row, in memory
      expand_slice<C>(first, stride, rest, rows, sink);
      total = sink.refined != 0 ? sink.total[0] + sink.of_residuals[0] : sink.total[0];
      first += kSliceBytes<C>;
      ahead += Sink::kStreamBytes;
    }
    totals[column / kLanes] = total;
  }
  store_block_totals(weights, product, product.first_row, 1, 0, kPanelColumns, totals);
}

template <class C, class S>
void multiply_block_panel(const BlockRows& weights, const PanelProduct& product) {
  if constexpr (kIsTuned<C>) {
    if (product.end_row - product.first_row == 1) return stream_blocks<C, S>(weights, product);
  }
  multiply_blocks<S>(expand_blocks<C, S>, weights, product);
}

template <class C, class Dot>
constexpr BlockCodec block_codec() {
  using S = BlockShape<Dot, C::kGroup, C::kMins>;
  constexpr int kOffsetCode = kTakesBytes<Dot> ? C::kZero : 0;
  return {LeftSlice<Dot::kUnitWords>::kStride, S::kRefines, round_for_blocks<Dot, C::kGroup, kOffsetCode>,
          multiply_block_panel<C, S>};
}
