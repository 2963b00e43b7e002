#pragma once

// Winograd's inner product of 1968, for processors whose adders idle beside their multipliers:
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
// It takes one multiplication for two words. The last two terms are summed once for each row and each column,
// and lie after its last word. The factors fit int16 if the right operand fits 12 bits, and the sums wrap, so
// the results are those of Fixed16 to the bit.

struct Crossed : Fixed16 {
  static_assert(kPeak + Fixed12::kValuePeak <= std::numeric_limits<int16_t>::max());
  // The tile takes all the registers. With VNNI, the multipliers and adders are equally busy if one vector in
  // four is multiplied plainly.
  static constexpr int kRows = kLanes == 16 ? 5 : 4;
  static constexpr int kVectors = kQuadsInShorts ? kTileVectors : kTileVectors - 1;
};

template <class A>
constexpr bool kCrosses = std::is_same_v<A, Crossed>;
template <class A>
constexpr int kRowsOf = kCrosses<A> ? Crossed::kRows : kTileRows;

using Unsigned = uint32_t __attribute__((vector_size(sizeof(Ints))));

// Sums the term -a0 a1 of a left row.
struct OwnProducts {
  PairSums sums{};

  FARSPAN_INLINE void add(Ints words) {
    using Longs = uint64_t __attribute__((vector_size(sizeof(Ints))));
    sums = add_pair_products(sums, words, Ints(Longs(words) >> 32));
  }
  FARSPAN_INLINE void store_at(Word* end) const { store(end, -sum_lanes(Unsigned(total(sums)))[0]); }
};

// Writes a strip of A as E reads it, piece by piece.
template <class A, class E>
struct StripExpander {
  Word* out;
  Unsigned own[kStripColumns / kLanes] = {};

  FARSPAN_INLINE void add(const Word* stored, int64_t words) {
    for (int64_t word = 0; word < words; word += A::kBundle) {
      FARSPAN_UNROLL
      for (int lane = 0; lane < kStripColumns; lane += kLanes) {
        const Bundle<A> bundle(stored + lane);
        FARSPAN_UNROLL
        for (int i = 0; i < A::kBundle; ++i) store(out + i * kStripColumns + lane, bundle.lines[i]);
        if constexpr (kCrosses<E>) {
          PairSums products{};
          FARSPAN_UNROLL
          for (int i = 0; i < A::kBundle; i += 2)
            products = add_pair_products(products, Ints(bundle.lines[i]), Ints(bundle.lines[i + 1]));
          own[lane / kLanes] -= Unsigned(total(products));
        }
      }
      stored += A::kStored * kStripColumns;
      out += A::kBundle * kStripColumns;
    }
    if constexpr (kCrosses<E>) std::memcpy(out, own, sizeof own);
  }
};

template <int kRows>
struct Tile<Crossed, kRows> : Tile<Fixed16, kRows> {
  using Base = Tile<Fixed16, kRows>;
  using Base::broadcast;
  using Base::kVectors;
  using Base::sums;
  using Base::vector_in;

  FARSPAN_INLINE Tile() {}  // NOLINT(modernize-use-equals-default): GCC compiles that outside the target

  // This is called once, with all the words.
  template <class Ahead>
  FARSPAN_INLINE void add(const Word* left, int64_t left_stride, const Word* const (&strips)[kTileStrips],
                          int64_t words, Ahead& prefetcher) {
    if (kRows < Crossed::kRows || !prefetcher.is_slow())
      return add_words<false>(left, left_stride, strips, words, prefetcher);
    prefetcher.template leap<kTileStrips>(words);
    LeftPrefetcher next{left + kRows * left_stride, kRows};
    add_words<false>(left, left_stride, strips, words, next);
  }

  template <bool kStreaming, class Ahead>
  FARSPAN_INLINE void add_words(const Word* left, int64_t left_stride,
                                const Word* const (&strips)[kTileStrips], int64_t words, Ahead& prefetcher) {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * Crossed::kVectors; ++i) {
      const int r = i / Crossed::kVectors;
      const int v = i % Crossed::kVectors;
      sums[r][v] = Ints(Unsigned(broadcast(left + r * left_stride + words)) +
                        load<Unsigned>(vector_in(strips, v) + words * kStripColumns));
    }
    // Without VNNI the decoder is nearly as busy as the pipes, so the loop's own instructions count.
    constexpr int kLoopWords = kQuadsInShorts ? Fixed12::kBundle : 2;
#pragma GCC unroll 1
    for (int64_t word = 0; word < words; word += kLoopWords) {
      if constexpr (std::is_same_v<Ahead, LeftPrefetcher>) {
        __builtin_prefetch(prefetcher.words);
        prefetcher.words += kLoopWords * kRows;
      } else {
        FARSPAN_UNROLL
        for (int i = 0; i < kLoopWords; ++i) prefetcher.template advance<kTileStrips, false>();
      }
      FARSPAN_UNROLL
      for (int i = 0; i < kLoopWords; i += 2) add_two_lines(left + word + i, left_stride, strips, word + i);
    }
  }

  FARSPAN_INLINE void add_two_lines(const Word* left, int64_t left_stride,
                                    const Word* const (&strips)[kTileStrips], int64_t line) {
    Ints right[2][kVectors];
    FARSPAN_UNROLL
    for (int i = 0; i < 2 * kVectors; ++i)
      right[i % 2][i / 2] = load<Ints>(vector_in(strips, i / 2) + (line + i % 2) * kStripColumns);
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints first = broadcast(left + r * left_stride);
      const Ints second = broadcast(left + r * left_stride + 1);
      FARSPAN_UNROLL
      for (int v = 0; v < Crossed::kVectors; ++v) {
        sums[r][v] = add_pair_products(sums[r][v], Ints(Wrapping(first) + Wrapping(right[1][v])),
                                       Ints(Wrapping(second) + Wrapping(right[0][v])));
      }
      FARSPAN_UNROLL
      for (int v = Crossed::kVectors; v < kVectors; ++v)
        sums[r][v] =
            add_pair_products(add_pair_products(sums[r][v], first, right[0][v]), second, right[1][v]);
    }
  }
};
