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

  static FARSPAN_INLINE Sums accumulate(Sums sums, Ints a, Ints b) { return add_pair_products(sums, a, b); }
  static FARSPAN_INLINE Floats result(Sums sums) { return to_floats(total(sums)); }
  // The integers nearest x * per_step, in the low halves of the lanes.
  static FARSPAN_INLINE Ints round(Floats x, Floats per_step) {
    return Ints(fused(x, per_step, splat(kRounder)));
  }
};

struct Float32 {
  static constexpr int kDepth = 1;
  static constexpr int kExpDegree = 6;
  using Sums = Floats;

  static FARSPAN_INLINE Sums accumulate(Sums sums, Ints a, Ints b) {
    return fused(Floats(a), Floats(b), sums);
  }
  static FARSPAN_INLINE Floats result(Sums sums) { return sums; }
};

template <class A>
constexpr bool kRounds = A::kDepth > 1;

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileStrips = kTileColumns / kStripColumns;

// Brings in the memory that is needed next, in order, at a pace that spreads it over the present work. It
// may run past what exists.
struct Prefetcher {
  uintptr_t address = 0;
  uintptr_t pace = 0;  // bytes for each line that a product reads

  // Keeps up with a product that goes over its right operand once for every kTileRows of `rows`.
  static FARSPAN_INLINE Prefetcher for_rows(int64_t rows, const void* start = nullptr) {
    return {reinterpret_cast<uintptr_t>(start),
            static_cast<uintptr_t>(ceil_div(kLineBytes, ceil_div(rows, kTileRows)))};
  }
  // Whether the product reads each line just once, so that memory sets its speed.
  FARSPAN_INLINE bool is_streaming() const { return pace == kLineBytes; }
  FARSPAN_INLINE bool is_idle() const { return pace == 0; }
  // For one word of a product. Lines go to the second-level cache, since the first holds operands that are
  // read again. A stream is a little faster through the first.
  template <bool kStreaming = false>
  FARSPAN_INLINE void advance() {
    FARSPAN_UNROLL
    for (int line = 0; line < kTileStrips; ++line, address += pace) {
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, kStreaming ? 3 : 2);
    }
  }
};

struct NoPrefetcher {
  static constexpr bool is_streaming() { return false; }
  static constexpr bool is_idle() { return false; }
  template <bool kStreaming>
  FARSPAN_INLINE void advance() {}
};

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

  // Adds words [0, words) of the left rows times as many lines of the strips.
  template <class Ahead>
  FARSPAN_INLINE void add(const Word* left, int64_t left_stride, const Word* const (&strips)[kTileStrips],
                          int64_t words, Ahead& prefetcher) {
    if (kRows < kTileRows && prefetcher.is_streaming()) {
      add_words<true>(left, left_stride, strips, words, prefetcher);
    } else if (kRows == kTileRows && prefetcher.is_idle()) {
      NoPrefetcher none;
      add_words<false>(left, left_stride, strips, words, none);
    } else {
      add_words<false>(left, left_stride, strips, words, prefetcher);
    }
  }

  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_words(const Word* left, int64_t left_stride,
                                const Word* const (&strips)[kTileStrips], int64_t words, Ahead& prefetcher) {
#pragma GCC unroll 1
    for (int64_t word = 0; word < words; ++word) {
      Ints right[kTileVectors];
      FARSPAN_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        right[v] = load<Ints>(vector_in(strips, v) + word * kStripColumns);
      prefetcher.template advance<kStreaming>();
      FARSPAN_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Ints broadcast = load<int32_t>(left + r * left_stride + word) + Ints{};
        FARSPAN_UNROLL
        for (int v = 0; v < kTileVectors; ++v) sums[r][v] = A::accumulate(sums[r][v], broadcast, right[v]);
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
