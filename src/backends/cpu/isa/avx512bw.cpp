#if defined(__x86_64__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx512_primitives.h"
#include "backends/cpu/isa/madd_products.h"
// After the primitives.
#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx512BwKernels = make_table("avx512bw", "avx512");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
