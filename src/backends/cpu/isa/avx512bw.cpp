#if defined(__x86_64__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx512_primitives.h"

// One statement, or the compiler hoists the products and runs out of registers.
FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  Ints products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

constexpr bool kQuadsInShorts = true;
FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  Ints products;
  asm("vpmaddubsw %2, %3, %1\n\tvpaddw %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
  return sums;
}

#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx512BwKernels = make_table("avx512bw", "avx512");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
