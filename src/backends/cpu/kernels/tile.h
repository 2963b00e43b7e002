#pragma once

// The register tile of a product, which linear layers and attention share.

// The sums of kRows rows by some strips.
template <class A, int kRows, int kStrips = kTileStrips>
struct Tile {
  static constexpr int kVectors = kStrips * kStripColumns / kLanes;
  typename A::Sums sums[kRows][kVectors];

  FARSPAN_INLINE Tile() {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = typename A::Sums{};
  }

  static FARSPAN_INLINE const Word* vector_in(const Word* const (&strips)[kStrips], int vector) {
    return strips[vector * kLanes / kStripColumns] + vector * kLanes % kStripColumns;
  }

  // Adds words [0, words) of the left rows times as many lines of the strips.
  template <class Ahead>
  FARSPAN_INLINE void add(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                          int64_t words, Ahead& prefetcher) {
    if (prefetcher.is_streaming()) {
      add_words<true>(left, left_stride, strips, words, prefetcher);
    } else if (kRows == kTileRows && prefetcher.is_slow()) {
      prefetcher.template leap<kStrips>(words / A::kBundle * A::kStored);
      LeftPrefetcher next{left + kRows * left_stride, kRows};
      add_words<false>(left, left_stride, strips, words, next);
    } else {
      add_words<false>(left, left_stride, strips, words, prefetcher);
    }
  }

  static FARSPAN_INLINE Ints broadcast(const Word* word) { return load<int32_t>(word) + Ints{}; }

  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_words(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                                int64_t words, Ahead& prefetcher) {
    if constexpr (kMultipliesByLane) {
      LaneProducts<A>::template add<kStreaming>(sums, left, left_stride, strips, words, prefetcher);
    } else if constexpr (kMultipliesBytes<A> && !kQuadsInShorts) {
      add_quads<kStreaming>(left, left_stride, strips, words, prefetcher);
    } else if constexpr (kMultipliesBytes<A>) {
      add_chunks<kStreaming>(left, left_stride, strips, words, prefetcher);
    } else if constexpr (A::kBundle > 1) {
      add_bundles<kStreaming>(left, left_stride, strips, words, prefetcher);
    } else {
      // Left to unroll this itself, GCC takes the remainder first, with the sums in memory.
      int64_t word = 0;
#pragma GCC unroll 1
      for (; word + 4 <= words; word += 4) {
        FARSPAN_UNROLL
        for (int i = 0; i < 4; ++i) {
          prefetcher.template advance<kStrips, kStreaming>();
          add_line<A::accumulate>(sums, left + word + i, left_stride, strips, word + i);
        }
      }
#pragma GCC unroll 1
      for (; word < words; ++word) {
        prefetcher.template advance<kStrips, kStreaming>();
        add_line<A::accumulate>(sums, left + word, left_stride, strips, word);
      }
    }
  }

  template <auto kAccumulate, class Sums>
  static FARSPAN_INLINE void add_line(Sums (&into)[kRows][kVectors], const Word* left, int64_t left_stride,
                                      const Word* const (&strips)[kStrips], int64_t line) {
    Ints right[kVectors];
    FARSPAN_UNROLL
    for (int v = 0; v < kVectors; ++v) right[v] = load<Ints>(vector_in(strips, v) + line * kStripColumns);
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints word = broadcast(left + r * left_stride);
      FARSPAN_UNROLL
      for (int v = 0; v < kVectors; ++v) into[r][v] = kAccumulate(into[r][v], word, right[v]);
    }
  }

  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_bundles(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                                  int64_t words, Ahead& prefetcher) {
#pragma GCC unroll 1
    for (int64_t word = 0, line = 0; word < words; word += A::kBundle, line += A::kStored) {
      FARSPAN_UNROLL
      for (int i = 0; i < A::kStored; ++i) prefetcher.template advance<kStrips, kStreaming>();
      FARSPAN_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Bundle<A> right(vector_in(strips, v) + line * kStripColumns);
        FARSPAN_UNROLL
        for (int i = 0; i < A::kBundle * kRows; ++i) {
          const int r = i % kRows;
          sums[r][v] = A::accumulate(sums[r][v], broadcast(left + r * left_stride + word + i / kRows),
                                     Ints(right.lines[i / kRows]));
        }
      }
    }
  }

  // This is called once, with all the words. With VNNI, the first chunk's offset is that of them all.
  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_quads(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                                int64_t words, Ahead& prefetcher) {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i / kVectors][i % kVectors] = broadcast(left + i / kVectors * left_stride);
    for (int64_t line = 0; line < words; ++left) {
#pragma GCC unroll 1
      for (const int64_t end = line + kChunkWords; line < end; line += 2, left += 2) {
        FARSPAN_UNROLL
        for (int i = 0; i < 2; ++i) {
          prefetcher.template advance<kStrips, kStreaming>();
          add_line<add_quad_products>(sums, left + 1 + i, left_stride, strips, line + i);
        }
      }
    }
  }

  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_chunks(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                                 int64_t words, Ahead& prefetcher) {
    Ints chunk[kRows][kVectors];
#pragma GCC unroll 1
    for (int64_t line = 0; line < words;) {
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i)
        chunk[i / kVectors][i % kVectors] = broadcast(left + i / kVectors * left_stride);
      ++left;
      // In a loop, GCC keeps many rows' `chunk` in memory. Without one, it bunches the prefetches of a
      // stream.
      constexpr int kAtOnce = kStreaming ? 2 : kChunkWords;
#pragma GCC unroll 1
      for (int done = 0; done < kChunkWords; done += kAtOnce) {
        FARSPAN_UNROLL
        for (int i = 0; i < kAtOnce; ++i, ++line, ++left) {
          prefetcher.template advance<kStrips, kStreaming>();
          add_line<add_quad_products>(chunk, left, left_stride, strips, line);
        }
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        auto& sum = sums[i / kVectors][i % kVectors];
        sum = add_pair_products(sum, chunk[i / kVectors][i % kVectors], Ints{} + 0x10001);
      }
    }
  }
};

// Calls kernel.run<n>(first row) on groups of n <= kTileRows rows that cover [begin, end).
template <int kRows = kTileRows, class Kernel>
FARSPAN_INLINE void for_each_row_tile(const Kernel& kernel, int64_t begin, int64_t end) {
  for (; begin + kRows <= end; begin += kRows) kernel.template run<kRows>(begin);
  if constexpr (kRows > 1) {
    if (begin < end) for_each_row_tile<kRows - 1>(kernel, begin, end);
  }
}
