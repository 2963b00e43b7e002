#include "backends/cpu/runtime/kernel_table.h"

#include <utility>
#include <vector>

#include "backends/cpu/cpu_backend.h"
#include "backends/cpu/isa/processor.h"
#include "core/error.h"

namespace farspan {
namespace cpu {
namespace {

std::vector<KernelTable> find_tables() {
  [[maybe_unused]] const Processor has = this_processor();
  std::vector<KernelTable> tables;
#if defined(__x86_64__)
#ifndef __SANITIZE_ADDRESS__
  if (has.avx512 && has.avx512_vnni) {
    tables = {kAvx512Kernels, kAvx512ZenKernels};
    if (has.is_amd) std::swap(tables[0], tables[1]);
  }
#endif
  if (has.avx512) tables.push_back(kAvx512BwKernels);
#ifndef FARSPAN_SANITIZED
  if (has.avx2 && has.avx_vnni) tables.push_back(avx_vnni_kernels());
#endif
  if (has.avx2) tables.push_back(kAvx2Kernels);
#elif defined(__aarch64__)
#ifndef FARSPAN_SANITIZED
  if (has.sdot && has.i8mm) tables.push_back(neon_i8mm_kernels());
  if (has.sdot) tables.push_back(neon_dot_kernels());
#endif
  tables.push_back(kNeonKernels);
#endif
  tables.push_back(kBaselineKernels);
  return tables;
}

// They are never destroyed, since a back end may outlive this file's objects.
const std::vector<KernelTable>& supported_tables() {
  static const auto* const tables = new std::vector(find_tables());
  return *tables;
}

}  // namespace

const KernelTable& kernel_table(std::string_view instruction_set) {
  std::string names;
  for (const KernelTable& table : supported_tables()) {
    if (instruction_set.empty() || instruction_set == table.name) return table;
    names += text("{}{}", names.empty() ? "" : ", ", table.name);
  }
  refuse("instruction set (FARSPAN_ISA): this processor runs {}, not '{}'", names, instruction_set);
}

}  // namespace cpu

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::KernelTable& table : cpu::supported_tables()) names.emplace_back(table.name);
  return names;
}

std::string rounding_of(std::string_view instruction_set) {
  return std::string(cpu::kernel_table(instruction_set).rounds_as);
}

}  // namespace farspan
