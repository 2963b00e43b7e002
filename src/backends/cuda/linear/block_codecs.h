#pragma once

// Each block type, as a GPU decodes it from a tile in shared memory. formats/block_decoders.cpp defines the
// types, and says what their bytes mean. Offsets here count within a block's body or within its other bytes.

#include "backends/cuda/linear/product_args.h"

namespace farspan::cuda::codecs {

constexpr uint32_t kEachByte = 0x01010101;

// Sixteen columns of a row. A weight is scale * (value - offset) + shift. pairs[2i + h] has the float16
// values of columns 4i + h and 4i + h + 2.
struct Group {
  uint32_t pairs[8];
  uint32_t offset;  // twice in float16
  float scale;
  float shift;
};

// The number base * unit + rest, where `unit` is a power of two and `rest` is less. If those two are
// constants, the compiler sees which quotients and remainders by powers of two are constants too, or are
// equal.
struct Index {
  unsigned base;
  int unit;
  int rest;

  FARSPAN_DEVICE operator unsigned() const {
    return base * unit + rest;
  }  // NOLINT(google-explicit-constructor)
  FARSPAN_DEVICE Index operator/(int n) const {
    return n <= unit ? Index{base, unit / n, rest / n} : Index{base / (n / unit), 1, 0};
  }
  FARSPAN_DEVICE Index operator%(int n) const {
    return n <= unit ? Index{0, n, rest % n} : Index{base % (n / unit), unit, rest};
  }
};

// kAlignment divides the offset of each body.
template <int kAlignment>
struct Block {
  int body;
  int other;
  const uint32_t* book;

  FARSPAN_DEVICE uint32_t word(unsigned at) const {
    return load_shared<1>(body + static_cast<int>(at)).at[0];
  }
  // `at` is a multiple of 16.
  FARSPAN_DEVICE Words<4> sixteen(unsigned at) const {
    if constexpr (kAlignment % 16 == 0) return load_shared<4>(body + static_cast<int>(at));
    return {{word(at), word(at + 4), word(at + 8), word(at + 12)}};
  }
  FARSPAN_DEVICE uint32_t byte(unsigned at) const { return load_shared_byte(body + static_cast<int>(at)); }
  FARSPAN_DEVICE uint32_t two(unsigned at) const { return load_shared_half(body + static_cast<int>(at)); }
  FARSPAN_DEVICE uint32_t other_byte(unsigned at) const {
    return load_shared_byte(other + static_cast<int>(at));
  }
  FARSPAN_DEVICE uint32_t other_two(unsigned at) const {
    return load_shared_half(other + static_cast<int>(at));
  }
  FARSPAN_DEVICE float other_half(unsigned at) const { return half(other_two(at)); }
  // An entry of 8 bytes.
  FARSPAN_DEVICE Words<2> entry(uint32_t index) const {
    return reinterpret_cast<const Words<2>*>(book)[index];
  }

  FARSPAN_DEVICE static float half(uint32_t bits) { return unpack(Half::f16, static_cast<uint16_t>(bits)); }
};

template <class Word>
FARSPAN_DEVICE Words<4> four(Word word) {
  return {{word(0U), word(1U), word(2U), word(3U)}};
}

// `bits` bits of each byte, from bit `first` on, moved to bit `to`.
FARSPAN_DEVICE uint32_t field(uint32_t word, unsigned first, int bits, int to = 0) {
  return word >> first << to & ((1U << bits) - 1) * kEachByte << to;
}
// Each of the low four bits, or of the low four pairs of bits, gets a byte.
FARSPAN_DEVICE uint32_t spread_bits(uint32_t bits) { return (bits & 15) * 0x00204081 & kEachByte; }
FARSPAN_DEVICE uint32_t spread_pairs(uint32_t byte) {
  const uint32_t halves = (byte | byte << 12) & 0x000F000F;
  return (halves | halves << 6) & 3 * kEachByte;
}
FARSPAN_DEVICE float times(float unit, uint32_t count) {
  return unit * static_cast<float>(static_cast<int>(count));
}

// In float16, 1024 + n has n as its low bits, and 64 + n has it from bit 4 on.
FARSPAN_DEVICE Group of_bytes(const Words<4>& codes, uint32_t zero, float scale) {
  Group group{{}, (0x6400 + zero) * 0x10001, scale, 0};
  FARSPAN_UNROLL
  for (int i = 0; i < 8; ++i) group.pairs[i] = select_bytes(codes.at[i / 2], 0x64, i % 2 ? 0x4341 : 0x4240);
  return group;
}
FARSPAN_DEVICE Group of_nibbles(const Words<4>& codes, bool high, uint32_t zero, float scale) {
  Group group{{}, (high ? 0x5400 + 16 * zero : 0x6400 + zero) * 0x10001, scale, 0};
  FARSPAN_UNROLL
  for (int i = 0; i < 8; ++i) {
    const uint32_t word = codes.at[i / 2] >> i % 2 * 8;
    group.pairs[i] =
        high ? keep_and_set(word, 0x00F000F0, 0x54005400) : keep_and_set(word, 0x000F000F, 0x64006400);
  }
  return group;
}
// Codes are centred on `zero`, since then the rounding of the scale and of the minimum costs least.
FARSPAN_DEVICE Group with_min(Group group, uint32_t zero, float min) {
  group.shift = fmaf(group.scale, static_cast<float>(zero), -min);
  return group;
}

template <int kColumns, int kBytes, int kLead, int kBody>
struct Codec {
  static FARSPAN_CONSTEXPR BlockShape shape() { return {kColumns, kBytes, kLead, kBody}; }
  using B = Block<kBody>;
  static constexpr bool kHasMin = false;
  static constexpr bool kHasOffset = true;
  // At least so many adjacent groups have the same scale and shift.
  static constexpr int kGroupsOfAScale = kColumns < 256 ? kColumns / 16 : 1;
  // No value less its offset reaches twice this.
  static constexpr float kTop = 128;
  // What the values must be multiplied by.
  static constexpr float kFactor = 1;
};

// Q4_0, Q4_1, Q5_0 and Q5_1.
template <int kBits, bool kWithMin, int kLead = (kWithMin ? 4 : 2) + (kBits == 5 ? 4 : 0)>
struct Legacy : Codec<32, kLead + 16, kLead, 16> {
  static constexpr bool kHasMin = kWithMin;
  FARSPAN_DEVICE static Group decode(const Block<16>& b, Index g) {
    constexpr uint32_t kZero = 1 << (kBits - 1);
    const Words<4> low = b.sixteen(0);
    Group group = of_nibbles(low, g == 1, kZero, b.other_half(0));
    if constexpr (kBits == 5) {
      const uint32_t fifth = b.other_two(kLead - 4 + 2 * g);
      const auto codes = [&](unsigned i) {
        return field(low.at[i], 4 * g, 4) | spread_bits(fifth >> 4 * i) << 4;
      };
      group = of_bytes(four(codes), kZero, group.scale);
    }
    return kWithMin ? with_min(group, kZero, -b.other_half(2)) : group;
  }
};

struct Q8 : Codec<32, 34, 2, 32> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const Words<4> codes = b.sixteen(16 * g);
    return of_bytes(four([&](unsigned i) { return codes.at[i] ^ 128 * kEachByte; }), 128, b.other_half(0));
  }
};

// Of 64 bytes, each 32 hold four runs of 32 bit pairs. Of 32 bytes, each has a bit of eight runs.
template <class B>
FARSPAN_DEVICE Words<4> bit_pairs(const B& b, unsigned at, Index g, int to = 0) {
  const Words<4> words = b.sixteen(at + g / 8 * 32 + g % 2 * 16);
  return four([&](unsigned i) { return field(words.at[i], g / 2 % 4 * 2, 2, to); });
}
template <class B>
FARSPAN_DEVICE Words<4> single_bits(const B& b, unsigned at, Index g, int to) {
  const Words<4> words = b.sixteen(at + g % 2 * 16);
  return four([&](unsigned i) { return field(words.at[i], g / 2, 1, to); });
}
FARSPAN_DEVICE Words<4> over_nibbles(const Words<4>& high, const Words<4>& nibbles, unsigned first) {
  return four([&](unsigned i) { return keep_and_set(nibbles.at[i] >> first, 15 * kEachByte, high.at[i]); });
}

struct Q2K : Codec<256, 84, 0, 80> {
  static constexpr bool kHasMin = true;
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t counts = b.byte(g);
    return with_min(of_bytes(bit_pairs(b, 16, g), 2, times(b.other_half(0), counts & 15)), 2,
                    times(b.other_half(2), counts >> 4));
  }
};

struct Q3K : Codec<256, 110, 0, 96> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const Words<4> low = bit_pairs(b, 32, g);
    const Words<4> high = single_bits(b, 0, g, 2);
    const uint32_t count =
        (b.other_byte(g % 8) >> g / 8 * 4 & 15) | (b.other_byte(8 + g % 4) >> g / 4 * 2 & 3) << 4;
    return of_bytes(four([&](unsigned i) { return low.at[i] | high.at[i]; }), 4,
                    times(b.other_half(12), count - 32));
  }
};

// Q4_K and Q5_K.
template <int kBits, int kBytes = 16 + 32 * kBits>
struct WithSixBitScales : Codec<256, kBytes, 0, kBytes> {
  static constexpr int kGroupsOfAScale = 2;
  static constexpr bool kHasMin = true;
  FARSPAN_DEVICE static Group decode(const Block<kBytes>& b, Index g) {
    constexpr uint32_t kZero = 1 << (kBits - 1);
    const Words<4> head = b.sixteen(0);
    const auto count = [&](uint32_t first, uint32_t last) {
      const uint32_t counts = g / 8 == 0 ? first & 63 * kEachByte : field(last, 0, 4) | field(first, 6, 2, 4);
      return select_bytes(counts, 0, 0x4440 + g / 2 % 4);
    };
    const float scale = times(b.half(head.at[0]), count(head.at[1], head.at[3]));
    const Words<4> low = b.sixteen(kBytes - 128 + g / 4 * 32 + g % 2 * 16);
    Group group = of_nibbles(low, g / 2 % 2 == 1, kZero, scale);
    if constexpr (kBits == 5)
      group = of_bytes(over_nibbles(single_bits(b, 16, g, 4), low, g / 2 % 2 * 4), kZero, scale);
    return with_min(group, kZero, times(b.half(head.at[0] >> 16), count(head.at[2], head.at[3] >> 4)));
  }
};

struct Q6K : Codec<256, 210, 0, 208> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const Words<4> codes =
        over_nibbles(bit_pairs(b, 128, g, 4), b.sixteen(g / 8 * 64 + g % 4 * 16), g / 4 % 2 * 4);
    const auto count = static_cast<int8_t>(b.word(192 + g / 4 * 4) >> g % 4 * 8);
    return of_bytes(codes, 32, b.other_half(0) * static_cast<float>(count));
  }
};

// Looks up the low or the high nibbles in IQ4's table, whose values here have 128 added.
FARSPAN_DEVICE Group of_iq4(const Words<4>& nibbles, bool high, float scale) {
  const auto values = [](uint32_t codes) {
    return select_bytes(select_bytes(0x3F2D1801, 0x766A5D4F, codes),
                        select_bytes(0xA6998D81, 0xF1D9C5B5, codes), 0x3210 | (codes >> 1 & 0x4444));
  };
  const auto codes = [&](unsigned i) {
    return select_bytes(values(nibbles.at[i]), values(nibbles.at[i] >> 16), high ? 0x7531 : 0x6420);
  };
  return of_bytes(four(codes), 128, scale);
}

struct Iq4Nl : Codec<32, 18, 2, 16> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    return of_iq4(b.sixteen(0), g == 1, b.other_half(0));
  }
};

struct Iq4Xs : Codec<256, 136, 8, 128> {
  static constexpr int kGroupsOfAScale = 2;
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t count = (b.other_byte(4 + g / 4) >> g / 2 % 2 * 4 & 15) | (b.other_two(2) >> g / 2 * 2 & 3)
                                                                                 << 4;
    return of_iq4(b.sixteen(g / 2 * 16), g % 2 == 1, times(b.other_half(0), count - 32));
  }
};

// The codes of FP4 and FP8 become float16 by moving their bits.
template <int kColumns, int kBytes, int kLead, int kBody>
struct FloatCodec : Codec<kColumns, kBytes, kLead, kBody> {
  static constexpr bool kHasOffset = false;
  static constexpr float kTop = 1;
};
template <class Pair>
FARSPAN_DEVICE Group of_pairs(float scale, Pair pair) {
  Group group{{}, 0, scale, 0};
  FARSPAN_UNROLL
  for (int i = 0; i < 8; ++i) group.pairs[i] = pair(i / 2, i % 2);
  return group;
}

struct Mxfp4 : FloatCodec<32, 17, 1, 16> {
  static constexpr float kFactor = kE2m1PairFactor;
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const Words<4> codes = b.sixteen(0);
    return of_pairs(from_e8m0(b.other_byte(0)),
                    [&](int i, int h) { return e2m1_pair_apart(codes.at[i], 2 * h + static_cast<int>(g)); });
  }
};

struct Nvfp4 : FloatCodec<64, 36, 4, 32> {
  static constexpr int kGroupsOfAScale = 1;
  static constexpr float kFactor = kE2m1PairFactor;
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t scale = b.other_byte(g);
    return of_pairs(scale == 0x7F ? 0 : from_finite_e4m3(scale & 0x7F),
                    [&](int i, int h) { return e2m1_pair_apart(b.word(8 * g + i % 2 * 4), 2 * h + i / 2); });
  }
};

// 128 codes, and then their scale as a float32.
struct Fp8 : FloatCodec<128, 132, 0, 128> {
  static constexpr float kFactor = kE4m3PairFactor;
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const Words<4> codes = b.sixteen(16 * g);
    return of_pairs(float_of(load_shared<1>(b.other).at[0]),
                    [&](int i, int h) { return e4m3_pair_apart(codes.at[i], h); });
  }
};

// Two entries of IQ1's book, each plus or minus an eighth.
FARSPAN_DEVICE Group of_iq1(Words<2> first, Words<2> second, bool first_down, bool second_down, float scale) {
  const auto codes = [&](unsigned i) {
    const uint32_t entry = (i < 2 ? first : second).at[i % 2] ^ 128 * kEachByte;
    return (i < 2 ? first_down : second_down) ? entry - kEachByte : entry + kEachByte;
  };
  return of_bytes(four(codes), 128, scale / 8);
}

struct Iq1S : Codec<256, 50, 2, 48> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t high = b.two(32 + g / 2 * 2);
    const auto entry = [&](unsigned i) {
      return b.entry(b.byte(2 * g + i) | (high >> 3 * (g % 2 * 2 + i) & 7) << 8);
    };
    return of_iq1(entry(0), entry(1), high >> 15 != 0, high >> 15 != 0,
                  times(b.other_half(0), (high >> 11 & 14) + 1));
  }
};

struct Iq1M : Codec<256, 56, 0, 48> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t high = b.byte(32 + g);
    const auto entry = [&](unsigned i) { return b.entry(b.byte(2 * g + i) | (high >> 4 * i & 7) << 8); };
    const auto nibble = [&](unsigned i) { return b.other_two(2 * i) >> 12 << 4 * i; };
    const uint32_t count = b.other_two(g / 4 * 2) >> g % 4 * 3 & 7;
    return of_iq1(entry(0), entry(1), (high & 8) != 0, (high & 128) != 0,
                  times(b.half(nibble(0) | nibble(1) | nibble(2) | nibble(3)), 2 * count + 1));
  }
};

// Sixteen sizes, none of them 0, with a bit each that negates it. The scale is an odd multiple of a unit.
FARSPAN_DEVICE Group of_signed(const Words<4>& sizes, uint32_t signs, float unit, uint32_t count) {
  const auto codes = [&](unsigned i) {
    const uint32_t negated = spread_bits(signs >> 4 * i);
    return ((sizes.at[i] | 128 * kEachByte) ^ negated * 255) + negated;
  };
  return of_bytes(four(codes), 128, times(unit, 2 * count + 1));
}
FARSPAN_DEVICE Words<4> both(Words<2> first, Words<2> second) {
  return {{first.at[0], first.at[1], second.at[0], second.at[1]}};
}
// Each seven signs get an eighth that makes their number even.
FARSPAN_DEVICE uint32_t even_signs(uint32_t first, uint32_t second) {
  const auto eight = [](uint32_t seven) { return seven | (count_bits(seven) & 1U) << 7; };
  return eight(first & 127) | eight(second & 127) << 8;
}

struct Iq2Xxs : Codec<256, 66, 2, 64> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const unsigned at = g / 2 * 8 + g % 2 * 2;
    const uint32_t bits = b.word(g / 2 * 8 + 4);
    const uint32_t signs = bits >> g % 2 * 14;
    return of_signed(both(b.entry(b.byte(at)), b.entry(b.byte(at + 1))), even_signs(signs, signs >> 7),
                     b.other_half(0) / 8, bits >> 28);
  }
};

struct Iq2Xs : Codec<256, 74, 2, 64> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t bits = b.word(4 * g);
    return of_signed(both(b.entry(bits & 511), b.entry(bits >> 16 & 511)), even_signs(bits >> 9, bits >> 25),
                     b.other_half(0) / 8, b.other_byte(2 + g / 2) >> g % 2 * 4 & 15);
  }
};

struct Iq2S : Codec<256, 82, 2, 80> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t high = b.byte(64 + g / 2) >> g % 2 * 4;
    const auto entry = [&](unsigned i) { return b.entry(b.byte(2 * g + i) | (high >> 2 * i & 3) << 8); };
    return of_signed(both(entry(0), entry(1)), b.two(32 + 2 * g), b.other_half(0) / 8,
                     b.byte(72 + g / 2) >> g % 2 * 4 & 15);
  }
};

struct Iq3Xxs : Codec<256, 98, 2, 96> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t indices = b.word(4 * g);
    const uint32_t bits = b.word(64 + g / 2 * 4);
    const uint32_t signs = bits >> g % 2 * 14;
    return of_signed(four([&](unsigned i) { return b.book[indices >> 8 * i & 255]; }),
                     even_signs(signs, signs >> 7), b.other_half(0) / 4, bits >> 28);
  }
};

struct Iq3S : Codec<256, 110, 2, 108> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t indices = b.word(4 * g);
    const uint32_t high = b.byte(64 + g / 2) >> g % 2 * 4;
    return of_signed(
        four([&](unsigned i) { return b.book[(indices >> 8 * i & 255) | (high >> i & 1) << 8]; }),
        b.two(72 + 2 * g), b.other_half(0), b.byte(104 + g / 4) >> g / 2 % 2 * 4 & 15);
  }
};

struct Tq1 : Codec<256, 54, 0, 52> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const auto codes = [&](unsigned i) {
      const uint32_t fractions = b.word(g == 15 ? 48 : (g < 10 ? g % 2 * 16 : 32) + 4 * i);
      const uint32_t power = select_bytes(0x1B090301, 81, 0x5550 + (g == 15 ? i : g < 10 ? g / 2 : g - 10));
      const auto tripled = [&](uint32_t two) { return ((two & 0x00FF00FF) * power & 0x00FF00FF) * 3; };
      return select_bytes(tripled(fractions), tripled(fractions >> 8), 0x7351);
    };
    return of_bytes(four(codes), 1, b.other_half(0));
  }
};

struct Tq2 : Codec<256, 66, 0, 64> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    return of_bytes(bit_pairs(b, 0, g), 1, b.other_half(0));
  }
};

struct Q1 : Codec<128, 18, 2, 16> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t bits = b.two(2 * g);
    return of_bytes(four([&](unsigned i) { return 2 * spread_bits(bits >> 4 * i); }), 1, b.other_half(0));
  }
};

struct Q2 : Codec<64, 18, 2, 16> {
  FARSPAN_DEVICE static Group decode(const B& b, Index g) {
    const uint32_t pairs = b.word(4 * g);
    return of_bytes(four([&](unsigned i) { return spread_pairs(pairs >> 8 * i & 255); }), 1, b.other_half(0));
  }
};

struct Int4Of16 : Codec<16, 12, 0, 8> {
  FARSPAN_DEVICE static Group decode(const B& b, Index /*g*/) {
    const uint32_t tail = load_shared<1>(b.other).at[0];
    const auto codes = [&](unsigned i) { return b.word(i % 2 * 4) >> i / 2 * 4; };
    return of_nibbles(four(codes), false, tail & 31, float_of(tail & ~31U));
  }
};

template <int kColumns>
struct Int4 : Codec<kColumns, kColumns / 2 + 3, 0, kColumns / 2> {
  FARSPAN_DEVICE static Group decode(const Block<kColumns / 2>& b, Index g) {
    const uint32_t low = b.other_byte(0);
    const float scale = float_of((low & ~31U) << 8 | b.other_byte(1) << 16 | b.other_byte(2) << 24);
    return of_nibbles(b.sixteen(g / 2 * 16), g % 2 == 1, low & 31, scale);
  }
};

// Expands to CASE(number, codec) for each codec of blocks.
// clang-format off
#define FARSPAN_BLOCK_CODECS(CASE)                                                                           \
  CASE(0, Legacy<4, false>) CASE(1, Legacy<4, true>) CASE(2, Legacy<5, false>) CASE(3, Legacy<5, true>)      \
  CASE(4, Q8) CASE(5, Q2K) CASE(6, Q3K) CASE(7, WithSixBitScales<4>) CASE(8, WithSixBitScales<5>)            \
  CASE(9, Q6K) CASE(10, Iq4Nl) CASE(11, Iq4Xs) CASE(12, Mxfp4) CASE(13, Nvfp4) CASE(14, Iq1S) CASE(15, Iq1M) \
  CASE(16, Iq2Xxs) CASE(17, Iq2Xs) CASE(18, Iq2S) CASE(19, Iq3Xxs) CASE(20, Iq3S) CASE(21, Tq1)              \
  CASE(22, Tq2) CASE(23, Q1) CASE(24, Q2) CASE(25, Int4Of16) CASE(26, Int4<32>) CASE(27, Int4<64>)           \
  CASE(28, Int4<128>) CASE(kFp8Codec, Fp8)
// clang-format on

}  // namespace farspan::cuda::codecs
