// AddressSanitizer takes minutes over each instruction set, and avx512bw shares most of these kernels.
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx512_primitives.h"
#include "backends/cpu/isa/vnni_products.h"
// After the primitives.
#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx512Kernels = make_table("avx512");
constinit const KernelTable kAvx512ZenKernels = make_table<Crossed>("avx512zen", "avx512");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
