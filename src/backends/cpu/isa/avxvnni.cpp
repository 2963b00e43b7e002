#include "backends/cpu/isa/prelude.h"

#if defined(__x86_64__) && !defined(FARSPAN_SANITIZED)
// The target leaves out AVX-VNNI, which only the assembler needs to know.
FARSPAN_BEGIN_TARGET("avx2,fma,f16c")
namespace farspan::cpu {
namespace {

#include "backends/cpu/isa/avx2_primitives.h"
#include "backends/cpu/isa/vnni_products.h"
// After the primitives.
#include "backends/cpu/kernels/all.h"

}  // namespace

KernelTable avx_vnni_kernels() {
  DerivedTable own(kAvx2Kernels, "avxvnni");
  own.replace(kInt16Matrices<>, kInt12Matrices<Fixed16>, kInt8Matrices<>, kFp8Matrices<>, kFp4Matrices<>);
  own.replace(kInt16Pages<>, kInt12Pages<Fixed16>, kInt8Pages<>);
  own.table.blocks8 = kBlockCodecs<ForBytes<>>;
  own.table.blocks16 = kBlockCodecs<ForShorts>;
  return own.table;
}

}  // namespace farspan::cpu
FARSPAN_END_TARGET
#endif
