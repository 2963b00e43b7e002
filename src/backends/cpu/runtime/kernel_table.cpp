#include "backends/cpu/runtime/kernel_table.h"

#include <utility>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "core/error.h"

namespace farspan {
namespace cpu {
namespace {

std::vector<const KernelTable*> supported_tables() {
  std::vector<const KernelTable*> tables;
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C too, which not every compiler can ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
#ifndef __SANITIZE_ADDRESS__
  if (avx512 && __builtin_cpu_supports("avx512vnni")) {
    tables = {&kAvx512Kernels, &kAvx512ZenKernels};
    if (__builtin_cpu_is("amd")) std::swap(tables[0], tables[1]);
  }
#endif
  if (avx512) tables.push_back(&kAvx512BwKernels);
  if (avx2) tables.push_back(&kAvx2Kernels);
#elif defined(__aarch64__)
  tables.push_back(&kNeonKernels);
#endif
  tables.push_back(&kBaselineKernels);
  return tables;
}

}  // namespace

const KernelTable& kernel_table(std::string_view instruction_set) {
  std::string names;
  for (const KernelTable* table : supported_tables()) {
    if (instruction_set.empty() || instruction_set == table->name) return *table;
    names += text("{}{}", names.empty() ? "" : ", ", table->name);
  }
  refuse("instruction set (FARSPAN_ISA): this processor runs {}, not '{}'", names, instruction_set);
}

}  // namespace cpu

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::KernelTable* table : cpu::supported_tables()) names.emplace_back(table->name);
  return names;
}

std::string rounding_of(std::string_view instruction_set) {
  return std::string(cpu::kernel_table(instruction_set).rounds_as);
}

}  // namespace farspan
