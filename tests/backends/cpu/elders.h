#pragma once

#include "backends/harness.h"

namespace farspan::test {

// Returns the options with the slowest instruction set that must give the same bits.
inline CpuOptions with_elder(CpuOptions options) {
  const std::string rounding = rounding_of(options.instruction_set);
  for (const std::string& name : supported_instruction_sets()) {
    if (rounding_of(name) == rounding) options.instruction_set = name;
  }
  return options;
}

}  // namespace farspan::test
