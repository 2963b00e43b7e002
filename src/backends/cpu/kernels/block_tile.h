#pragma once

// The register tile of a product with blocks.
//
// An output is the sum of its slices in order. Each adds its groups in order, first the product and then the
// minimum, and then the sum of its residuals.

// One group of kLanes rows of weights, as a tile reads it.
template <class S>
struct ExpandedGroup {
  Ints lines[S::kGroupWords];
  GroupScales scales;

  template <int kZero>
  FARSPAN_INLINE void set(const Bits (&codes)[S::kGroup / 4], Floats scale, Floats min) {
    FARSPAN_UNROLL
    for (int i = 0; i < S::kGroup / 4; ++i)
      S::Dot::template convert<kZero>(codes[i], lines + i * S::Dot::kUnitWords / 4);
    scales.scale = scale;
    if constexpr (S::Dot::kSumsAreFloats) scales.rounder = scale * -kRounder;
    if constexpr (S::kMins) scales.min = min;
  }
};

// Adds kLanes words of each row, from lane kLane on, times as many lines.
template <int kLane, class S, int kRows, int kVectors>
FARSPAN_INLINE void add_group_lanes(const Ints (&own)[kRows], const ExpandedGroup<S>* weights, int word,
                                    typename S::Dot::Sums (&sums)[kRows][kVectors]) {
  FARSPAN_UNROLL
  for (int i = 0; i < kVectors * kRows; ++i) {
    auto& sum = sums[i % kRows][i / kRows];
    sum =
        S::Dot::template accumulate_lane<kLane>(sum, own[i % kRows], weights[i / kRows].lines[word + kLane]);
  }
  if constexpr (kLane + 1 < kLanes) add_group_lanes<kLane + 1>(own, weights, word, sums);
}

// Adds the products of one group, which begins at `unit`, to the totals of kRows rows by kVectors.
template <class S, int kRows, int kVectors, bool kMins = S::kMins>
FARSPAN_INLINE void add_group(const LeftSlice<S::Dot::kUnitWords>* left, int64_t unit,
                              const ExpandedGroup<S>* weights, Floats (*totals)[kVectors]) {
  using Dot = typename S::Dot;
  typename Dot::Sums sums[kRows][kVectors];
  FARSPAN_UNROLL
  for (int i = 0; i < kRows * kVectors; ++i)
    sums[i / kVectors][i % kVectors] = Dot::start(left[i / kVectors].offsets[unit]);
  if constexpr (kMultipliesByLane) {
    FARSPAN_UNROLL
    for (int word = 0; word < S::kGroupWords; word += kLanes) {
      Ints own[kRows];
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r) own[r] = load<Ints>(&left[r].word(unit, word));
      add_group_lanes<0>(own, weights, word, sums);
    }
  } else {
    FARSPAN_UNROLL
    for (int word = 0; word < S::kGroupWords; ++word) {
      Ints right[kVectors];
      FARSPAN_UNROLL
      for (int v = 0; v < kVectors; ++v)
        right[v] = kVectors > 1 ? in_register(weights[v].lines[word]) : weights[v].lines[word];
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int32_t& own = left[r].word(unit, word);
        if constexpr (kVectors == 1 && Dot::kSumsAreFloats) {
          sums[r][0] = add_word_products(sums[r][0], own, right[0]);  // AVX-512 broadcasts from memory
        } else {
          FARSPAN_UNROLL
          for (int v = 0; v < kVectors; ++v)
            sums[r][v] = in_register(Dot::accumulate(sums[r][v], own + Ints{}, right[v]));
        }
      }
    }
  }
  Floats products[kRows][kVectors];
  FARSPAN_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    GroupScales scales;
    scales.scale = in_register(weights[v].scales.scale);
    if constexpr (Dot::kSumsAreFloats) scales.rounder = in_register(weights[v].scales.rounder);
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      // Arm's multiply-add overwrites what it adds.
      if constexpr (kMultipliesByLane && Dot::kSumsAreFloats && kVectors > 1) {
        if (r > 0) scales.rounder = load_again(weights[v].scales.rounder);
      }
      products[r][v] = in_register(Dot::times(sums[r][v], scales));
    }
  }
  Floats mins[kVectors];
  FARSPAN_UNROLL
  for (int v = 0; v < kVectors && kMins; ++v) mins[v] = in_register(weights[v].scales.min);
  FARSPAN_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Floats scale = in_register(splat(left[r].scales[unit]));
    const Floats sum = kMins ? in_register(splat(left[r].sums[unit])) : Floats{};
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      Floats total = fused(products[r][v], scale, totals[r][v]);
      if constexpr (kMins) total = fused(mins[v], sum, total);
      totals[r][v] = in_register(total);
    }
  }
}

// The totals of a tile's rows, while it goes through groups.
template <class S, int kRows>
struct TileTotals {
  static constexpr bool kHolds = S::Dot::kHoldsTotals;
  Floats (*own)[kTileVectors];
  Floats held[kHolds ? kRows : 1][kTileVectors];

  FARSPAN_INLINE explicit TileTotals(Floats (*totals)[kTileVectors]) : own(totals) {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kTileVectors && kHolds; ++i)
      held[i / kTileVectors][i % kTileVectors] = own[i / kTileVectors][i % kTileVectors];
  }
  template <bool kMins>
  FARSPAN_INLINE void add(const LeftSlice<S::Dot::kUnitWords>* left, int64_t unit,
                          const ExpandedGroup<S>* weights) {
    if constexpr (!kHolds && kRows > 1) {
      auto* totals = own;
      asm("" : "+r"(totals));  // or GCC keeps them in registers that the sums need
      own = totals;
    }
    add_group<S, kRows, kTileVectors, kMins>(left, unit, weights, kHolds ? held : own);
  }
  FARSPAN_INLINE void finish() const {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kTileVectors && kHolds; ++i)
      own[i / kTileVectors][i % kTileVectors] = held[i / kTileVectors][i % kTileVectors];
  }
};

// Multiplies by the factor, adds the bias and writes the output. `totals` is [rows, width], for the weights'
// rows from `column` on.
__attribute__((noinline)) inline void store_block_totals(const BlockRows& weights,
                                                         const PanelProduct& product, int64_t row,
                                                         int64_t rows, int64_t column, int64_t width,
                                                         const Floats* vectors) {
  const int64_t count = std::min(width, product.columns - column);
  const int64_t stride = product.out_stride;
  const float* bias = product.bias;
  const bool adds = product.add;
  const float factor = weights.factor;
  const int32_t* places = weights.places;
  const auto* totals = reinterpret_cast<const float*>(vectors);
  float* out = product.out + (row - product.first_row) * stride;
  for (; rows > 0; --rows, totals += width, out += stride) {
    if (places == nullptr) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Floats sum = load(totals + i) * factor;
        if (bias != nullptr) sum += load_within(bias + column, i, count);
        if (adds) sum += load_within(out + column, i, count);
        store_within(out + column, i, count, sum);
      }
      continue;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int32_t place = places[column + i];
      float sum = totals[i] * factor;
      if (bias != nullptr) sum += bias[place];
      out[place] = adds ? sum + out[place] : sum;
    }
  }
}

// Some left rows times one expanded slice of kTileColumns rows of weights.
template <class S>
struct BlockTiles {
  using Dot = typename S::Dot;
  using Left = LeftSlice<Dot::kUnitWords>;
  using Totals = Floats[kTileVectors];

  const BlockRows& weights;
  const PanelProduct& product;
  int64_t column;
  int64_t first_row;  // the product's row that totals[0] holds
  Totals* totals;
  RangePrefetcher next;
  int64_t slice = 0;
  ExpandedGroup<S> groups[S::kGroups][kTileVectors];

  FARSPAN_INLINE BlockTiles(const BlockRows& of, const PanelProduct& whole, int64_t first_column, int64_t row,
                            Totals* sums, RangePrefetcher ahead)
      : weights(of), product(whole), column(first_column), first_row(row), totals(sums), next(ahead) {}

  // Multiplies rows [row, end) in tiles of kRows, and what is left of them in smaller ones.
  template <int kRows = Dot::kRows>
  __attribute__((noinline)) void multiply(int64_t row, int64_t end) {
    const int64_t rest = product.inputs - slice * kSliceColumns;
    const int64_t units = std::min(rest, kSliceColumns) / kUnitChannels;
    const int64_t slot = slice * product.left.rows;
    RangePrefetcher prefetcher = next;
    for (; row + kRows <= end; row += kRows) {
      if (rest <= kSliceColumns)
        prefetch_output<kRows, kTileStrips>(product, row,
                                            weights.places != nullptr ? weights.places[column] : column);
      add_groups<kRows>(Left::at(product.left.words, slot + row), units, totals + (row - first_row),
                        prefetcher);
      if constexpr (S::kRefines) {
        FARSPAN_UNROLL
        for (int r = 0; r < kRows; ++r) {
          if (product.left.refined[slot + row + r] != 0)
            add_residuals(slot + row + r, totals[row + r - first_row]);
        }
      }
      if (rest <= kSliceColumns)
        store_block_totals(weights, product, row, kRows, column, kTileColumns, totals[row - first_row]);
    }
    next = prefetcher;
    if constexpr (kRows > 1) {
      if (row < end) multiply<kRows - 1>(row, end);
    }
  }

  template <int kRows>
  FARSPAN_INLINE void add_groups(const Left* left, int64_t units, Totals* own,
                                 RangePrefetcher& prefetcher) const {
    constexpr int kAheadLines = ceil_div(kRows * sizeof(Left) / kLineBytes, S::kGroups);
    const auto* ahead = reinterpret_cast<const std::byte*>(left + kRows);
    TileTotals<S, kRows> tile(own);
    const auto* group = groups;
    // Few rows need their next weights so fast that the prefetches must be spread among the products.
    const bool streams = prefetcher.pace * kRows * S::kGroups > kLineBytes;
    if (!streams) prefetcher.advance(kRows * units / S::kGroupUnits);
#pragma GCC unroll 1
    for (int64_t unit = 0; unit < units; unit += S::kGroupUnits, ++group) {
      if (streams) prefetcher.advance(kRows);
      FARSPAN_UNROLL
      for (int i = 0; i < kAheadLines; ++i) __builtin_prefetch(ahead + i * kLineBytes);
      ahead += kAheadLines * kLineBytes;
      tile.template add<S::kMins>(left, unit, *group);
    }
    tile.finish();
  }

  __attribute__((noinline)) void add_residuals(int64_t slot, Totals& own) const {
    Totals sums = {};
    TileTotals<S, 1> tile(&sums);
    for (uint32_t units = product.left.refined[slot]; units != 0; units &= units - 1) {
      const int unit = __builtin_ctz(units);
      tile.template add<false>(Left::at(product.left.residuals, slot), unit, groups[unit / S::kGroupUnits]);
    }
    tile.finish();
    FARSPAN_UNROLL
    for (int v = 0; v < kTileVectors; ++v) own[v] += sums[v];
  }
};
