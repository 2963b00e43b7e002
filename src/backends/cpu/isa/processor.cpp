#include "backends/cpu/isa/processor.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace farspan::cpu {

Processor this_processor() {
  Processor has;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which not every compiler can ask for.
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
               __builtin_cpu_supports("avx512vl");
  has.avx512_vnni = __builtin_cpu_supports("avx512vnni");
  has.is_amd = __builtin_cpu_is("amd");
  // Nor can every compiler ask for AVX-VNNI. Subleaf 0 of leaf 7 says how many others there are.
  unsigned eax = 0;
  unsigned unused = 0;
  has.avx_vnni = __get_cpuid_count(7, 0, &eax, &unused, &unused, &unused) != 0 && eax >= 1 &&
                 __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax & bit_AVXVNNI) != 0;
#elif defined(__aarch64__)
  has.sdot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  has.i8mm = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
#endif
  return has;
}

}  // namespace farspan::cpu
