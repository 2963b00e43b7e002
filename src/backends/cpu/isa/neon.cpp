#if defined(__aarch64__)
#include "backends/cpu/isa/prelude.h"

namespace farspan::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kTileRows = 3;
constexpr int kTileVectors = 4;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Halves = int16_t __attribute__((vector_size(8)));

// Widening multiply-adds keep the two products of a pair in lanes of their own until the end.
struct PairSums {
  int32x4_t low;
  int32x4_t high;
};

FARSPAN_INLINE Floats fused(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
FARSPAN_INLINE void store_uncached(float* p, Floats x) { vst1q_f32(p, x); }
FARSPAN_INLINE Floats square_root(Floats x) { return vsqrtq_f32(x); }

FARSPAN_INLINE uint8x8_t load_halves(const void* p) { return vld1_u8(static_cast<const uint8_t*>(p)); }
FARSPAN_INLINE Floats load_bf16(const void* p) {
  return vreinterpretq_f32_u32(vshll_n_u16(vreinterpret_u16_u8(load_halves(p)), 16));
}
FARSPAN_INLINE Halves load_bytes(const void* p) {
  const auto* bytes = static_cast<const int8_t*>(p);
  return Halves{bytes[0], bytes[1], bytes[2], bytes[3]};
}
FARSPAN_INLINE Floats widen_f16(Halves x) { return vcvt_f32_f16(float16x4_t(x)); }
FARSPAN_INLINE Halves narrow_f16(Floats x) { return Halves(vcvt_f16_f32(x)); }

FARSPAN_INLINE Ints low_halves(Ints a, Ints b) { return Ints(vuzp1q_s16(int16x8_t(a), int16x8_t(b))); }

FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  sums.low = vmlal_s16(sums.low, vget_low_s16(int16x8_t(a)), vget_low_s16(int16x8_t(b)));
  sums.high = vmlal_high_s16(sums.high, int16x8_t(a), int16x8_t(b));
  return sums;
}
FARSPAN_INLINE Ints total(PairSums sums) { return vpaddq_s32(sums.low, sums.high); }

constexpr bool kLooksUpBytes = true;
FARSPAN_INLINE Ints look_up_bytes(const std::array<int8_t, 16>& table, Ints x) {
  return Ints(vqtbl1q_s8(vld1q_s8(table.data()), uint8x16_t(x)));
}

#include "backends/cpu/kernels/expanding.h"
// After the primitives.
#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kNeonKernels = make_table("neon");

}  // namespace farspan::cpu
#endif
