#pragma once

// The two arithmetics, and the register tile of a product, which linear layers and attention share.

// int16 products summed exactly in int32.
struct Fixed16 {
  static constexpr int kDepth = 2;
  static constexpr int kExpDegree = 4;
  using Sums = PairSums;

  // The L2 norms that runs are scaled to. By Cauchy-Schwarz their dot product fits int32, with room for the
  // rounding of 4096 channels. The right one also keeps each element in int16; on the left kPeak does.
  static constexpr float kLeftNorm = 65000;
  static constexpr float kRightNorm = 32760;
  static constexpr float kPeak = 32760;
  // Values are summed across rows, where no norm bounds them: so their peak is bounded, and the sum of the
  // probabilities that they meet in one tile.
  static constexpr float kValuePeak = 8191;
  static constexpr float kProbabilitySum = 0x1p18F - kTileKeys;

  static FARSPAN_INLINE void accumulate(Sums& sums, Ints a, Ints b) { add_pair_products(sums, a, b); }
  static FARSPAN_INLINE Floats result(const Sums& sums) { return to_floats(total(sums)); }
  // The integers nearest x * per_step, in the low halves of the lanes.
  static FARSPAN_INLINE Ints round(Floats x, Floats per_step) {
    return Ints(fused(x, per_step, splat(kRounder)));
  }
};

struct Float32 {
  static constexpr int kDepth = 1;
  static constexpr int kExpDegree = 6;
  using Sums = Floats;

  static FARSPAN_INLINE void accumulate(Sums& sums, Ints a, Ints b) {
    sums = fused(Floats(a), Floats(b), sums);
  }
  static FARSPAN_INLINE Floats result(const Sums& sums) { return sums; }
};

template <class A>
constexpr bool kRounds = A::kDepth > 1;

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileStrips = kTileColumns / kStripColumns;

// The sums of kRows rows by kTileColumns columns.
template <class A, int kRows>
struct Tile {
  typename A::Sums sums[kRows][kTileVectors];

  FARSPAN_INLINE Tile() {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kTileVectors; ++i)
      sums[i / kTileVectors][i % kTileVectors] = typename A::Sums{};
  }

  static FARSPAN_INLINE const Word* vector_in(const Word* const (&strips)[kTileStrips], int vector) {
    return strips[vector * kLanes / kStripColumns] + vector * kLanes % kStripColumns;
  }

  // Adds words [0, words) of the left rows times as many lines of the strips. With each line that it reads it
  // prefetches the one `ahead` bytes on, which need not exist.
  FARSPAN_INLINE void add(const Word* left, int64_t left_stride, const Word* const (&strips)[kTileStrips],
                          int64_t words, intptr_t ahead) {
    for (int64_t word = 0; word < words; ++word) {
      Ints right[kTileVectors];
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        right[v] = load<Ints>(vector_in(strips, v) + word * kStripColumns);
      FARSPAN_UNROLL
      for (int s = 0; s < kTileStrips; ++s) {
        __builtin_prefetch(reinterpret_cast<const char*>(strips[s] + word * kStripColumns) + ahead);
      }
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints broadcast = load<int32_t>(left + r * left_stride + word) + Ints{};
        FARSPAN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) A::accumulate(sums[r][v], broadcast, right[v]);
      }
    }
  }
};

// Calls kernel.run<n>(first row) on runs of n <= kTileRows rows that cover [begin, end).
template <int kRows = kTileRows, class Kernel>
FARSPAN_INLINE void for_each_row_tile(const Kernel& kernel, int64_t begin, int64_t end) {
  for (; begin + kRows <= end; begin += kRows) kernel.template run<kRows>(begin);
  if constexpr (kRows > 1) {
    if (begin < end) for_each_row_tile<kRows - 1>(kernel, begin, end);
  }
}
