#if defined(__x86_64__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx2_primitives.h"
#include "backends/cpu/isa/madd_products.h"

// A load of its own would take one of the physical registers, which bound how far Zen 3 looks ahead.
FARSPAN_INLINE PairSums add_stored_pairs(PairSums sums, const void* a, Ints b) {
  const __m256i products = _mm256_madd_epi16(__m256i(b), _mm256_loadu_si256(static_cast<const __m256i*>(a)));
  return Ints(_mm256_add_epi32(__m256i(sums), products));
}
FARSPAN_INLINE Ints add_stored_quads(Ints sums, const void* a, Ints b) {
  const __m256i products =
      _mm256_maddubs_epi16(__m256i(b), _mm256_loadu_si256(static_cast<const __m256i*>(a)));
  return Ints(_mm256_add_epi16(__m256i(sums), products));
}

#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx2Kernels = make_table<Crossed>("avx2");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
