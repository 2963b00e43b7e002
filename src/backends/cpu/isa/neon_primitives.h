#pragma once

// All but kTileRows and the products of bytes, which depend on SDOT. Products are volatile assembly, because
// GCC would otherwise hoist a tile's loads above them and run out of registers.

constexpr int kLanes = 4;
constexpr int kTileVectors = 4;
constexpr bool kMultipliesByLane = true;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Halves = int16_t __attribute__((vector_size(8)));

FARSPAN_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FARSPAN_INLINE void store_uncached(float* p, Floats x) { vst1q_f32(p, x); }
FARSPAN_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }

FARSPAN_INLINE uint8x8_t load_halves(const void* p) { return vld1_u8(static_cast<const uint8_t*>(p)); }
FARSPAN_INLINE uint8x8_t load_word(const void* p) {
  uint32_t word = 0;
  std::memcpy(&word, p, sizeof word);
  return uint8x8_t(uint32x2_t{word, 0});
}
FARSPAN_INLINE Floats load_bf16(const void* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(load_halves(p)), 16));
}
FARSPAN_INLINE Halves load_bytes(const void* p) { return vget_low_s16(vmovl_s8(int8x8_t(load_word(p)))); }
FARSPAN_INLINE Floats widen_f16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
FARSPAN_INLINE Halves narrow_f16(Floats x) { return Halves(vcvt_f16_f32(x)); }

FARSPAN_INLINE Ints low_halves(Ints a, Ints b) { return Ints(vuzp1q_s16(int16x8_t(a), int16x8_t(b))); }

// Widening multiply-adds keep the two products of a pair in lanes of their own until the end.
struct PairSums {
  int32x4_t low;
  int32x4_t high;
};
FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  sums.low = vmlal_s16(sums.low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
  sums.high = vmlal_high_s16(sums.high, int16x8_t(a), int16x8_t(b));
  return sums;
}
FARSPAN_INLINE Ints total(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }
// A tile has one register for each sum.
FARSPAN_INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
  const int32x4_t low = vmull_s16(vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
  return vaddq_s32(sums, total({low, vmull_high_s16(int16x8_t(a), int16x8_t(b))}));
}
FARSPAN_INLINE Ints total(Ints sums) { return sums; }

template <int kLane>
FARSPAN_INLINE Floats add_lane_floats(Floats sums, Ints a, Ints b) {
  asm volatile("fmla %0.4s, %2.4s, %1.s[%3]" : "+w"(sums) : "w"(a), "w"(b), "i"(kLane));
  return sums;
}

FARSPAN_INLINE Ints unzip_pairs(Ints x) {
  return Ints(vqtbl1q_u8(uint8x16_t(x), uint8x16_t{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15}));
}
template <int kZero>
FARSPAN_INLINE void unzip_quads(Ints x, Ints* pairs) {
  const uint8x16_t bytes =
      vqtbl1q_u8(uint8x16_t(x), uint8x16_t{0, 4, 8, 12, 2, 6, 10, 14, 1, 5, 9, 13, 3, 7, 11, 15});
  pairs[0] = Ints(vsubl_u8(vget_low_u8(bytes), vdup_n_u8(kZero)));
  pairs[1] = Ints(vsubl_high_u8(bytes, vdupq_n_u8(kZero)));
}
// Only the first 16 registers can give a lane of 16 bits.
template <int kLane>
FARSPAN_INLINE Ints add_lane_pairs(Ints sums, Ints a, Ints b) {
  asm volatile("smlal %0.4s, %2.4h, %1.h[%3]" : "+w"(sums) : "x"(a), "w"(b), "i"(2 * kLane));
  asm volatile("smlal2 %0.4s, %2.8h, %1.h[%3]" : "+w"(sums) : "x"(a), "w"(b), "i"(2 * kLane + 1));
  return sums;
}

constexpr bool kQuadsInShorts = false;

constexpr int kMaxQuads = 1;
FARSPAN_INLINE void load_quads(const std::byte* p, int64_t /*stride*/, Ints (&out)[1]) {
  std::memcpy(out, p, sizeof out);
}
constexpr bool kLooksUpBytes = true;
FARSPAN_INLINE Ints look_up_bytes(const std::array<int8_t, 16>& table, Ints x) {
  return Ints(vqtbl1q_s8(vld1q_s8(table.data()), uint8x16_t(x)));
}

FARSPAN_INLINE Ints multiply_fractions(Ints a, Ints b) {
  return Ints(vqrdmulhq_s16(int16x8_t(a), int16x8_t(b)));
}
