#pragma once

// The tiles of I8MM, whose instructions multiply 8 bytes of two columns by 8 bytes of two rows. The right
// operand's columns are paired once for many rows, and the left rows in registers. All sums are exact, so the
// bits are those of the tiles that multiply by lane.

FARSPAN_INLINE Ints zip_low(Ints a, Ints b) { return vzip1q_s32(a, b); }
FARSPAN_INLINE Ints zip_high(Ints a, Ints b) { return vzip2q_s32(a, b); }
template <class Vector>
FARSPAN_INLINE Vector join_low(Vector a, Vector b) {
  return Vector(vzip1q_s64(int64x2_t(a), int64x2_t(b)));
}
template <class Vector>
FARSPAN_INLINE Vector join_high(Vector a, Vector b) {
  return Vector(vzip2q_s64(int64x2_t(a), int64x2_t(b)));
}

// Returns the square of the two halves of a times those of b, row by row, plus `sums`.
template <bool kSignedA = true, bool kSignedB = true>
FARSPAN_INLINE Ints add_square(Ints sums, Ints a, Ints b) {
  static_assert(kSignedB || !kSignedA);
#define FARSPAN_MMLA(name) \
  asm volatile(".arch_extension i8mm\n\t" name " %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b))
  if constexpr (kSignedA) {
    FARSPAN_MMLA("smmla");
  } else if constexpr (kSignedB) {
    FARSPAN_MMLA("usmmla");
  } else {
    FARSPAN_MMLA("ummla");
  }
#undef FARSPAN_MMLA
  return sums;
}

// Returns a square with a value for each row.
FARSPAN_INLINE Floats by_row(float first, float second) {
  const Ints both = zip_low(Ints(Floats{first}), Ints(Floats{second}));
  return in_register(Floats(zip_low(both, both)));
}
// With the intrinsic, GCC copies the totals to other registers and back.
FARSPAN_INLINE Floats pinned_fused(Floats a, Floats b, Floats c) {
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(c) : "w"(a), "w"(b));
  return c;
}

// A vector for each two rows by two columns of a tile. An odd last row is paired with itself.
template <int kRows, class Vector = Ints>
struct Squares {
  static constexpr int kPairs = (kRows + 1) / 2;
  static constexpr int kAcross = 2 * kTileVectors;
  static constexpr int second_row(int pair) { return 2 * pair + 1 < kRows ? 2 * pair + 1 : 2 * pair; }

  Vector at[kPairs][kAcross];

  template <bool kBiased>
  FARSPAN_INLINE void clear() {
    FARSPAN_UNROLL
    for (int i = 0; i < kPairs * kAcross; ++i)
      at[i / kAcross][i % kAcross] = kBiased ? biased_zeros() : Ints{};
  }
  FARSPAN_INLINE void zip(const Vector (*rows)[kTileVectors]) {
    FARSPAN_UNROLL
    for (int i = 0; i < kPairs * kAcross; ++i) {
      const auto first = rows[i / kAcross * 2][i % kAcross / 2];
      const auto second = rows[second_row(i / kAcross)][i % kAcross / 2];
      at[i / kAcross][i % kAcross] = i % 2 == 0 ? join_low(first, second) : join_high(first, second);
    }
  }
  FARSPAN_INLINE void unzip(Vector (*rows)[kTileVectors]) const {
    FARSPAN_UNROLL
    for (int i = 0; i < kRows * kTileVectors; ++i) {
      const int r = i % kRows;
      const Vector* two = at[r / 2] + i / kRows * 2;
      rows[r][i / kRows] = in_register(r % 2 == 0 ? join_low(two[0], two[1]) : join_high(two[0], two[1]));
    }
  }

  // Adds products with two lines, which hold all the pairs of a strip's columns. Only an instruction's first
  // operand may be unsigned beside a signed one, so with such columns the squares are taken as transposed.
  template <bool kSignedRows = true, bool kSignedColumns = true>
  FARSPAN_INLINE void add(const Ints (&rows)[kPairs], const Word* lines) {
    FARSPAN_UNROLL
    for (int i = 0; i < kPairs * kAcross; ++i) {
      Ints& sums = at[i % kPairs][i / kPairs];
      const auto columns = load<Ints>(lines + i / kPairs * kLanes);
      if constexpr (kSignedRows && !kSignedColumns) {
        sums = add_square<false, true>(sums, columns, rows[i % kPairs]);
      } else {
        sums = add_square<kSignedRows, kSignedColumns>(sums, rows[i % kPairs], columns);
      }
    }
  }
  // Reorders each square's bytes. An index of 16 gives zero.
  FARSPAN_INLINE void shuffle(uint8x16_t indices) {
    FARSPAN_UNROLL
    for (int i = 0; i < kPairs * kAcross; ++i) {
      Ints& sums = at[i / kAcross][i % kAcross];
      sums = in_register(Ints(vqtbl1q_u8(uint8x16_t(sums), indices)));
    }
  }
};

// Bytes, of which each two lines are zipped and made signed.
struct Paired8 : Signed8 {};

template <class A>
struct StripExpander<A, Paired8> {
  static constexpr uint32_t kSigns = A::kGeometry.left_offsets ? 0x80808080U : 0;
  Word* out;

  FARSPAN_INLINE void add(const Word* stored, int64_t words) {
    for (int64_t word = 0; word < words; word += 2, stored += 2 * kStripColumns) {
      FARSPAN_UNROLL
      for (int column = 0; column < kStripColumns; column += kLanes, out += 2 * kLanes) {
        const auto first = Ints(load<Bits>(stored + column) ^ kSigns);
        const auto second = Ints(load<Bits>(stored + kStripColumns + column) ^ kSigns);
        store(out, zip_low(first, second));
        store(out + kLanes, zip_high(first, second));
      }
    }
  }
};

template <>
struct LaneProducts<Paired8> {
  // This is called once, with all the words.
  template <bool kStreaming, int kRows, class Ahead>
  static FARSPAN_INLINE void add(Ints (&sums)[kRows][kTileVectors], const Word* left, int64_t left_stride,
                                 const Word* const (&strips)[1], int64_t words, Ahead& prefetcher) {
    Squares<kRows> squares;
    squares.template clear<true>();
    const Word* lines = strips[0];
#pragma GCC unroll 1
    for (; words > 0; words -= kChunkWords) {
      ++left;  // past the offset
      advance_lines<kChunkWords, 1, kStreaming>(prefetcher);
      FARSPAN_UNROLL
      for (int word = 0; word < kChunkWords;
           word += kLanes, left += kLanes, lines += kLanes * kStripColumns) {
        Ints rows[2][squares.kPairs];
        FARSPAN_UNROLL
        for (int pair = 0; pair < squares.kPairs; ++pair) {
          const auto first = load<Ints>(left + 2 * pair * left_stride);
          const auto second = load<Ints>(left + squares.second_row(pair) * left_stride);
          rows[0][pair] = in_register(join_low(first, second));
          rows[1][pair] = in_register(join_high(first, second));
        }
        squares.add(rows[0], lines);
        squares.add(rows[1], lines + 2 * kStripColumns);
      }
    }
    squares.unzip(sums);
  }
};

// Unsigned weights times an int8 cache's values. The totals stay in squares, so four rows take half the
// registers.
template <>
struct LaneValues<Paired8> {
  static constexpr int kRowsAtOnce = 4;
  static constexpr int kSteps = ValueStrip::kGroupBlocks * ValueStrip::kBlockWords / 2;

  const ValueStrip& strip;
  const Word* paired;  // from the first group on

  static void sum(RowBlock<ByteValues>& row_block, int64_t channel) {
    if (row_block.rows <= kTileRows) return LaneValues<Signed8>::sum(row_block, channel);
    const ValueStrip strip{row_block, channel};
    alignas(kLineBytes) Word paired[kTileBlocks * ValueStrip::kBlockWords * kStripColumns];
    StripExpander<ByteValues, Paired8> expander{paired};
    for (int block = strip.first_group * ValueStrip::kGroupBlocks;
         block < strip.end_group * ValueStrip::kGroupBlocks; ++block)
      expander.add(strip.lines(block), ValueStrip::kBlockWords);
    for_each_row_tile<kRowsAtOnce>(LaneValues{strip, paired}, 0, row_block.rows);
  }

  template <int kRows>
  __attribute__((noinline)) void run(int64_t row) const {
    const ValueStrip own = strip;
    own.prefetcher().leap<1>((own.end_group - own.first_group) * 2 * kSteps);
    Squares<kRows, Floats> totals{};
    const Word* lines = paired;
#pragma GCC unroll 1
    for (int group = own.first_group; group < own.end_group; ++group, lines += 2 * kSteps * kStripColumns) {
      const int first = group * ValueStrip::kGroupBlocks;
      Ints rows[kSteps][totals.kPairs];
      Floats factors[totals.kPairs];
      FARSPAN_UNROLL
      for (int pair = 0; pair < totals.kPairs; ++pair) {
        const int64_t two[] = {row + 2 * pair, row + totals.second_row(pair)};
        FARSPAN_UNROLL
        for (int block = 0; block < ValueStrip::kGroupBlocks; ++block) {
          const Ints words[] = {own.weights(two[0], first + block), own.weights(two[1], first + block)};
          rows[2 * block][pair] = in_register(join_low(words[0], words[1]));
          rows[2 * block + 1][pair] = in_register(join_high(words[0], words[1]));
        }
        factors[pair] =
            by_row(own.row_block.block_units[two[0]][first], own.row_block.block_units[two[1]][first]);
      }
      FARSPAN_UNROLL
      for (int i = 0; i < totals.kAcross; ++i) {
        Ints sums[totals.kPairs];
        FARSPAN_UNROLL
        for (Ints& sum : sums) sum = biased_zeros();
        FARSPAN_UNROLL
        for (int j = 0; j < kSteps * totals.kPairs; ++j) {
          const int step = j / totals.kPairs;
          const int pair = j % totals.kPairs;
          sums[pair] = add_square<false>(sums[pair], rows[step][pair],
                                         load<Ints>(lines + 2 * step * kStripColumns + i * kLanes));
        }
        FARSPAN_UNROLL
        for (int pair = 0; pair < totals.kPairs; ++pair)
          totals.at[pair][i] = pinned_fused(from_biased(sums[pair]), factors[pair], totals.at[pair][i]);
      }
    }
    Floats by_rows[kRows][kTileVectors];
    totals.unzip(by_rows);
    add_to_state(own.row_block, by_rows, row, own.channel);
  }
};

// int16 as 256 times a signed byte plus an unsigned one, in four products of bytes. A Neoverse V2 takes 128
// such products a cycle, and only 8 of int16. Each four lines become two of high bytes and two of low ones.
struct Split16 : Fixed16 {
  static constexpr bool kArranged = true;
  static constexpr int kStepWords = 4;
  static constexpr int kLoopWords = 2 * kStepWords;
};

template <class A>
struct StripExpander<A, Split16> {
  Word* out;

  // Zeros follow, up to a multiple of kLoopWords.
  FARSPAN_INLINE void add(const Word* stored, int64_t words) {
    for (const int64_t end = words - round_up(words, Split16::kLoopWords); words > end;
         words -= Split16::kStepWords) {
      FARSPAN_UNROLL
      for (int column = 0; column < kStripColumns; column += kLanes, out += 2 * kLanes) {
        Ints lines[Split16::kStepWords] = {};
        FARSPAN_UNROLL
        for (int i = 0; i < Split16::kStepWords; ++i) {
          if (i / A::kBundle * A::kBundle < words)
            lines[i] = Ints(Bundle<A>(stored + i / A::kBundle * A::kStored * kStripColumns + column)
                                .lines[i % A::kBundle]);
        }
        Bits columns[kLanes];
        transpose_quads(lines, columns);
        FARSPAN_UNROLL
        for (int i = 0; i < kLanes; i += 2) {
          Word* high = out + i / 2 * kLanes;
          store(high, vuzp2q_u8(uint8x16_t(columns[i]), uint8x16_t(columns[i + 1])));
          store(high + 2 * kStripColumns, vuzp1q_u8(uint8x16_t(columns[i]), uint8x16_t(columns[i + 1])));
        }
      }
      stored += Split16::kStepWords / A::kBundle * A::kStored * kStripColumns;
      out += 2 * kStripColumns;
    }
  }
};

template <>
struct LaneProducts<Split16> {
  // This is called once, with all the words, of which there are some. One set of sums takes the four products
  // in turn, from the highest down, and may wrap on the way.
  template <bool kStreaming, int kRows, class Ahead>
  static FARSPAN_INLINE void add(Ints (&sums)[kRows][kTileVectors], const Word* left, int64_t left_stride,
                                 const Word* const (&strips)[1], int64_t words, Ahead& prefetcher) {
    Squares<kRows> squares;
    squares.template clear<false>();
    add_bytes<true, true, kStreaming>(squares, left, left_stride, strips[0], words, prefetcher);
    squares.shuffle(
        uint8x16_t{16, 0, 1, 2, 16, 8, 9, 10, 16, 4, 5, 6, 16, 12, 13, 14});  // times 256, transposed
    add_bytes<true, false, kStreaming>(squares, left, left_stride, strips[0], words, prefetcher);
    squares.shuffle(uint8x16_t{0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15});  // transposed back
    add_bytes<false, true, kStreaming>(squares, left, left_stride, strips[0], words, prefetcher);
    squares.shuffle(uint8x16_t{16, 0, 1, 2, 16, 4, 5, 6, 16, 8, 9, 10, 16, 12, 13, 14});  // times 256
    add_bytes<false, false, kStreaming>(squares, left, left_stride, strips[0], words, prefetcher);
    squares.unzip(sums);
  }

 private:
  template <bool kHighLeft, bool kHighRight, bool kStreaming, int kRows, class Ahead>
  static FARSPAN_INLINE void add_bytes(Squares<kRows>& squares, const Word* left, int64_t left_stride,
                                       const Word* lines, int64_t words, Ahead& prefetcher) {
    if constexpr (!kHighRight) lines += 2 * kStripColumns;
    // The front end bounds this loop, so all rows share one offset, which counts up to zero.
    const int64_t length = round_up(words, Split16::kLoopWords);
    const std::byte* ends[kRows];
    FARSPAN_UNROLL
    for (int r = 0; r < kRows; ++r)
      ends[r] = opaque(reinterpret_cast<const std::byte*>(left + r * left_stride + length));
    int64_t offset = -length * int64_t{sizeof(Word)};
#pragma GCC unroll 1
    do {
      advance_lines<Split16::kLoopWords / 4, 1, kStreaming>(prefetcher);
      FARSPAN_UNROLL
      for (int word = 0; word < Split16::kLoopWords; word += Split16::kStepWords, offset += sizeof(Ints)) {
        offset = opaque(offset);
        Ints rows[Squares<kRows>::kPairs];
        FARSPAN_UNROLL
        for (int pair = 0; pair < squares.kPairs; ++pair) {
          const auto first = load<uint8x16_t>(ends[2 * pair] + offset);
          const auto second = load<uint8x16_t>(ends[squares.second_row(pair)] + offset);
          rows[pair] = in_register(Ints(kHighLeft ? vuzp2q_u8(first, second) : vuzp1q_u8(first, second)));
        }
        squares.template add<kHighLeft, kHighRight>(rows, lines + word * kStripColumns);
      }
      lines += Split16::kLoopWords * kStripColumns;
    } while (offset != 0);
  }

  template <class Scalar>
  static FARSPAN_INLINE Scalar opaque(Scalar x) {
    asm("" : "+r"(x));
    return x;
  }
};

// For blocks. The totals stay in squares too, so four rows take half the registers.
struct PairedDot : ByteDot {
  static constexpr int kRows = 4;
};

template <int kGroup, bool kMins>
using PairedShape = BlockShape<PairedDot, kGroup, kMins>;

// Signed codes, of which each two lines are zipped. The scales are those of two squares.
template <int kGroup, bool kMins>
struct ExpandedGroup<PairedShape<kGroup, kMins>> {
  Ints lines[kGroup / 8][2];
  GroupScales scales[2];

  static FARSPAN_INLINE Floats twice(Floats x, int half) {
    return half == 0 ? join_low(x, x) : join_high(x, x);
  }

  template <int kZero>
  FARSPAN_INLINE void set(const Bits (&codes)[kGroup / 4], Floats scale, Floats min) {
    FARSPAN_UNROLL
    for (int i = 0; i < kGroup / 8; ++i) {
      const auto first = Ints(uint8x16_t(codes[2 * i]) - uint8_t{kZero});
      const auto second = Ints(uint8x16_t(codes[2 * i + 1]) - uint8_t{kZero});
      lines[i][0] = zip_low(first, second);
      lines[i][1] = zip_high(first, second);
    }
    FARSPAN_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales[i].scale = twice(scale, i);
      scales[i].rounder = scales[i].scale * -kRounder;
      if constexpr (kMins) scales[i].min = twice(min, i);
    }
  }
};

template <int kGroup, bool kHasMins, int kRows>
struct TileTotals<PairedShape<kGroup, kHasMins>, kRows> {
  using Left = LeftSlice<PairedDot::kUnitWords>;
  static constexpr int kPairs = Squares<kRows>::kPairs;
  static constexpr int kSteps = kGroup / 8;

  Floats (*own)[kTileVectors];
  Squares<kRows, Floats> totals;

  FARSPAN_INLINE explicit TileTotals(Floats (*rows)[kTileVectors]) : own(rows) { totals.zip(own); }
  FARSPAN_INLINE void finish() const { totals.unzip(own); }

  template <bool kMins>
  FARSPAN_INLINE void add(const Left* left, int64_t unit,
                          const ExpandedGroup<PairedShape<kGroup, kHasMins>>* weights) {
    Ints rows[kSteps][kPairs];
    Floats factors[kPairs];
    FARSPAN_UNROLL
    for (int pair = 0; pair < kPairs; ++pair) {
      const Left& first = left[2 * pair];
      const Left& second = left[totals.second_row(pair)];
      FARSPAN_UNROLL
      for (int step = 0; step < kSteps; step += 2) {
        const Ints words[] = {load<Ints>(&first.word(unit, 2 * step)),
                              load<Ints>(&second.word(unit, 2 * step))};
        rows[step][pair] = in_register(join_low(words[0], words[1]));
        rows[step + 1][pair] = in_register(join_high(words[0], words[1]));
      }
      factors[pair] = by_row(first.scales[unit], second.scales[unit]);
    }
    FARSPAN_UNROLL
    for (int i = 0; i < totals.kAcross; ++i) {
      Ints sums[kPairs];
      FARSPAN_UNROLL
      for (Ints& sum : sums) sum = biased_zeros();
      FARSPAN_UNROLL
      for (int j = 0; j < kSteps * kPairs; ++j)
        sums[j % kPairs] = add_square(sums[j % kPairs], rows[j / kPairs][j % kPairs],
                                      weights[i / 2].lines[j / kPairs][i % 2]);
      const GroupScales& scales = weights[i / 2].scales[i % 2];
      FARSPAN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair) {
        const Floats product = pinned_fused(Floats(sums[pair]), scales.scale, load_again(scales.rounder));
        totals.at[pair][i] = pinned_fused(product, factors[pair], totals.at[pair][i]);
      }
    }
    if constexpr (kMins) {
      FARSPAN_UNROLL
      for (int pair = 0; pair < kPairs; ++pair)
        factors[pair] = by_row(left[2 * pair].sums[unit], left[totals.second_row(pair)].sums[unit]);
      FARSPAN_UNROLL
      for (int j = 0; j < totals.kAcross * kPairs; ++j) {
        const int i = j / kPairs;
        const int pair = j % kPairs;
        totals.at[pair][i] =
            pinned_fused(weights[i / 2].scales[i % 2].min, factors[pair], totals.at[pair][i]);
      }
    }
  }
};
