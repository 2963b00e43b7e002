#pragma once

// The products of a tile where an instruction multiplies a vector by one lane of another, as on Arm. A left
// row is then loaded kLanes words at a time, and no word is broadcast.

// Prefetches for kLines lines of each strip, in as few instructions as the prefetcher allows.
template <int kLines, int kStrips, bool kStreaming, class Ahead>
FARSPAN_INLINE void advance_lines(Ahead& prefetcher) {
  if constexpr (std::is_same_v<Ahead, LeftPrefetcher>) {
    FARSPAN_UNROLL
    for (int word = 0; word < kLines * kTileRows; word += kStripColumns)
      __builtin_prefetch(prefetcher.words + word);
    prefetcher.words += kLines * prefetcher.rows;
  } else {
    FARSPAN_UNROLL
    for (int i = 0; i < kLines; ++i) prefetcher.template advance<kStrips, kStreaming>();
  }
}

// A sum under 2^22 that starts from the bits of kRounder is a float already, and only has to lose it again.
// On a Neoverse V2 that takes one vector pipe, and a conversion two.
FARSPAN_INLINE Ints biased_zeros() {
  static constexpr Floats kBiased = kRounder - Floats{};
  return Ints(load_again(kBiased));
}
FARSPAN_INLINE Floats from_biased(Ints sums) { return Floats(sums) - kRounder; }

// Bytes that are made signed once, for many rows. Their sums are biased, which allows 2048 channels.
struct Signed8 : Fixed8 {
  static constexpr bool kArranged = true;

  static FARSPAN_INLINE Floats result(Sums sums) { return from_biased(Ints(sums)); }
};

template <class A>
struct LaneProducts {
  // Adds words [0, words) of the left rows times as many lines of the strips.
  template <bool kStreaming, class Sums, int kRows, int kVectors, int kStrips, class Ahead>
  static FARSPAN_INLINE void add(Sums (&sums)[kRows][kVectors], const Word* left, int64_t left_stride,
                                 const Word* const (&strips)[kStrips], int64_t words, Ahead& prefetcher) {
    const Word* lines[kStrips];
    FARSPAN_UNROLL
    for (int s = 0; s < kStrips; ++s) lines[s] = strips[s];
    // Bytes come all at once. Both sides are signed here, so the offset before each chunk is passed over.
    if constexpr (std::is_same_v<A, Signed8>) {
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = biased_zeros();
    }
    constexpr int kStep = A::kGeometry.left_offsets ? kChunkWords : kLanes;
#pragma GCC unroll 1
    for (; words >= kStep; words -= kStep) {
      if constexpr (A::kGeometry.left_offsets) ++left;
      FARSPAN_UNROLL
      for (int word = 0; word < kStep; word += kLanes, left += kLanes)
        add_words<kLanes, kStreaming>(sums, left, left_stride, lines, prefetcher);
    }
    if constexpr (A::kGeometry.words(1) == 1) {
#pragma GCC unroll 1
      for (; words > 0; --words, ++left) add_words<1, kStreaming>(sums, left, left_stride, lines, prefetcher);
    }
  }

  template <int kWords, bool kStreaming, class Sums, int kRows, int kVectors, int kStrips, class Ahead>
  static FARSPAN_INLINE void add_words(Sums (&sums)[kRows][kVectors], const Word* left, int64_t left_stride,
                                       const Word* (&lines)[kStrips], Ahead& prefetcher) {
    constexpr int kLines = kWords / A::kBundle * A::kStored;
    advance_lines<kLines, kStrips, kStreaming>(prefetcher);
    Ints own[kRows];
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r)
      own[r] = kWords == 1 ? Ints{load<int32_t>(left + r * left_stride)} : load<Ints>(left + r * left_stride);
    add_bundles<0, kWords>(sums, own, lines);
    FARSPAN_UNROLL
    for (int s = 0; s < kStrips; ++s) lines[s] += kLines * kStripColumns;
  }

  template <int kLane, int kEnd, class Sums, int kRows, int kVectors, class Vector>
  static FARSPAN_INLINE void add_bundles(Sums (&sums)[kRows][kVectors], const Vector (&own)[kRows],
                                         const Word* const* lines) {
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const Word* stored = lines[v * kLanes / kStripColumns] + v * kLanes % kStripColumns;
      Shorts right[A::kBundle];
      FARSPAN_UNROLL
      for (int i = 0; i < A::kStored; ++i) {
        auto line = load<Vector>(stored + (kLane / A::kBundle * A::kStored + i) * kStripColumns);
        if constexpr (A::kDepth == 2) line = unzip_pairs(line);
        if constexpr (std::is_same_v<A, Fixed8>) line ^= static_cast<int32_t>(0x80808080);
        right[i] = Shorts(line);
      }
      if constexpr (A::kBundle > 1) A::expand(right);
      add_lines<kLane>(sums, v, own, right);
    }
    if constexpr (kLane + A::kBundle < kEnd) add_bundles<kLane + A::kBundle, kEnd>(sums, own, lines);
  }

  template <int kLane, class Sums, int kRows, int kVectors, class Vector>
  static FARSPAN_INLINE void add_lines(Sums (&sums)[kRows][kVectors], int v, const Vector (&own)[kRows],
                                       const Shorts (&right)[A::kBundle]) {
    const auto line = Ints(right[kLane % A::kBundle]);
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (A::kDepth == 1) sums[r][v] = add_lane_floats<kLane>(sums[r][v], own[r], line);
      if constexpr (A::kDepth == 2) sums[r][v] = add_lane_pairs<kLane>(sums[r][v], own[r], line);
      if constexpr (A::kDepth == 4) sums[r][v] = add_lane_quads<kLane>(sums[r][v], own[r], line);
    }
    if constexpr ((kLane + 1) % A::kBundle != 0) add_lines<kLane + 1>(sums, v, own, right);
  }
};
