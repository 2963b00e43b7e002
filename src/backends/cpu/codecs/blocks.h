#pragma once

// The codecs of blocks. Each `expand` reads one block in every lane, and gives its groups to a sink in order:
// unsigned codes, a scale and perhaps a minimum. A weight is scale * (code - kZero) - minimum.
// formats/block_decoders.cpp defines the same types one row at a time.

template <BlockType kOwnType, int kGroupChannels, int kZeroCode, bool kHasMins = false>
struct CodecOf {
  static constexpr BlockType kType = kOwnType;
  static constexpr int kGroup = kGroupChannels;
  static constexpr int kZero = kZeroCode;
  static constexpr bool kMins = kHasMins;
};

// Byte i of each lane.
FARSPAN_INLINE Floats byte_value(Bits x, int i) { return to_floats(Ints(x >> 8 * i & 0xFF)); }
FARSPAN_INLINE Floats signed_byte_value(Bits x, int i) { return to_floats(Ints(x << (24 - 8 * i)) >> 24); }
// `count` bits of each byte, moved from bit `from` to bit `to`.
FARSPAN_INLINE Bits moved_bits(Bits x, int from, int to, int count) {
  return (from < to ? x << (to - from) : x >> (from - to)) & (0x01010101U * ((1U << count) - 1) << to);
}

// The codes of kLines / 2 words: their low halves, then their high ones.
template <int kLines>
FARSPAN_INLINE void read_nibbles(const LaneBytes& from, Bits (&codes)[kLines]) {
  FARSPAN_UNROLL
  for (int i = 0; i < kLines; ++i) codes[i] = from.codes(i % (kLines / 2) * 4, i / (kLines / 2) * 4, 4);
}

template <const std::array<int8_t, 16>& kValues, int kZero, int kLines>
FARSPAN_INLINE void read_values(const LaneBytes& from, Bits (&codes)[kLines]) {
  static constexpr auto kTable = [] {
    std::array<int8_t, 16> table = kValues;
    for (int8_t& value : table) value = static_cast<int8_t>(value + kZero);
    return table;
  }();
  read_nibbles(from, codes);
  FARSPAN_UNROLL
  for (Bits& line : codes) line = Bits(look_up_bytes(kTable, Ints(line)));
}

// Q4_0, Q4_1, Q5_0 and Q5_1: d, perhaps m, perhaps 32 fifth bits, and the nibbles.
template <BlockType kType, int kBits, bool kMins>
struct SmallBlocks : CodecOf<kType, 32,
                             kBits == 5 ? 16
                             : kMins    ? 0
                                        : 8,
                             kMins> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    constexpr int kHeader = kMins ? 4 : 2;
    Bits codes[8];
    read_nibbles(block.from(kHeader + (kBits == 5 ? 4 : 0)), codes);
    if constexpr (kBits == 5) {
      // Each half of a word takes two of those bits, and a product moves them to bit 4 of its two bytes.
      const Bits high = block.bytes(kHeader);
      const Bits halves[] = {(high & 0xFFFF) | high >> 2 << 16, high >> 16 | high >> 18 << 16};
      FARSPAN_UNROLL
      for (int i = 0; i < 8; ++i)
        codes[i] |= Bits((Wrapping(halves[i / 4]) >> i % 4 * 4 & 3) * 0x0810 & 0x1010);
    }
    const Floats d = block.f16(0);
    sink.add(codes, d, !kMins ? Floats{} : kBits == 5 ? d * -16 - block.f16(2) : -block.f16(2));
  }
};

struct Q8Blocks : CodecOf<BlockType::q8_0, 32, kWideZero> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    Bits codes[8];
    FARSPAN_UNROLL
    for (int i = 0; i < 8; ++i) codes[i] = block.bytes(2 + 4 * i) ^ 0x80808080U;
    sink.add(codes, block.f16(0));
  }
};

// Q2_K and Q3_K keep four groups of 32 codes in the bit pairs of 32 bytes.
FARSPAN_INLINE Bits bit_pairs(const LaneBytes& from, int group, int line) {
  return from.codes(group / 8 * 32 + group % 2 * 16 + 4 * line, group / 2 % 4 * 2, 2);
}

struct Q2KBlocks : CodecOf<BlockType::q2_k, 16, 0, true> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    const Floats d = block.f16(80);
    const Floats m = block.f16(82);
    FARSPAN_UNROLL
    for (int j = 0; j < 16; ++j) {
      Bits codes[4];
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) codes[i] = bit_pairs(block.from(16), j, i);
      const Bits both = block.bytes(j, 1);
      sink.add(codes, d * to_floats(Ints(both & 15)), m * to_floats(Ints(both >> 4 & 15)));
    }
  }
};

struct Q3KBlocks : CodecOf<BlockType::q3_k, 16, 4> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    const Floats d = block.f16(108);
    FARSPAN_UNROLL
    for (int j = 0; j < 16; ++j) {
      Bits codes[4];
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i)
        codes[i] = bit_pairs(block.from(32), j, i) | moved_bits(block.bytes(j % 2 * 16 + 4 * i), j / 2, 2, 1);
      const Bits scales =
          block.codes(96 + j / 4 % 2 * 4, j / 8 * 4, 4) | moved_bits(block.bytes(104), j / 4 * 2, 4, 2);
      sink.add(codes, d * (byte_value(scales, j % 4) - 32));
    }
  }
};

// Q4_K and Q5_K.
template <BlockType kType, int kBits>
struct KBlocks : CodecOf<kType, 32, kBits == 5 ? 16 : 0, true> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    const Floats d = block.f16(0);
    const Floats m = block.f16(2);
    const Bits scales[] = {block.codes(4, 0, 6), block.codes(12, 0, 4) | moved_bits(block.bytes(4), 6, 4, 2)};
    const Bits mins[] = {block.codes(8, 0, 6), block.codes(12, 4, 4) | moved_bits(block.bytes(8), 6, 4, 2)};
    FARSPAN_UNROLL
    for (int j = 0; j < 8; ++j) {
      Bits codes[8];
      FARSPAN_UNROLL
      for (int i = 0; i < 8; ++i) {
        codes[i] = block.codes((kBits == 5 ? 48 : 16) + j / 2 * 32 + 4 * i, j % 2 * 4, 4);
        if constexpr (kBits == 5) codes[i] |= moved_bits(block.bytes(16 + 4 * i), j, 4, 1);
      }
      const Floats scale = d * byte_value(scales[j / 4], j % 4);
      const Floats min = m * byte_value(mins[j / 4], j % 4);
      sink.add(codes, scale, kBits == 5 ? fused(scale, splat(-16), min) : min);
    }
  }
};

struct Q6KBlocks : CodecOf<BlockType::q6_k, 16, 32> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    const Floats d = block.f16(208);
    FARSPAN_UNROLL
    for (int j = 0; j < 16; ++j) {
      Bits codes[4];
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) {
        codes[i] = block.codes(j / 8 * 64 + j % 4 * 16 + 4 * i, j / 4 % 2 * 4, 4) |
                   moved_bits(block.bytes(128 + j / 8 * 32 + j % 2 * 16 + 4 * i), j / 2 % 4 * 2, 4, 2);
      }
      sink.add(codes, d * signed_byte_value(block.bytes(192 + j / 4 * 4), j % 4));
    }
  }
};

struct Iq4NlBlocks : CodecOf<BlockType::iq4_nl, 32, kWideZero> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    Bits codes[8];
    read_values<kIq4Values, kZero>(block.from(2), codes);
    sink.add(codes, block.f16(0));
  }
};

struct Iq4XsBlocks : CodecOf<BlockType::iq4_xs, 32, kWideZero> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    const Floats d = block.f16(0);
    FARSPAN_UNROLL
    for (int j = 0; j < 8; ++j) {
      Bits codes[8];
      read_values<kIq4Values, kZero>(block.from(8 + 16 * j), codes);
      const Bits scale = (block.bytes(4) >> 4 * j & 15) | (block.bytes(0) >> (12 + 2 * j) & 48);
      sink.add(codes, d * to_floats(Ints(scale) - 32));
    }
  }
};

struct Mxfp4Blocks : CodecOf<BlockType::mxfp4, 32, 12> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    Bits codes[8];
    read_values<kDoubledE2m1Values, kZero>(block.from(1), codes);
    // Blocks of zeros have the smallest scales, which as subnormals would be slow.
    const Ints exponent = larger(Ints(block.bytes(0, 1) & 0xFF) - 1, Ints{});
    sink.add(codes, Floats(exponent << 23));
  }
};

struct Nvfp4Blocks : CodecOf<BlockType::nvfp4, 16, 12> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    FARSPAN_UNROLL
    for (int j = 0; j < 4; ++j) {
      Bits codes[4];
      read_values<kDoubledE2m1Values, kZero>(block.from(4 + 8 * j), codes);
      // In the place of a float16's, the bits of an E4M3 stand for 2^-8 of its value.
      const Bits scale = block.bytes(j, 1) & 0xFF;
      sink.add(codes, from_f16_bits(scale == 0x7F ? Bits{} : (scale & 0x7F) << 7) * 128);
    }
  }
};

template <BlockType kType>
struct Int4Blocks : CodecOf<kType, 32, 0, true> {
  static FARSPAN_INLINE void expand(const LaneBytes& block, auto& sink) {
    constexpr int kGroups = block_info(kType).columns / 32;
    const Bits both = block.bytes(16 * kGroups, 3);
    const auto scale = Floats(both << 8 & 0xFFFFE000U);
    const Floats min = scale * to_floats(Ints(both & 31));
    FARSPAN_UNROLL
    for (int j = 0; j < kGroups; ++j) {
      Bits codes[8];
      read_nibbles(block.from(16 * j), codes);
      sink.add(codes, scale, min);
    }
  }
};

// Any other type is decoded row by row first. This expands a whole DecodedSlice in each lane.
struct DecodedBlocks {
  static constexpr int kGroup = DecodedSlice::kGroupColumns;
  static constexpr int kZero = kWideZero;
  static constexpr bool kMins = true;

  static FARSPAN_INLINE void expand(const Bits* words, auto& sink) {
#pragma GCC unroll 1
    for (int j = 0; j < kSliceColumns / kGroup; ++j) {
      Bits codes[4];
      FARSPAN_UNROLL
      for (int i = 0; i < 4; ++i) codes[i] = words[4 * j + i] ^ 0x80808080U;
      sink.add(codes, Floats(words[offsetof(DecodedSlice, scales) / 4 + j]),
               Floats(words[offsetof(DecodedSlice, mins) / 4 + j]));
    }
  }
};

// Each of these gives the kernels of a codec C for one width of inputs.
template <class TileDot = void>
struct ForBytes {
  template <class C, class Dot = ByteDotFor<C::kZero>>
  static constexpr BlockCodec kOf =
      block_codec<C, Dot, std::conditional_t<std::is_void_v<TileDot>, Dot, TileDot>>();
};
struct ForShorts {
  template <class C>
  static constexpr BlockCodec kOf = block_codec<C, ShortDot>();
};

// The baseline decodes every type row by row.
template <class For, class... Tuned>
constexpr auto block_codecs() {
  std::array<BlockCodec, kBlockTypes.size()> codecs;
  codecs.fill(For::template kOf<DecodedBlocks>);
  if constexpr (kLooksUpBytes) ((codecs[static_cast<size_t>(Tuned::kType)] = For::template kOf<Tuned>), ...);
  return codecs;
}

template <class For>
constexpr auto kBlockCodecs =
    block_codecs<For, SmallBlocks<BlockType::q4_0, 4, false>, SmallBlocks<BlockType::q4_1, 4, true>,
                 SmallBlocks<BlockType::q5_0, 5, false>, SmallBlocks<BlockType::q5_1, 5, true>, Q8Blocks,
                 Q2KBlocks, Q3KBlocks, KBlocks<BlockType::q4_k, 4>, KBlocks<BlockType::q5_k, 5>, Q6KBlocks,
                 Iq4NlBlocks, Iq4XsBlocks, Mxfp4Blocks, Nvfp4Blocks, Int4Blocks<BlockType::int4_32>,
                 Int4Blocks<BlockType::int4_64>, Int4Blocks<BlockType::int4_128>>();
