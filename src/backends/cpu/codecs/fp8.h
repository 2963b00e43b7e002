#pragma once

// An FP8 weight stands for 16 times its code, with halves rounded up. No norm is taken of a group, so the
// inputs' norm allows for the largest code throughout.
struct E4m3Weights : Fixed16 {
  static constexpr DType kType = DType::e4m3;
  static constexpr int kChannels = kE4m3Tile;
  static constexpr int kParts = 2;
  static constexpr float kLeftNorm = 24700;

  // The words are in the order in which the codes expand.
  struct Left {
    Word words[kChannels / 2];

    FARSPAN_INLINE void set(const Word* rounded) {
      FARSPAN_UNROLL
      for (int i = 0; i < kChannels / 2; i += 4)
        std::memcpy(words + i, rounded + expanded_word<E4m3Weights>(i / kLanes, i % kLanes),
                    4 * sizeof(Word));
    }
  };

  float tiles[kCodedRows][kRunGroups];  // the scales, of which only the first row is set if they are `shared`
  bool shared;

  void read(const CodedRows& rows, const std::byte* const* stored, int64_t first) {
    const int64_t count = std::min(kRunGroups, ceil_div(rows.inputs, kChannels) - first);
    shared = std::count(stored, stored + kCodedRows, stored[0]) == kCodedRows;
    for (int r = 0; r < (shared ? 1 : kCodedRows); ++r)
      widen(stored[r] + first * size_of(rows.scale_dtype), rows.scale_dtype, count, tiles[r]);
  }

  FARSPAN_INLINE Floats scales(int64_t group) const {
    const int64_t i = in_run(group);
    if (shared) [[likely]]
      return splat(tiles[0][i]) * (1.0F / 16);
    return Floats{tiles[0][i], tiles[1][i], tiles[2][i], tiles[3][i]} * (1.0F / 16);
  }

  static constexpr bool is_irregular(int64_t /*group*/) { return false; }
  static void mend(int64_t /*group*/, int /*row*/, std::byte* /*codes*/) {}

  // A code is the product of what its nibbles stand for. The low one has the mantissa and a bit of the
  // exponent, and the high one a signed power of four, whose two bytes are looked up apart. Subnormals round
  // to zero.
  static FARSPAN_INLINE void expand(int64_t /*group*/, int /*row*/, const std::byte* codes, int vector,
                                    Ints (&out)[kParts]) {
    static constexpr std::array<int8_t, 16> kSizes{32, 36, 40, 44, 48, 52,  56,  60,
                                                   64, 72, 80, 88, 96, 104, 112, 120};
    static constexpr std::array<int8_t, 16> kPowersLow{0, 2,  8,  32,  -128, 0, 0, 0,
                                                       0, -2, -8, -32, -128, 0, 0, 0};
    static constexpr std::array<int8_t, 16> kPowersHigh{0, 0,  0,  0,  0,  2,  8,  32,
                                                        0, -1, -1, -1, -1, -2, -8, -32};
    const Ints x = in_register(load<Ints>(codes + vector * sizeof(Ints)));
    const Ints sizes = look_up_bytes(kSizes, low_nibbles(x));
    const Ints low = look_up_bytes(kPowersLow, high_nibbles(x));
    const Ints high = look_up_bytes(kPowersHigh, high_nibbles(x));
    out[0] =
        multiply_fractions(zip_bytes<0>(Ints{}, sizes, kByteIndices), zip_bytes<0>(low, high, kByteIndices));
    out[1] =
        multiply_fractions(zip_bytes<1>(Ints{}, sizes, kByteIndices), zip_bytes<1>(low, high, kByteIndices));
  }

  template <int kRows>
  static FARSPAN_INLINE void multiply(int64_t group, int row, const std::byte* codes, const Left* left,
                                      PairSums (&sums)[kRows]) {
    FARSPAN_UNROLL
    for (int v = 0; v < kCodedVectors<E4m3Weights>; ++v) {
      Ints right[kParts];
      expand(group, row, codes, v, right);
      FARSPAN_UNROLL
      for (int i = 0; i < kParts * kRows; ++i) {
        const Word* words = left[i % kRows].words + (v * kParts + i / kRows) * kLanes;
        sums[i % kRows] = add_stored_pairs(sums[i % kRows], words, right[i / kRows]);
      }
    }
  }
};

template <class E = Fixed16>
constexpr MatrixCodec kFp8Matrices = coded_codec<E4m3Weights, E>(has_e4m3_nan);
