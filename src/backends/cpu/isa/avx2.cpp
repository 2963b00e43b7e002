#if defined(__x86_64__)
#include "backends/cpu/isa/prelude.h"

FARSPAN_BEGIN_TARGET("avx2,fma,f16c")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx2_primitives.h"
#include "backends/cpu/isa/madd_products.h"
// After the primitives.
#include "backends/cpu/kernels/all.h"

}  // namespace

constinit const KernelTable kAvx2Kernels = make_table<Crossed>("avx2");

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
