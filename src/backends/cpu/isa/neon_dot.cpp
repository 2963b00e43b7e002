#include "backends/cpu/isa/prelude.h"

#if defined(__aarch64__) && !defined(FARSPAN_SANITIZED)
// The target leaves out I8MM, so that the compiler cannot put it into the kernels that both tables share.
#ifdef __clang__
FARSPAN_BEGIN_TARGET("dotprod")
#else
FARSPAN_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/neon_primitives.h"

// A row takes four registers of sums and one of words. That leaves two for the right operand.
constexpr int kTileRows = 6;

FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  return vdotq_s32(sums, int8x16_t(a), int8x16_t(b));
}
template <int kLane>
FARSPAN_INLINE Ints add_lane_quads(Ints sums, Ints a, Ints b) {
  asm volatile("sdot %0.4s, %2.16b, %1.4b[%3]" : "+w"(sums) : "w"(a), "w"(b), "i"(kLane));
  return sums;
}

#include "backends/cpu/kernels/all.h"
// After the kernels.
#include "backends/cpu/isa/i8mm_tiles.h"

template <>
struct StripExpander<Fixed8, Signed8> {
  Word* out;

  FARSPAN_INLINE void add(const Word* stored, int64_t words) {
    for (int64_t i = 0; i < words * kStripColumns; i += kLanes, out += kLanes)
      store(out, load<Bits>(stored + i) ^ 0x80808080U);
  }
};

}  // namespace

KernelTable neon_dot_kernels() {
  DerivedTable own(kNeonKernels, "neondot");
  own.replace(kInt8Matrices<Signed8>, kFp4Matrices<>, kInt8Pages<Signed8>);
  own.table.blocks8 = kBlockCodecs<ForBytes<>>;
  return own.table;
}

KernelTable neon_i8mm_kernels() {
  DerivedTable own(kNeonKernels, "neoni8mm");
  own.replace(kInt16Matrices<Split16>, kInt12Matrices<Split16>, kInt8Matrices<Paired8>, kFp8Matrices<Split16>,
              kFp4Matrices<Split16>);
  own.replace(kInt16Pages<Split16>, kInt12Pages<Split16>, kInt8Pages<Paired8>);
  own.table.blocks8 = kBlockCodecs<ForBytes<PairedDot>>;
  return own.table;
}

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
