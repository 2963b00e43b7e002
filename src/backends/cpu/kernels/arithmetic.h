#pragma once

// The arithmetics of a product. Some store each bundle of kBundle lines of the right operand in kStored.
// Expanded, those are of their Plain arithmetic.

using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
using Wrapping = uint16_t __attribute__((vector_size(sizeof(Ints))));

// int16 products summed exactly in int32.
struct Fixed16 {
  using Plain = Fixed16;
  static constexpr Geometry kGeometry = kInt16Geometry;
  static constexpr int kBundle = kGeometry.bundle_lines;
  static constexpr int kStored = kGeometry.stored_lines;
  static constexpr int kDepth = kGeometry.word_channels;
  static constexpr bool kScalesByPeak = false;  // the right operand's scale follows its peak, not its norm
  static constexpr int kExpDegree = 4;
  using Sums = std::conditional_t<kMultipliesByLane, Ints, PairSums>;

  // The L2 norms that groups are scaled to. By Cauchy-Schwarz their dot product fits int32, with room for the
  // rounding of 4096 channels. The right one also keeps each element in int16; on the left kPeak does, with
  // room to add 12 bits.
  static constexpr float kLeftNorm = 65000;
  static constexpr float kRightNorm = 32760;
  static constexpr float kPeak = 30700;
  // Values are summed across rows, where no norm bounds them: so their peak is bounded, and the sum of the
  // probabilities that they meet in one tile.
  static constexpr float kValuePeak = 8191;

  static FARSPAN_INLINE Sums accumulate(Sums sums, Ints a, Ints b) { return add_pair_products(sums, a, b); }
  static FARSPAN_INLINE Floats result(Sums sums) { return to_floats(total(sums)); }
  // The integers nearest x * inverse_scale, in the low halves of the lanes.
  static FARSPAN_INLINE Ints round(Floats x, Floats inverse_scale) {
    return Ints(fused(x, inverse_scale, splat(kRounder)));
  }
};

// Three lines have their values in the top 12 bits. Their low bits are chosen so that a fourth comes of
// mixing them.
struct Fixed12 : Fixed16 {
  static constexpr Geometry kGeometry = kInt12Geometry;
  static constexpr int kBundle = kGeometry.bundle_lines;
  static constexpr int kStored = kGeometry.stored_lines;
  static constexpr bool kScalesByPeak = true;
  static constexpr float kValuePeak = 2047;

  template <class Vector>
  static FARSPAN_INLINE void expand(Vector (&x)[kBundle]) {
    x[3] = (((x[0] << 4 ^ x[1]) << 4 ^ x[2]) << 4) >> 4;
    FARSPAN_UNROLL
    for (int i = 0; i < kStored; ++i) x[i] >>= 4;
  }
  template <class Vector>
  static FARSPAN_INLINE void squeeze(Vector (&x)[kBundle]) {
    x[0] = x[0] << 4 | ((x[3] >> 8 ^ x[1] ^ x[2] >> 4) & 15);
    x[1] = x[1] << 4 | ((x[3] >> 4 ^ x[2]) & 15);
    x[2] = x[2] << 4 | (x[3] & 15);
  }
};

// Signed bytes on the left, times bytes plus 128 on the right; the left's offsets take the 128 out again.
// Without VNNI, bytes are faster than int16 only if their products are summed in int16. So each half of the
// words of a chunk, which is 16 channels, has a bounded norm, and each pair on the left a bounded sum.
struct Fixed8 : Fixed16 {
  static constexpr Geometry kGeometry = kInt8Geometry;
  static constexpr int kDepth = kGeometry.word_channels;
  // Rounding adds at most 2 to each, and 182 * 180 fits.
  static constexpr float kLeftNorm = 180;
  static constexpr float kRightNorm = 178;
  static constexpr float kPeak = 127;
};

// Probabilities in unsigned bytes, times values in signed ones. Probabilities differ so widely that each
// kScaleKeys of them have a scale. Without VNNI, the products of a block's even rows are summed in one int16,
// and those of its odd rows in another, so the scale bounds each of those sums of probabilities.
struct ByteValues : Fixed16 {
  using Plain = ByteValues;
  static constexpr Geometry kGeometry = kByteValueGeometry;
  static constexpr int kDepth = kGeometry.word_channels;
  static constexpr int kExpDegree = 3;
  static constexpr int kScaleKeys = 2 * kBlockRows;
  static constexpr float kValuePeak = 127;
  // Rounding adds at most 4. With a multiple of 8, a block of equal probabilities is exact.
  static constexpr float kHalfSum = 248;
  static_assert((kHalfSum + 4) * kValuePeak <= std::numeric_limits<int16_t>::max());
};

struct Float32 {
  using Plain = Float32;
  static constexpr Geometry kGeometry = kFloat32Geometry;
  static constexpr int kBundle = kGeometry.bundle_lines;
  static constexpr int kStored = kGeometry.stored_lines;
  static constexpr int kDepth = kGeometry.word_channels;
  static constexpr bool kScalesByPeak = false;
  static constexpr int kExpDegree = 6;
  using Sums = Floats;
  static constexpr float kValuePeak = 0;

  static FARSPAN_INLINE Sums accumulate(Sums sums, Ints a, Ints b) {
    return fused(Floats(a), Floats(b), sums);
  }
  static FARSPAN_INLINE Floats result(Sums sums) { return sums; }
};

template <class A>
constexpr bool kRounds = A::kDepth > 1;
template <class A>
constexpr bool kMultipliesBytes = A::kDepth == 4;

// Whether many rows meet a right operand of A only after it is written out as E reads it.
template <class A, class E>
constexpr bool kExpands = A::kBundle > 1 || requires {
  E::kArranged;
};

// One vector of each line of a bundle.
template <class A>
struct Bundle {
  Shorts lines[A::kBundle] = {};

  Bundle() = default;
  FARSPAN_INLINE explicit Bundle(const Word* stored) {
    FARSPAN_UNROLL
    for (int i = 0; i < A::kStored; ++i) lines[i] = load<Shorts>(stored + i * kStripColumns);
    if constexpr (A::kBundle > 1) A::expand(lines);
  }
  // Stores the bundle, and overwrites `lines`.
  FARSPAN_INLINE void store_at(Word* stored) {
    if constexpr (A::kBundle > 1) A::squeeze(lines);
    FARSPAN_UNROLL
    for (int i = 0; i < A::kStored; ++i) store(stored + i * kStripColumns, lines[i]);
  }
};
