#if defined(__aarch64__)
#include "backends/cpu/isa/prelude.h"

namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/neon_primitives.h"

// A row takes four registers of sums and one of words. That leaves seven for a bundle and its unpacking.
constexpr int kTileRows = 5;

// Two products fit int16, since only one side may hold -128.
FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  const int16x8_t low = vmull_s8(vget_low_s8(int8x16_t(a)), vget_low_s8(int8x16_t(b)));
  return vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(int8x16_t(a), int8x16_t(b))));
}
template <int kLane>
FARSPAN_INLINE Ints add_lane_quads(Ints sums, Ints a, Ints b) {
  Ints low;
  Ints high;
  asm volatile(
      "dup %2.4s, %3.s[%5]\n\tsmull %1.8h, %2.8b, %4.8b\n\tsmull2 %2.8h, %2.16b, %4.16b\n\t"
      "addp %1.8h, %1.8h, %2.8h\n\tsadalp %0.4s, %1.8h"
      : "+w"(sums), "=&w"(low), "=&w"(high)
      : "w"(a), "w"(b), "i"(kLane));
  return sums;
}

#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kNeonKernels = make_table("neon");

}  // namespace farspan::cpu
#endif
