#pragma once

// The arithmetics of a product with blocks. A codec gives lines of four unsigned codes in each lane, which
// stand for themselves less kZero. A group is 16 or 32 channels, with a scale on either side, and its sum is
// exact.

// A unit is the smallest group.
constexpr int kUnitChannels = 16;
constexpr int kSliceUnits = kSliceColumns / kUnitChannels;

// Each lane holds the scales of one group of weights.
struct GroupScales {
  Floats scale;
  Floats rounder;  // scale * -kRounder, if kSumsAreFloats
  Floats min;
};

// Codes that take all eight bits stand for themselves less this.
constexpr int kWideZero = 128;
// What the left offsets take out of each code. Products by lane are signed, so wide codes lose it beforehand.
template <int kZero>
constexpr int kOffsetCode = kMultipliesByLane&& kZero == kWideZero ? 0 : kZero;

// Signed bytes on the left. A sum starts from an offset, which takes kZero out again.
// Without VNNI a group is summed in two int16, so a code must lie within 512 / (the group's size) of kZero.
struct ByteDot {
  using Sums = Ints;
  static constexpr int kUnitWords = 4;
  static constexpr bool kSumsAreFloats = !kQuadsInShorts;
  // A group is so short that it pays to give half of 32 registers to the totals.
  static constexpr bool kHoldsTotals = !kQuadsInShorts && kTileVectors == 4;
  static constexpr int kRows = kHoldsTotals ? (kTileRows + 1) / 2 : kTileRows;
  static constexpr float kPeak = 127;

  template <int kZero>
  static FARSPAN_INLINE void convert(Bits codes, Ints* lines) {
    lines[0] = Ints(kZero == kOffsetCode<kZero> ? codes : codes ^ 0x80808080U);
  }
  static FARSPAN_INLINE Sums start(int32_t offset) { return offset + Ints{}; }
  static FARSPAN_INLINE Sums accumulate(Sums sums, Ints a, Ints b) { return add_quad_products(sums, a, b); }
  template <int kLane>
  static FARSPAN_INLINE Sums accumulate_lane(Sums sums, Ints a, Ints b) {
    return add_lane_quads<kLane>(sums, a, b);
  }
  // In int32 the offset holds kRounder's bits too, so the sum is a float already. A scale has so few bits
  // that its product with kRounder is exact, and so both ways round alike.
  static FARSPAN_INLINE Floats times(Sums sums, const GroupScales& scales) {
    if constexpr (kSumsAreFloats) return fused(Floats(sums), scales.scale, scales.rounder);
    return to_floats(total(add_pair_products(PairSums{}, sums, Ints{} + 0x10001))) * scales.scale;
  }
};

// Without VNNI, only two products with wide codes fit int16, and only if the sum of their left bytes is
// within 128. The inputs keep that bound on every instruction set.
struct WideByteDot : ByteDot {
  static constexpr int kRows = kTileRows - 1;  // a constant takes a register

  template <class Vector>
  static FARSPAN_INLINE Sums accumulate(Sums sums, Vector a, Vector b) {
    return add_wide_quads(sums, a, b);
  }
  static FARSPAN_INLINE Floats times(Sums sums, const GroupScales& scales) {
    return to_floats(sums) * scales.scale;
  }
};

// int16 on both sides. Of four channels, one word has the even ones and the next the odd ones.
struct ShortDot {
  using Sums = Fixed16::Sums;
  static constexpr int kUnitWords = 8;
  static constexpr bool kSumsAreFloats = false;
  static constexpr bool kHoldsTotals = false;
  static constexpr int kRows = kTileRows;
  static constexpr float kPeak = 32767;

  template <int kZero>
  static FARSPAN_INLINE void convert(Bits codes, Ints* lines) {
    if constexpr (kMultipliesByLane) {
      unzip_quads<kZero>(Ints(codes), lines);
    } else if constexpr (kZero == kWideZero) {
      lines[0] = Ints(Shorts(Wrapping(codes ^ 0x80808080U) << 8) >> 8);
      lines[1] = Ints(Shorts(codes ^ 0x80808080U) >> 8);
    } else {
      lines[0] = Ints((Wrapping(codes) & 0xFF) - uint16_t{kZero});
      lines[1] = Ints((Wrapping(codes) >> 8) - uint16_t{kZero});
    }
  }
  static FARSPAN_INLINE Sums start(int32_t /*offset*/) { return Sums{}; }
  static FARSPAN_INLINE Sums accumulate(Sums sums, Ints a, Ints b) { return add_pair_products(sums, a, b); }
  template <int kLane>
  static FARSPAN_INLINE Sums accumulate_lane(Sums sums, Ints a, Ints b) {
    return add_lane_pairs<kLane>(sums, a, b);
  }
  static FARSPAN_INLINE Floats times(Sums sums, const GroupScales& scales) {
    return to_floats(total(sums)) * scales.scale;
  }
};

template <int kZero>
using ByteDotFor = std::conditional_t<kQuadsInShorts && kZero == kWideZero, WideByteDot, ByteDot>;

template <class Dot>
constexpr bool kTakesBytes = std::is_base_of_v<ByteDot, Dot>;

// The shape of a kernel, which many types of blocks share.
template <class D, int kChannels, bool kHasMins>
struct BlockShape {
  using Dot = D;
  static constexpr int kGroup = kChannels;
  static constexpr bool kMins = kHasMins;
  static constexpr int kGroupUnits = kGroup / kUnitChannels;
  static constexpr int kGroupWords = kGroupUnits * Dot::kUnitWords;
  static constexpr int kGroups = kSliceColumns / kGroup;
  static constexpr bool kRefines = kTakesBytes<Dot>;
};
