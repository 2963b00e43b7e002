// Portable code, in vectors of 16 bytes. The types with code books and the ternary ones have no kernels of
// their own, so each of their products runs through this file.

#include <algorithm>
#include <bit>
#include <cstring>

#include "formats/block_type.h"
#include "formats/code_books.h"

namespace farspan {
namespace {

constexpr int kGroup = DecodedSlice::kGroupColumns;

// A group of codes. Arithmetic on it wraps, so it serves for signed codes too.
using Bytes = uint8_t __attribute__((vector_size(kGroup)));
using Words = uint32_t __attribute__((vector_size(kGroup)));
using Halves = uint64_t __attribute__((vector_size(kGroup)));

template <class T>
T load(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

Bytes join(uint64_t low, uint64_t high) { return std::bit_cast<Bytes>(Halves{low, high}); }

// Scales are often subnormal. Unlike from_f16, this multiplies no subnormal float, which is slow on x86.
float half(uint32_t bits) {
  const uint32_t size = bits & 0x7FFF;
  const uint32_t normal = (size << 13) + ((size >= 0x7C00 ? 224U : 112U) << 23);
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(size)) * 0x1p-24F);
  const uint32_t is_small = -static_cast<uint32_t>(size < 0x400);
  return std::bit_cast<float>((subnormal & is_small) | (normal & ~is_small) | (bits & 0x8000) << 16);
}
float half_at(const uint8_t* from) { return half(load<uint16_t>(from)); }

// Byte j of entry i is all ones if bit j of i is set.
constexpr auto kBitMasks = [] {
  std::array<uint64_t, 256> masks{};
  for (unsigned i = 0; i < masks.size(); ++i) {
    for (int j = 0; j < 8; ++j) masks[i] |= (i >> j & 1) * (uint64_t{0xFF} << 8 * j);
  }
  return masks;
}();

// The same for seven bits, with an eighth that makes their number even.
constexpr auto kEvenBitMasks = [] {
  std::array<uint64_t, 128> masks{};
  for (unsigned i = 0; i < masks.size(); ++i) masks[i] = kBitMasks[i | (std::popcount(i) & 1) << 7];
  return masks;
}();

// Byte j of entry i is bit pair j of i.
constexpr auto kBitPairs = [] {
  std::array<uint32_t, 256> pairs{};
  for (unsigned i = 0; i < pairs.size(); ++i) {
    for (int j = 0; j < 4; ++j) pairs[i] |= (i >> 2 * j & 3) << 8 * j;
  }
  return pairs;
}();

Bytes masks_at(const uint8_t* bits) { return join(kBitMasks[bits[0]], kBitMasks[bits[1]]); }
Bytes even_masks(uint32_t low, uint32_t high) {
  return join(kEvenBitMasks[low & 127], kEvenBitMasks[high & 127]);
}
Bytes negate(Bytes values, Bytes where) { return (values ^ where) - where; }

// `Bits` bits of each of 16 bytes, from bit `first` on.
template <int Bits>
Bytes field(const uint8_t* from, int first) {
  return std::bit_cast<Bytes>(load<Words>(from) >> first) & uint8_t{(1 << Bits) - 1};
}

// The low halves of 8 bytes, and then their high ones.
Bytes stacked_nibbles(const uint8_t* from) {
  return join(load<uint64_t>(from), load<uint64_t>(from) >> 4) & 15;
}

// The 16 nibbles of 8 bytes, in order.
Bytes nibbles(const uint8_t* from) {
  const Bytes stacked = stacked_nibbles(from);
  return __builtin_shufflevector(stacked, stacked, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15);
}

// The place of one block in a slice. Indices count groups.
struct Output {
  void put(int group, Bytes values) const { std::memcpy(codes + group * kGroup, &values, sizeof values); }
  // Puts the table's values for the low halves of `count` bytes, and then for their high ones.
  void look_up(int group, const uint8_t* from, int count, const std::array<int8_t, 16>& table) const {
    for (int i = 0; i < count; ++i) {
      const uint8_t pair = from[i];
      codes[group * kGroup + i] = table[pair & 15];
      codes[group * kGroup + count + i] = table[pair >> 4];
    }
  }
  void scale(int group, int count, float value) const { std::fill_n(scales + group, count, value); }

  int8_t* codes;
  float* scales;
  float* mins;
};

// Writes `unit` times each of 16 signed bytes.
void multiples(float unit, Bytes counts, float* out) {
  const auto values = std::bit_cast<std::array<int8_t, kGroup>>(counts);
  for (int i = 0; i < kGroup; ++i) out[i] = unit * static_cast<float>(values[i]);
}

// Each of the first 8 bytes twice, for scales that cover two groups.
Bytes twice(Bytes values) {
  return __builtin_shufflevector(values, values, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
}

// Q4_0, Q4_1, Q5_0 and Q5_1: d, perhaps m, perhaps 32 fifth bits, 16 bytes of nibbles.
template <int Bits, bool HasMin>
void legacy(const uint8_t* block, Output out) {
  const uint8_t* fifth_bits = block + (HasMin ? 4 : 2);
  const uint8_t* low_bits = fifth_bits + (Bits == 5 ? 4 : 0);
  for (int group = 0; group < 2; ++group) {
    Bytes codes = field<4>(low_bits, 4 * group);
    if constexpr (Bits == 5) codes |= masks_at(fifth_bits + 2 * group) & 16;
    out.put(group, codes - uint8_t{HasMin ? 0 : 1 << (Bits - 1)});
  }
  out.scale(0, 2, half_at(block));
  if constexpr (HasMin) std::fill_n(out.mins, 2, -half_at(block + 2));
}

void q8_0(const uint8_t* block, Output out) {
  std::memcpy(out.codes, block + 2, 32);
  out.scale(0, 2, half_at(block));
}

// Of 64 bytes, each 32 hold four runs of 32 bit pairs.
Bytes pairs_of_group(const uint8_t* from, int group) {
  return field<2>(from + group / 8 * 32 + group % 2 * kGroup, group / 2 % 4 * 2);
}

// 32 bytes hold eight runs of 32 bits.
Bytes bits_of_group(const uint8_t* from, int group) { return field<1>(from + group % 2 * kGroup, group / 2); }

// 16 scales and minima of 4 bits, 64 bytes of codes, d, m.
void q2_k(const uint8_t* block, Output out) {
#pragma GCC unroll 16
  for (int group = 0; group < 16; ++group) out.put(group, pairs_of_group(block + 16, group));
  multiples(half_at(block + 80), field<4>(block, 0), out.scales);
  multiples(half_at(block + 82), field<4>(block, 4), out.mins);
}

// 32 bytes of third bits, 64 of bit pairs, 16 scales as 8 bytes of nibbles and 4 of bit pairs, d.
void q3_k(const uint8_t* block, Output out) {
#pragma GCC unroll 16
  for (int group = 0; group < 16; ++group)
    out.put(group, (pairs_of_group(block + 32, group) | bits_of_group(block, group) << 2) - 4);
  const auto pairs = load<uint32_t>(block + 104);
  const Bytes high = std::bit_cast<Bytes>(Words{pairs, pairs >> 2, pairs >> 4, pairs >> 6}) & 3;
  multiples(half_at(block + 108), (stacked_nibbles(block + 96) | high << 4) - 32, out.scales);
}

// Q4_K and Q5_K: d, m, 12 bytes of 6-bit scales and minima, perhaps 32 of fifth bits, 128 of nibbles.
template <int Bits>
void q4_or_q5_k(const uint8_t* block, Output out) {
  const uint8_t* low_bits = block + (Bits == 5 ? 48 : 16);
#pragma GCC unroll 16
  for (int group = 0; group < 16; ++group) {
    Bytes codes = field<4>(low_bits + group / 4 * 32 + group % 2 * kGroup, group / 2 % 2 * 4);
    if constexpr (Bits == 5) codes |= bits_of_group(block + 16, group) << 4;
    out.put(group, codes);
  }
  // The first four have a byte each. The last four have a nibble, and the top bits of those bytes.
  const auto unpack = [](uint32_t first, uint32_t last) {
    return twice(std::bit_cast<Bytes>(
        Words{first & 0x3F3F3F3F, (last & 0x0F0F0F0F) | (first >> 2 & 0x30303030), 0, 0}));
  };
  const auto last = load<uint32_t>(block + 12);
  multiples(half_at(block), unpack(load<uint32_t>(block + 4), last), out.scales);
  multiples(half_at(block + 2), unpack(load<uint32_t>(block + 8), last >> 4), out.mins);
}

// 128 bytes of nibbles, 64 of bit pairs, 16 signed scales, d.
void q6_k(const uint8_t* block, Output out) {
#pragma GCC unroll 16
  for (int group = 0; group < 16; ++group) {
    const Bytes low = field<4>(block + group / 8 * 64 + group % 4 * kGroup, group / 4 % 2 * 4);
    out.put(group, (low | pairs_of_group(block + 128, group) << 4) - 32);
  }
  multiples(half_at(block + 208), load<Bytes>(block + 192), out.scales);
}

void iq4_nl(const uint8_t* block, Output out) {
  out.look_up(0, block + 2, 16, kIq4Values);
  out.scale(0, 2, half_at(block));
}

// d, 8 scales as 2 bytes of bit pairs and 4 of nibbles, 128 bytes of codes.
void iq4_xs(const uint8_t* block, Output out) {
  for (int run = 0; run < 8; ++run) out.look_up(2 * run, block + 8 + 16 * run, 16, kIq4Values);
  const auto high = std::bit_cast<Bytes>(Words{kBitPairs[block[2]], kBitPairs[block[3]], 0, 0});
  multiples(half_at(block), twice((nibbles(block + 4) | high << 4) - 32), out.scales);
}

// The FP4 codes are doubled, so the scales are halved. As in ggml, no scale of these two types is a NaN.
void mxfp4(const uint8_t* block, Output out) {
  out.look_up(0, block + 1, 16, kDoubledE2m1Values);
  const uint32_t exponent = block[0];
  out.scale(0, 2, std::bit_cast<float>(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23));
}

void nvfp4(const uint8_t* block, Output out) {
  for (int group = 0; group < 4; ++group) {
    out.look_up(group, block + 4 + 8 * group, 8, kDoubledE2m1Values);
    out.scales[group] = block[group] == 0x7F ? 0 : half((block[group] & 0x7FU) << 7) * 128;
  }
}

// The scales of IQ1, IQ2 and IQ3 are odd multiples of a unit.
Bytes odd(Bytes counts) { return counts + counts + 1; }

// IQ1's weights are -1, 0 or 1, plus or minus an eighth. The codes count eighths.
constexpr std::array<uint64_t, 2> kIq1Shifts{0x0101010101010101, ~uint64_t{0}};

// d, 32 low bytes of indices, and for each four of them 16 bits: 4 × 3 of index, 3 of scale, the shift's
// sign.
void iq1_s(const uint8_t* block, Output out) {
  const float eighth = half_at(block) / 8;
  for (int run = 0; run < 8; ++run) {
    const uint8_t* low = block + 2 + 4 * run;
    const uint32_t high = load<uint16_t>(block + 34 + 2 * run);
    const auto entry = [&](int i) { return kIq1Book[low[i] | (high >> 3 * i & 7) << 8]; };
    const Bytes shift = join(kIq1Shifts[high >> 15], kIq1Shifts[high >> 15]);
    out.put(2 * run, join(entry(0), entry(1)) + shift);
    out.put(2 * run + 1, join(entry(2), entry(3)) + shift);
    out.scale(2 * run, 2, eighth * static_cast<float>((high >> 11 & 14) + 1));
  }
}

// 32 low bytes of indices, 32 nibbles of 3 more bits and the shift's sign, and four times 16 bits: 4 × 3 of
// scales, and a nibble of d.
void iq1_m(const uint8_t* block, Output out) {
#pragma GCC unroll 4
  for (int group = 0; group < 16; ++group) {
    const uint8_t* low = block + 2 * group;
    const uint32_t high = block[32 + group];
    out.put(group, join(kIq1Book[low[0] | (high & 7) << 8], kIq1Book[low[1] | (high & 0x70) << 4]) +
                       join(kIq1Shifts[high >> 3 & 1], kIq1Shifts[high >> 7]));
  }
  const auto word = [&](int i) -> uint32_t { return load<uint16_t>(block + 48 + 2 * i); };
  const Words words{word(0), word(1), word(2), word(3)};
  const auto counts =
      std::bit_cast<Bytes>((words & 7) | (words & 070) << 5 | (words & 0700) << 10 | (words & 07000) << 15);
  const uint32_t d = word(0) >> 12 | word(1) >> 12 << 4 | word(2) >> 12 << 8 | word(3) >> 12 << 12;
  multiples(half(d) / 8, odd(counts), out.scales);
}

// d, and for each 32 weights 4 indices and 32 bits: 4 × 7 of signs, 4 of scale.
void iq2_xxs(const uint8_t* block, Output out) {
  const float unit = half_at(block) / 8;
  for (int run = 0; run < 8; ++run) {
    const uint8_t* index = block + 2 + 8 * run;
    const auto bits = load<uint32_t>(index + 4);
    out.put(2 * run, negate(join(kIq2XxsBook[index[0]], kIq2XxsBook[index[1]]), even_masks(bits, bits >> 7)));
    out.put(2 * run + 1,
            negate(join(kIq2XxsBook[index[2]], kIq2XxsBook[index[3]]), even_masks(bits >> 14, bits >> 21)));
    out.scale(2 * run, 2, unit * static_cast<float>(bits >> 27 | 1));
  }
}

// d, 32 times 9 bits of index and 7 of signs, 16 nibbles of scales.
void iq2_xs(const uint8_t* block, Output out) {
#pragma GCC unroll 4
  for (int group = 0; group < 16; ++group) {
    const auto bits = load<uint32_t>(block + 2 + 4 * group);
    out.put(group, negate(join(kIq2XsBook[bits & 511], kIq2XsBook[bits >> 16 & 511]),
                          even_masks(bits >> 9, bits >> 25)));
  }
  multiples(half_at(block) / 8, odd(nibbles(block + 66)), out.scales);
}

// d, 32 low bytes of indices, 32 bytes of signs, 32 high bit pairs of indices, 16 nibbles of scales.
void iq2_s(const uint8_t* block, Output out) {
  for (int run = 0; run < 8; ++run) {
    const uint8_t* low = block + 2 + 4 * run;
    const uint32_t high = block[66 + run];
    const auto entry = [&](int i) { return kIq2SBook[low[i] | (high << (8 - 2 * i) & 0x300)]; };
    out.put(2 * run, negate(join(entry(0), entry(1)), masks_at(low + 32)));
    out.put(2 * run + 1, negate(join(entry(2), entry(3)), masks_at(low + 34)));
  }
  multiples(half_at(block) / 8, odd(nibbles(block + 74)), out.scales);
}

// d, 64 indices, and for each 32 weights 32 bits: 4 × 7 of signs, 4 of scale.
void iq3_xxs(const uint8_t* block, Output out) {
  const float unit = half_at(block) / 4;
  const auto entries = [](const uint8_t* index) {
    return std::bit_cast<Bytes>(
        Words{kIq3XxsBook[index[0]], kIq3XxsBook[index[1]], kIq3XxsBook[index[2]], kIq3XxsBook[index[3]]});
  };
  for (int run = 0; run < 8; ++run) {
    const auto bits = load<uint32_t>(block + 66 + 4 * run);
    out.put(2 * run, negate(entries(block + 2 + 8 * run), even_masks(bits, bits >> 7)));
    out.put(2 * run + 1, negate(entries(block + 6 + 8 * run), even_masks(bits >> 14, bits >> 21)));
    out.scale(2 * run, 2, unit * static_cast<float>(bits >> 27 | 1));
  }
}

// d, 64 low bytes of indices, their 64 high bits, 32 bytes of signs, 8 nibbles of scales.
void iq3_s(const uint8_t* block, Output out) {
  std::array<uint16_t, 64> indices;
  for (int i = 0; i < 4; ++i) {
    const auto low = load<Bytes>(block + 2 + 16 * i);
    const Bytes high = masks_at(block + 66 + 2 * i) & 1;
    const std::array<Bytes, 2> both{
        __builtin_shufflevector(low, high, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23),
        __builtin_shufflevector(low, high, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)};
    std::memcpy(&indices[16 * i], &both, sizeof both);
  }
#pragma GCC unroll 1
  for (int group = 0; group < 16; ++group) {
    const auto entry = [&](int i) { return kIq3SBook[indices[4 * group + i]]; };
    out.put(group, negate(std::bit_cast<Bytes>(Words{entry(0), entry(1), entry(2), entry(3)}),
                          masks_at(block + 74 + 2 * group)));
  }
  // Eight bytes are loaded, so they must end with the block.
  const Bytes last = nibbles(block + 102);
  multiples(half_at(block), odd(twice(join(std::bit_cast<Halves>(last)[1], 0))), out.scales);
}

// A byte is a fraction of 256 in base 3. This is its first digit, less one. A true comparison is -1.
Bytes first_trit(Bytes fractions) {
  return std::bit_cast<Bytes>(fractions < 86) - std::bit_cast<Bytes>(fractions > 170);
}

// 32 and then 16 bytes of five digits each, 4 bytes of four digits, d.
void tq1_0(const uint8_t* block, Output out) {
  for (int i = 0; i < 3; ++i) {
    auto fractions = load<Bytes>(block + kGroup * i);
    for (int digit = 0; digit < 5; ++digit, fractions += fractions + fractions)
      out.put(i < 2 ? 2 * digit + i : 10 + digit, first_trit(fractions));
  }
  constexpr Bytes kPowers{1, 1, 1, 1, 3, 3, 3, 3, 9, 9, 9, 9, 27, 27, 27, 27};
  out.put(15, first_trit(std::bit_cast<Bytes>(Words{} + load<uint32_t>(block + 48)) * kPowers));
  out.scale(0, 16, half_at(block + 52));
}

void tq2_0(const uint8_t* block, Output out) {
#pragma GCC unroll 16
  for (int group = 0; group < 16; ++group) out.put(group, pairs_of_group(block, group) - 1);
  out.scale(0, 16, half_at(block + 64));
}

void q1_0(const uint8_t* block, Output out) {
  for (int group = 0; group < 8; ++group) out.put(group, ~masks_at(block + 2 + 2 * group) | 1);
  out.scale(0, 8, half_at(block));
}

void q2_0(const uint8_t* block, Output out) {
  for (int group = 0; group < 4; ++group) {
    const auto pairs = [&](int i) { return kBitPairs[block[2 + 4 * group + i]]; };
    out.put(group, std::bit_cast<Bytes>(Words{pairs(0), pairs(1), pairs(2), pairs(3)}) - 1);
  }
  out.scale(0, 4, half_at(block));
}

template <int Columns>
void int4(const uint8_t* block, Output out) {
  const uint8_t* end_of_codes = block + Columns / 2;
  const uint32_t tail =
      Columns == kGroup ? load<uint32_t>(end_of_codes) : load<uint32_t>(end_of_codes - 1) & ~0xFFU;
  constexpr int kZeroBit = Columns == kGroup ? 0 : 8;
  const auto zero = static_cast<uint8_t>(tail >> kZeroBit & 31);
  for (int group = 0; group < Columns / kGroup; ++group) {
    const Bytes codes =
        Columns == kGroup ? stacked_nibbles(block) : field<4>(block + group / 2 * kGroup, group % 2 * 4);
    out.put(group, codes - zero);
  }
  out.scale(0, Columns / kGroup, std::bit_cast<float>(tail & ~(31U << kZeroBit)));
}

template <BlockType Type, void (*Decode)(const uint8_t*, Output)>
[[gnu::flatten]] void decode_each(const std::byte* blocks, int64_t columns, DecodedSlice& out) {
  constexpr BlockInfo kBlock = block_info(Type);
  std::ranges::fill(out.mins, 0.0F);
  const auto* block = reinterpret_cast<const uint8_t*>(blocks);
  for (int64_t first = 0; first < columns; first += kBlock.columns, block += kBlock.bytes)
    Decode(block, {out.codes + first, out.scales + first / kGroup, out.mins + first / kGroup});
}

}  // namespace

void decode_blocks(BlockType type, const std::byte* blocks, int64_t columns, DecodedSlice& out) {
  using T = BlockType;
  // clang-format off
  switch (type) {
    case T::q4_0: return decode_each<T::q4_0, legacy<4, false>>(blocks, columns, out);
    case T::q4_1: return decode_each<T::q4_1, legacy<4, true>>(blocks, columns, out);
    case T::q5_0: return decode_each<T::q5_0, legacy<5, false>>(blocks, columns, out);
    case T::q5_1: return decode_each<T::q5_1, legacy<5, true>>(blocks, columns, out);
    case T::q4_k: return decode_each<T::q4_k, q4_or_q5_k<4>>(blocks, columns, out);
    case T::q5_k: return decode_each<T::q5_k, q4_or_q5_k<5>>(blocks, columns, out);
    case T::q8_0: return decode_each<T::q8_0, q8_0>(blocks, columns, out);
    case T::q2_k: return decode_each<T::q2_k, q2_k>(blocks, columns, out);
    case T::q3_k: return decode_each<T::q3_k, q3_k>(blocks, columns, out);
    case T::q6_k: return decode_each<T::q6_k, q6_k>(blocks, columns, out);
    case T::iq4_nl: return decode_each<T::iq4_nl, iq4_nl>(blocks, columns, out);
    case T::iq4_xs: return decode_each<T::iq4_xs, iq4_xs>(blocks, columns, out);
    case T::mxfp4: return decode_each<T::mxfp4, mxfp4>(blocks, columns, out);
    case T::nvfp4: return decode_each<T::nvfp4, nvfp4>(blocks, columns, out);
    case T::iq1_s: return decode_each<T::iq1_s, iq1_s>(blocks, columns, out);
    case T::iq1_m: return decode_each<T::iq1_m, iq1_m>(blocks, columns, out);
    case T::iq2_xxs: return decode_each<T::iq2_xxs, iq2_xxs>(blocks, columns, out);
    case T::iq2_xs: return decode_each<T::iq2_xs, iq2_xs>(blocks, columns, out);
    case T::iq2_s: return decode_each<T::iq2_s, iq2_s>(blocks, columns, out);
    case T::iq3_xxs: return decode_each<T::iq3_xxs, iq3_xxs>(blocks, columns, out);
    case T::iq3_s: return decode_each<T::iq3_s, iq3_s>(blocks, columns, out);
    case T::tq1_0: return decode_each<T::tq1_0, tq1_0>(blocks, columns, out);
    case T::tq2_0: return decode_each<T::tq2_0, tq2_0>(blocks, columns, out);
    case T::q1_0: return decode_each<T::q1_0, q1_0>(blocks, columns, out);
    case T::q2_0: return decode_each<T::q2_0, q2_0>(blocks, columns, out);
    case T::int4_16: return decode_each<T::int4_16, int4<16>>(blocks, columns, out);
    case T::int4_32: return decode_each<T::int4_32, int4<32>>(blocks, columns, out);
    case T::int4_64: return decode_each<T::int4_64, int4<64>>(blocks, columns, out);
    case T::int4_128: return decode_each<T::int4_128, int4<128>>(blocks, columns, out);
  }
  // clang-format on
}

}  // namespace farspan
