#pragma once

// Products with blocks, which are read where the checkpoint has them. A slice of kLanes rows is transposed,
// and a codec expands it with each lane on a row of its own. A few left rows meet its groups in registers,
// and more meet them in the first-level cache. Both take the same steps, and so get the same bits.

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

// The totals of kMinRows to kMaxRows left rows with kLanes rows of weights, and one slice of those left rows.
template <class S, int kMinRows, int kMaxRows>
struct FewRows {
  using Left = LeftSlice<S::Dot::kUnitWords>;

  int64_t count;
  Floats totals[kMaxRows][1] = {};
  Floats of_residuals[kMaxRows][1];
  const Left* left;
  const Left* residuals;
  const uint16_t* refined;
  uint32_t any_refined = 0;

  FARSPAN_INLINE int64_t rows() const { return kMinRows == kMaxRows ? kMaxRows : count; }

  FARSPAN_INLINE void begin_slice(const LeftRows& all, int64_t slot) {
    left = Left::at(all.words, slot);
    if constexpr (S::kRefines) {
      residuals = Left::at(all.residuals, slot);
      refined = all.refined + slot;
      any_refined = 0;
      for (int64_t r = 0; r < rows(); ++r) {
        any_refined |= refined[r];
        of_residuals[r][0] = Floats{};
      }
    }
  }

  FARSPAN_INLINE void add(int unit, const ExpandedGroup<S>& group) {
    const int64_t end = rows();
    if constexpr (kMinRows == kMaxRows) {
      add_group<S, kMaxRows, 1>(left, unit, &group, totals);
    } else {
#pragma GCC unroll 1
      for (int64_t r = 0; r < end; ++r) add_group<S, 1, 1>(left + r, unit, &group, totals + r);
    }
    if ((any_refined >> unit & 1) != 0) [[unlikely]] {
#pragma GCC unroll 1
      for (int64_t r = 0; r < end; ++r) {
        if (kMaxRows == 1 || (refined[r] >> unit & 1) != 0)
          add_group<S, 1, 1, false>(residuals + r, unit, &group, of_residuals + r);
      }
    }
  }

  FARSPAN_INLINE void end_slice() {
    for (int64_t r = 0; any_refined != 0 && r < rows(); ++r) {
      if (refined[r] != 0) totals[r][0] += of_residuals[r][0];
    }
  }
};

// Multiplies each group with the left rows as it is expanded.
template <class C, class S, class Rows>
struct MultiplyingSink {
  static constexpr int kStreamBytes = kLanes * kSliceBytes<C> / kWalkStreams;

  Rows& rows;
  const std::byte* ahead;
  int64_t spread;
  int unit = 0;

  FARSPAN_INLINE void add(const Bits (&codes)[S::kGroup / 4], Floats scale, Floats min = Floats{}) {
    constexpr int kLines = kWalkStreams * ceil_div(kStreamBytes, kLineBytes);
    const int end = kLines * (unit + S::kGroupUnits) / kSliceUnits;
    FARSPAN_UNROLL
    for (int line = kLines * unit / kSliceUnits; line < end; ++line)
      __builtin_prefetch(ahead + line / kWalkStreams * kLineBytes + line % kWalkStreams * spread);

    ExpandedGroup<S> group;
    group.template set<C::kZero>(codes, scale, min);
    rows.add(unit, group);
    unit += S::kGroupUnits;
  }
};

// A few left rows times a panel, each weight of which is read once.
template <class C, class S, int kMinRows, int kMaxRows>
__attribute__((noinline)) void stream_blocks(const BlockRows& weights, const PanelProduct& product) {
  using Rows = FewRows<S, kMinRows, kMaxRows>;
  using Sink = MultiplyingSink<C, S, Rows>;
  const LeftRows left = product.left;
  const int64_t count = product.end_row - product.first_row;
  BlockWalk<kSliceBytes<C>> walk(weights, product);
  Floats totals[kMaxRows][kPanelColumns / kLanes];
  for (int64_t step = 0; step * kLanes < product.columns; ++step) {
    const std::byte* first = walk.begin_step(step);
    Rows own;
    own.count = count;
    for (int64_t rest = product.inputs, slot = product.first_row; rest > 0;
         rest -= kSliceColumns, slot += left.rows) {
      own.begin_slice(left, slot);
      Sink sink{own, walk.ahead, walk.spread};
      LaneRows<kSliceBytes<C>> rows;
      asm("" : "+r"(first));  // or GCC keeps a pointer for each row, in memory
      expand_slice<C>(first, walk.lane_stride, rest, rows, sink);
      own.end_slice();
      first += kSliceBytes<C>;
      walk.end_slice();
    }
    for (int64_t r = 0; r < own.rows(); ++r) walk.keep(step, own.totals[r][0], totals[r]);
  }
  store_block_totals(weights, product, product.first_row, count, 0, kPanelColumns, totals[0]);
}

// Streaming overlaps memory and arithmetic better than tiles do, but takes more loads for each product. It
// wins up to about as many rows as a weight has bits. Coarse types seldom meet 16-bit inputs, and are spared
// the code. With eight rows the products set the pace: weights that are transposed beforehand gain only a
// tenth, which is not worth a second copy of them.
template <class C, class S, class Tiled>
void multiply_block_panel(const BlockRows& weights, const PanelProduct& product) {
  if constexpr (kIsTuned<C>) {
    const int64_t rows = product.end_row - product.first_row;
    if (rows == 1) return stream_blocks<C, S, 1, 1>(weights, product);
    if constexpr (kTakesBytes<typename S::Dot> || block_info(C::kType).is_fine) {
      constexpr int kMaxRows = kSliceBytes<C> * 32 / kSliceColumns / S::Dot::kUnitWords;
      // A loop over so many rows would lose what streaming gains.
      if constexpr (kMaxRows >= 8 && S::Dot::kHoldsTotals) {
        if (rows == kMaxRows) return stream_blocks<C, S, kMaxRows, kMaxRows>(weights, product);
      }
      if (rows <= kMaxRows) return stream_blocks<C, S, 2, kMaxRows>(weights, product);
    }
  }
  multiply_blocks<Tiled>(expand_blocks<C, Tiled>, weights, product);
}

// Tiles of many rows multiply as TileDot, which takes the same inputs.
template <class C, class Dot, class TileDot = Dot>
constexpr BlockCodec block_codec() {
  using S = BlockShape<Dot, C::kGroup, C::kMins>;
  constexpr int kZero = kTakesBytes<Dot> ? C::kZero : 0;
  return {LeftSlice<Dot::kUnitWords>::kStride, S::kRefines, round_for_blocks<Dot, C::kGroup, kZero>,
          multiply_block_panel<C, S, BlockShape<TileDot, C::kGroup, C::kMins>>};
}
