#pragma once

// The register tile of a product, which linear layers and attention share.

constexpr int kTileColumns = kTileVectors * kLanes;
constexpr int kTileStrips = kTileColumns / kStripColumns;

// Brings in the memory that is needed next, in order, at a pace that spreads it over the present work. It
// may run past what exists.
struct Prefetcher {
  uintptr_t address = 0;
  uintptr_t pace = 0;    // bytes for each line that a product reads
  uintptr_t spread = 0;  // between its streams, one for each strip of the product

  // That keeps up with a product that goes over its right operand once for every kTileRows of `rows`. Each
  // line that it reads stands for `bytes` of memory.
  static FARSPAN_INLINE uintptr_t pace_for(int64_t rows, int64_t bytes = kLineBytes) {
    return ceil_div(bytes, ceil_div(rows, kTileRows));
  }
  // Whether the product reads each line just once, so that memory sets its speed.
  FARSPAN_INLINE bool is_streaming() const { return pace == kLineBytes; }
  FARSPAN_INLINE bool is_idle() const { return pace == 0; }
  // For one line of each strip. Lines go to the second-level cache, since the first holds operands that are
  // read again. A stream is a little faster through the first.
  template <int kStrips = kTileStrips, bool kStreaming = false>
  FARSPAN_INLINE void advance() {
    FARSPAN_UNROLL
    for (int strip = 0; strip < kStrips; ++strip)
      __builtin_prefetch(reinterpret_cast<const void*>(address + strip * spread), 0, kStreaming ? 3 : 2);
    address += pace;
  }
};

// The same for blocks. It has one stream, or where memory sets the speed four that take turns.
struct BlockPrefetcher {
  static constexpr int kStreams = 4;
  uintptr_t addresses[kStreams] = {};
  uintptr_t pace = 0;

  FARSPAN_INLINE bool is_streaming() const { return pace == kLineBytes; }
  FARSPAN_INLINE bool is_idle() const { return pace == 0; }
  template <int kStrips, bool kStreaming>
  FARSPAN_INLINE void advance() {
    FARSPAN_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      __builtin_prefetch(reinterpret_cast<const void*>(addresses[0]), 0, 2);
      addresses[0] += kStreaming ? kLineBytes : pace;
      FARSPAN_UNROLL
      for (int i = 1; kStreaming && i < kStreams; ++i) std::swap(addresses[i - 1], addresses[i]);
    }
  }
};

struct NoPrefetcher {
  static constexpr bool is_streaming() { return false; }
  static constexpr bool is_idle() { return false; }
  template <int kStrips, bool kStreaming>
  FARSPAN_INLINE void advance() {}
};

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
    } else if (kRows == kTileRows && prefetcher.is_idle()) {
      NoPrefetcher none;
      add_words<false>(left, left_stride, strips, words, none);
    } else {
      add_words<false>(left, left_stride, strips, words, prefetcher);
    }
  }

  static FARSPAN_INLINE Ints broadcast(const Word* word) { return load<int32_t>(word) + Ints{}; }

  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_words(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                                int64_t words, Ahead& prefetcher) {
    if constexpr (A::kBits == 8) {
      add_runs<kStreaming>(left, left_stride, strips, words, prefetcher);
    } else if constexpr (A::kBundle > 1) {
      add_bundles<kStreaming>(left, left_stride, strips, words, prefetcher);
    } else {
#pragma GCC unroll 4
      for (int64_t word = 0; word < words; ++word) {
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

  // With VNNI, the first run's offset is that of them all.
  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_runs(const Word* left, int64_t left_stride, const Word* const (&strips)[kStrips],
                               int64_t words, Ahead& prefetcher) {
    Ints run[kRows][kVectors];
#pragma GCC unroll 1
    for (int64_t line = 0; line < words;) {
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        if (kQuadsInShorts || line == 0)
          run[i / kVectors][i % kVectors] = broadcast(left + i / kVectors * left_stride);
      }
      ++left;
#pragma GCC unroll 2
      for (int i = 0; i < kRunWords; ++i, ++line, ++left) {
        prefetcher.template advance<kStrips, kStreaming>();
        add_line<add_quad_products>(run, left, left_stride, strips, line);
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kRows * kVectors; ++i) {
        auto& sum = sums[i / kVectors][i % kVectors];
        sum = add_run(sum, run[i / kVectors][i % kVectors]);
      }
    }
  }

  template <class Sums>
  static FARSPAN_INLINE Sums add_run(Sums sum, Ints run) {
    if constexpr (kQuadsInShorts) {
      return add_pair_products(sum, run, Ints{} + 0x10001);
    } else {
      return Sums(run);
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
