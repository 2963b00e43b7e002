// AddressSanitizer takes minutes over each instruction set, and avx512bw shares most of these kernels.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx512_primitives.h"

// With the intrinsic, GCC copies each accumulator to another register and back.
FARSPAN_INLINE PairSums add_pair_products(PairSums sums, Ints a, Ints b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

constexpr bool kQuadsInShorts = false;
FARSPAN_INLINE Ints add_quad_products(Ints sums, Ints a, Ints b) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

FARSPAN_INLINE Ints add_word_products(Ints sums, const int32_t& a, Ints b) {
  asm("vpdpbusd %1%{1to16%}, %2, %0" : "+v"(sums) : "m"(a), "v"(b));
  return sums;
}

#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx512Kernels = make_table("avx512");
constinit const KernelTable kAvx512ZenKernels = make_table<Crossed>("avx512zen", "avx512");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
