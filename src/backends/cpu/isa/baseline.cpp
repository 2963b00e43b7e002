// For any processor: the compiler's own 128-bit vectors, with no fused multiply-add.
#include "backends/cpu/isa/prelude.h"

namespace farspan::cpu {
namespace {

constexpr int kLanes = 4;
constexpr int kTileRows = 2;
constexpr int kTileVectors = 4;
constexpr bool kMultipliesByLane = false;
using Floats = float __attribute__((vector_size(16)));
using Ints = int32_t __attribute__((vector_size(16)));
using Halves = int16_t __attribute__((vector_size(8)));
using PairSums = uint32_t __attribute__((vector_size(16)));  // sums over unused rows may wrap

FARSPAN_INLINE Floats fused(Floats a, Floats b, Floats c) { return a * b + c; }
FARSPAN_INLINE void store_uncached(float* p, Floats x) { std::memcpy(p, &x, sizeof x); }
FARSPAN_INLINE Floats square_root(Floats x) {
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}

FARSPAN_INLINE Floats load_bf16(const void* p) {
  Halves x;
  std::memcpy(&x, p, sizeof x);
  return Floats(__builtin_convertvector(x, Ints) << 16);
}
FARSPAN_INLINE Halves load_bytes(const void* p) {
  const auto* bytes = static_cast<const int8_t*>(p);
  return Halves{bytes[0], bytes[1], bytes[2], bytes[3]};
}
FARSPAN_INLINE Floats widen_f16(Halves x) {
  return Floats{from_f16(x[0]), from_f16(x[1]), from_f16(x[2]), from_f16(x[3])};
}
FARSPAN_INLINE Halves narrow_f16(Floats x) {
  return __builtin_convertvector((Ints{to_f16(x[0]), to_f16(x[1]), to_f16(x[2]), to_f16(x[3])}), Halves);
}

FARSPAN_INLINE Ints low_halves(Ints a, Ints b) {
  using Shorts = int16_t __attribute__((vector_size(16)));
  return Ints(__builtin_shufflevector(Shorts(a), Shorts(b), 0, 2, 4, 6, 8, 10, 12, 14));
}

FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
#if defined(__x86_64__)
  sums += PairSums(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  sums += PairSums((a << 16 >> 16) * (b << 16 >> 16)) + PairSums((a >> 16) * (b >> 16));
#endif
  return sums;
}
FARSPAN_INLINE Ints total(PairSums sums) { return Ints(sums); }

constexpr bool kLooksUpBytes = false;
FARSPAN_INLINE Ints look_up_bytes(const std::array<int8_t, 16>& table, Ints x) {
  auto bytes = std::bit_cast<std::array<int8_t, 16>>(x);
  for (int8_t& byte : bytes) byte = byte < 0 ? int8_t{0} : table[byte];
  return std::bit_cast<Ints>(bytes);
}

FARSPAN_INLINE Ints multiply_fractions(Ints a, Ints b) {
  const Ints low = ((a << 16 >> 16) * (b << 16 >> 16) + 0x4000) >> 15;
  const Ints high = ((a >> 16) * (b >> 16) + 0x4000) >> 15;
  return (low & 0xFFFF) | high << 16;
}

#include "backends/cpu/kernels/expanding.h"
// After the primitives.
#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kBaselineKernels = make_table("baseline");

}  // namespace farspan::cpu
