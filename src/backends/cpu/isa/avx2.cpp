#if defined(__x86_64__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c")
namespace farspan::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;
using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));
using Halves = int16_t __attribute__((vector_size(16)));
using PairSums = Ints;

FARSPAN_INLINE Floats fused(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
FARSPAN_INLINE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }

FARSPAN_INLINE __m128i load_halves(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
FARSPAN_INLINE Floats load_bf16(const void* p) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_halves(p)), 16));
}
FARSPAN_INLINE Halves load_bytes(const void* p) { return Halves(_mm_cvtepi8_epi16(_mm_loadu_si64(p))); }
FARSPAN_INLINE Floats widen_f16(Halves x) { return _mm256_cvtph_ps(__m128i(x)); }
FARSPAN_INLINE Halves narrow_f16(Floats x) { return Halves(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

FARSPAN_INLINE Ints low_halves(Ints a, Ints b) {
  const __m256i by_half = _mm256_packus_epi32(__m256i(a & 0xFFFF), __m256i(b & 0xFFFF));
  return Ints(_mm256_permute4x64_epi64(by_half, 0b11'01'10'00));
}

// One statement, or the compiler hoists the products and runs out of registers.
FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(a), "x"(b));
  return sums;
}
FARSPAN_INLINE Ints total(PairSums sums) { return sums; }

#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx2Kernels = make_table("avx2");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
